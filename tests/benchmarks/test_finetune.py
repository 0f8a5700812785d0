import json

import pytest
import torch

from tnl.scripts import bench


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it trains a model of 0.8B")
def test_every_side_of_the_fine_tuning_benchmark_learns_the_same(tmp_path):
    bench.main(["finetune", f"out={tmp_path}"])
    rows = json.loads((tmp_path / "finetune.json").read_text())["rows"]
    for ours, theirs in (rows[:2], rows[2:]):
        assert (ours["kernels"], theirs["kernels"]) == ("tnl", "transformers' PyTorch")
        assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-5)
        assert ours["losses"][2] < ours["losses"][0] - 1e-3
    assert "| 1 × 80, recomputed | tnl |" in (tmp_path / "finetune.md").read_text()
