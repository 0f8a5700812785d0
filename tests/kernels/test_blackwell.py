"""The kernels that the presets launch, compiled for the B200 (sm_100) and the RTX PRO 6000 (sm_120)."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ahead_of_time import SHARED_BYTES, TENSOR_MEMORY_COLUMNS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", params=["100 --quick", "100 120 --size=0.4b", "100 120 --size=tiny"])
def compiled(request):
    """The quick case takes only sm_100, whose tensor memory gives it a compiler path that no other GPU has."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests" / "compile_presets.py", *request.param.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def kernels_in_the_source():
    """Returns each Triton function that no other one uses, so that it can only be launched."""
    sources = {path: path.read_text() for folder in ("kernels", "model") for path in (ROOT / folder).rglob("*.py")}
    nodes = (node for text in sources.values() if "triton.jit" in text for node in ast.parse(text).body)
    everything = "".join(ast.unparse(node) for node in nodes if "@triton.jit" in ast.unparse(node))
    return {
        ".".join(("tnl", *path.relative_to(ROOT).with_suffix("").parts, name))
        for path, text in sources.items()
        for name in re.findall(r"^@triton\.jit.*?^def (\w+)", text, re.MULTILINE | re.DOTALL)
        if not re.search(rf"(?<!def )\b{name}[(,)]", everything)
    }


@pytest.mark.slow
def test_every_kernel_compiles_and_fits(compiled, request):
    """This is one test, so that parallel workers do not each compile everything."""
    assert [launch for launch in compiled if "error" in launch] == []
    assert [launch for launch in compiled if launch["shared_bytes"] > SHARED_BYTES[launch["capability"]]] == []
    assert [launch for launch in compiled if launch["tensor_memory_columns"] > TENSOR_MEMORY_COLUMNS] == []
    covered = {cap: {launch["kernel"] for launch in compiled if launch["capability"] == cap} for cap in (100, 120)}
    assert covered[100] == kernels_in_the_source(), "add a preset that launches the new kernel to compile_presets.py"
    if "120" in request.node.name:
        assert covered[100] - covered[120] == {"tnl.kernels.dense.few_rows_triton.tile_matmuls_kernel"}  # cuBLAS serves
