"""The cases of many ranks, and those that two processes on one machine cannot show."""

import socket

import pytest

from tnl.training.watchdog.diagnosis import Limits, Report, State, diagnose, is_lost
from tnl.training.watchdog.link import Link, encode
from tnl.training.watchdog.peers import Listener, Peer

LIMITS = Limits(timeout=100)


def job(ranks=8, **changed):
    """Ranks that have all stood in a collective for 95 seconds, but for changes such as `rank_3={...}`."""
    waiting = [
        Report(rank, f"node{rank // 4}", since_progress=95, collectives=7, where="x.py:1") for rank in range(ranks)
    ]
    return [report._replace(**changed.get(f"rank_{report.rank}", {})) for report in waiting]


@pytest.mark.parametrize(
    ("reports", "cause"),
    [
        (job(), "none is known to be the cause"),
        (
            [report._replace(since_heartbeat=95) for report in job(rank_5={"collectives": 6})],
            "rank 5 on node1 kept the others",
        ),
        (job(rank_2={"state": State.STOPPED}, rank_3={"state": State.DEAD}), "rank 2 on node0 was stopped"),
        (job(**{f"rank_{rank}": {"state": State.UNREACHABLE} for rank in range(2, 8)}), "and 2 more cannot be reached"),
        (job(rank_4={"state": State.COLLECTIVE_FAILED}), "a collective failed on rank 4"),
    ],
)
def test_the_surest_cause_is_named(reports, cause):
    assert is_lost(reports, LIMITS, since_busy=95)
    assert cause in diagnose(reports, LIMITS, "step 9").message


def test_slow_work_gets_ten_timeouts_and_no_more():
    assert not is_lost(job(rank_0={"busy": True, "since_progress": 700}), LIMITS, since_busy=0)
    too_slow = job(rank_0={"busy": True, "since_progress": 950})
    assert is_lost(too_slow, LIMITS, since_busy=0)
    assert "rank 0 on node0 took too long at x.py:1" in diagnose(too_slow, LIMITS, "step 9").message


def test_a_monitor_that_goes_mute_loses_the_job_in_time_whatever_it_said_last():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        peer = Peer(Link(ours.fileno()), Report(0, "node0", busy=True), now=0)
        assert not is_lost([peer.latest(70, LIMITS)], LIMITS, since_busy=0)
        assert is_lost([peer.latest(95, LIMITS)], LIMITS, since_busy=0)
        assert "rank 0 on node0 cannot be reached" in diagnose([peer.latest(95, LIMITS)], LIMITS, "step 9").message


def test_the_coordinator_admits_only_monitors_of_its_own_run():
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    server = Listener(listener.detach(), token="ours", expected=1)
    greetings = [b"no JSON\n", encode({"token": "theirs", "report": Report(2, "b")})]
    admitted = []
    for greeting in [*greetings, encode({"token": "ours", "report": Report(1, "a")})]:
        with socket.create_connection(address) as caller:
            caller.sendall(greeting)
            admitted += server.accept(now=0)
    assert [peer.latest(0, LIMITS).rank for peer in admitted] == [1]
    assert server.sources == []
