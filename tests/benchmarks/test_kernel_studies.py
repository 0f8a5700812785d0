import time

import pytest
import torch

from tnl.benchmarks.kernels import studies
from tnl.benchmarks.kernels.report import write_report


def test_each_pass_is_timed_alone_and_the_floor_counts_the_tensors_that_must_move(monkeypatch):
    """On a clock that only these move: our forward pass takes 2 ms, its backward 5, and a copy 1 ms a KiB moved."""
    spent_ms, copy = [], torch.Tensor.copy_

    def attention(q, k, v, *_, **__):
        spent_ms.append(2)
        o = q * k * v
        o.register_hook(lambda _: spent_ms.append(5))
        return o, None

    def timed_copy(target, source):
        spent_ms.append((source.nbytes + target.nbytes) / 1024)
        return copy(target, source)

    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent_ms) / 1000)
    monkeypatch.setattr(studies, "lightning_attention", attention)
    monkeypatch.setattr(torch.Tensor, "copy_", timed_copy)
    rows = studies.Bench(torch.device("cpu"), heads=1, head_size=16).lengths([16])  # tensors of 1 KiB
    floor, ours = next(rows), next(rows)
    assert [floor[key] for key in ("forward_ms", "backward_ms", "total_ms")] == pytest.approx([4, 7, 11])
    assert [ours[key] for key in ("forward_ms", "backward_ms", "total_ms")] == pytest.approx([2, 5, 7])


@pytest.mark.parametrize("refusal", [RuntimeError, AssertionError])
def test_a_peer_that_refuses_its_backward_pass_still_has_its_forward_pass_timed(monkeypatch, tmp_path, refusal):
    def refuse(_):
        raise refusal("upgrade Triton")

    def peer(q, *_):
        o = 2 * q
        o.register_hook(refuse)
        return o

    monkeypatch.setattr(studies, "_fla_delta_rule", lambda _: peer)
    rows = list(studies.Bench(torch.device("cpu"), heads=1, head_size=16).delta([(2, 8)]))
    [refused] = (row for row in rows if row["kernel"] == "fla-core")
    assert refused["reason"] == "upgrade Triton"
    write_report({"setup": {"device": "CPU", "dtype": "fp32", "heads": 1, "head_size": 16}, "delta": rows}, tmp_path)
    report = (tmp_path / "kernels.md").read_text()
    assert "| fla-core | refused |" in report
    assert f"| fla-core | {refused['forward_ms']:.2f} |" in report
