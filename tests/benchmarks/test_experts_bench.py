import json

import pytest
import torch
from helpers import error

from tnl.benchmarks.experts.measure import EPS, PEER, with_grouped_mm
from tnl.kernels.experts.mixture import Glus, Mixture
from tnl.kernels.experts.rule import Rule
from tnl.scripts import bench


def test_the_peer_computes_our_sublayer():
    x, router, up, down = (torch.randn(shape) / 4 for shape in ((20, 32), (4, 32), (4, 64, 32), (4, 32, 32)))
    mixture = Mixture(router, torch.zeros(4), Rule(2, False, True, 1.0), Glus(up, down), None, None, False, "torch")
    assert error(with_grouped_mm(x, mixture), mixture(torch.rms_norm(x, [32], eps=EPS), x)[0]) < 1e-5


def test_each_sublayer_is_compared_with_the_dense_one_of_its_precision(tmp_path):
    bench.main(["experts", f"out={tmp_path}"])
    ms = json.loads((tmp_path / "experts.json").read_text())["rows"][0]["ms"]
    assert f"| {ms[PEER]:.2f} | {ms[PEER] / ms['dense, bf16']:.2f} |" in (tmp_path / "experts.md").read_text()
    assert {"experts, bf16", "dense, bf16"} < set(ms)


@pytest.mark.slow
def test_a_scaling_prediction_counts_the_tokens_that_travel(tmp_path):
    def sent(*words):
        out = tmp_path / str(len(words))
        bench.main(["scaling", f"out={out}", "model=tnl_tiny", "tgs=1000", "ranks=[2]", "model.experts=2", *words])
        return json.loads((out / "scaling.json").read_text())["prediction"]["points"][0]["sent_bytes"]

    # Each of a rank's tokens visits the other rank, four times in each of three layers, as 128 values in bf16.
    assert sent("parallel.experts=2") - sent() == pytest.approx(256 * 2048 * 4 * 3 * 128 * 2, rel=0.01)
