import json

import pytest
from ranks import run_ranks

from tnl.benchmarks import timing
from tnl.benchmarks.kernels import measure
from tnl.scripts import bench


def run_kernels(out):
    timing.ENOUGH_MS = 0
    measure.CPU_SIZES = measure.CPU_SIZES._replace(cases=[(2, 64), (1, 128)])
    bench.main(["kernels", f"out={out}", "heads=1", "head_size=16", "lengths=[128,256]"])


@pytest.mark.slow
def test_the_kernel_benchmark_measures_every_study_that_a_cpu_can(tmp_path):
    run_ranks(1, run_kernels, tmp_path)
    results = json.loads((tmp_path / "kernels.json").read_text())
    assert {(row["rows"], row["length"]) for row in results["lengths"]} == {(2, 128), (1, 256)}
    assert [row["position"] for row in results["accuracy"][::3]] == [1024, 2048, 4096, 8192]
    assert all(0 < row["error"] < 1e-5 for row in results["accuracy"])
    assert [row["kernel"] for row in results["delta"] if row["rows"] == 1 and row["total_ms"] > 0] == [
        "Memory floor", "Gated delta rule", "No decay", "Normalising q and k", "Packed documents",
    ]  # fmt: skip
    report = (tmp_path / "kernels.md").read_text()
    assert all(
        name in report for name in ("Packed documents", "KDA, gate inside", "Decay per channel", "Selective scan")
    )
    assert {"kernels.png", "accuracy.png"} <= {path.name for path in tmp_path.iterdir()}
