import json

import pytest
from ranks import run_ranks

from tnl.scripts import bench


def run_scan(out):
    bench.main(["scan", f"out={out}"])


def test_the_scan_benchmark_counts_the_tensors_that_must_move(tmp_path):
    run_ranks(1, run_scan, tmp_path)
    row, _ = json.loads((tmp_path / "scan.json").read_text())["rows"]
    for name, tensors in (("forward", 3), ("backward", 5)):
        gb_s = tensors * 8 * 512 * 64 * 4 / row[name]["ms"] / 1e6
        assert row[name]["of_copy"] == pytest.approx(gb_s / row["copy_gb_s"])
    assert "| 1 × 4,096 × 64 | float32 | PyTorch |" in (tmp_path / "scan.md").read_text()
