"""The model of a step's communication, beside arithmetic by hand and the collectives of real ranks."""

import pytest
from collectives import Tracer
from ranks import run_ranks
from runs import build

from tnl.training.planning.forecast.traffic import Collective, Network, step_collectives
from tnl.training.planning.memory import meta_model

NETWORK = Network(node_ranks=8, links=2, link_gbit=400, inside_gbyte=400, efficiency=0.5, hop_microseconds=0)
SETTINGS = [
    "parallel.zero_stage=1",
    "parallel.zero_stage=2",
    "parallel.zero_stage=3",
    "parallel.zero_stage=3 optimizer.kind=muon",
    "parallel.sequence=2",
]


@pytest.mark.parametrize(
    ("kind", "ranks", "seconds"),
    [
        ("all-gather", range(8), 7 / 8 / 200),  # within a node
        ("all-reduce", range(16), 2 * 15 / 16 / 50),  # over both of a node's links
        ("all-reduce", range(0, 16, 8), 1 / (50 / 8)),  # which seven other such pairs share
        ("all-to-all", range(16), 15 / 16 / (50 / 8)),
    ],
)
def test_a_gigabyte_takes_as_long_as_its_narrowest_link_needs(kind, ranks, seconds):
    assert NETWORK.seconds(Collective(kind, ranks, 10**9)) == pytest.approx(seconds)


@pytest.mark.parametrize(("micro_batch_seconds", "hidden"), [(0.03, 0.02), (9, 0.086)])
def test_the_last_backward_pass_hides_all_but_the_late_gradients(micro_batch_seconds, hidden):
    gather = Collective("all-gather", range(2), 40 * 10**9)  # 0.1 s
    step = [gather._replace(overlaps=True), gather._replace(calls=2)]
    assert NETWORK.waiting_seconds(step, micro_batch_seconds) == pytest.approx(0.3 - hidden)


def predicted_and_sent(text):
    tracer, results = Tracer(), {}
    common = ["train.precision=bf16", "train.micro_batch_size=2", "model.num_hidden_layers=4", "model.hidden_size=128"]
    with tracer.listening():
        for settings in SETTINGS:
            engine, loader, _ = build(text, *common, *settings.split())
            engine.step(loader.batches(1, 0), 0.01)  # from which ZeRO-3 learns what to prefetch
            sent = sum(x.sent for x in tracer.step(engine, loader.batches(1, 0), 0.01).collectives)
            predicted = step_collectives(engine.config, meta_model(engine.config.model), ranks=2)
            results[settings] = sum(x.calls * x.sent for x in predicted) / sent
            engine.close()
    return results


@pytest.mark.slow
def test_the_predicted_bytes_are_those_that_a_real_rank_sends(text):
    assert run_ranks(2, predicted_and_sent, text)[0] == pytest.approx(dict.fromkeys(SETTINGS, 1), abs=0.1)
