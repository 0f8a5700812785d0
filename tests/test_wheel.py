import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
FOLDERS = (
    "artifacts",
    "benchmarks",
    "common",
    "configs",
    "conversion",
    "data",
    "eval",
    "inference",
    "kernels",
    "model",
    "scripts",
    "testing",
    "training",
)
USE_KERNELS = """
import importlib, pathlib, torch, tnl
from tnl.kernels.attention import lightning_attention
from tnl.kernels.fla import chunk_gated_delta_rule

root = pathlib.Path(tnl.__file__).parent
assert root.parent == pathlib.Path.cwd() and not importlib.util.find_spec("transformers")
for file in (root / "kernels").rglob("[!_]*.py"):
    importlib.import_module(".".join(file.relative_to(root.parent).with_suffix("").parts))
x = torch.randn(1, 9, 2, 16, requires_grad=True)
chunk_gated_delta_rule(x, x, x, -x[..., 0].abs(), x[..., 1].sigmoid(), use_qk_l2norm_in_kernel=True)[0].sum().backward()
lightning_attention(x, x, x, torch.zeros(2))[0].sum().backward()
"""


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("wheel")
    for name in (*FOLDERS, "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "__init__.py", "train.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "COMMIT").write_text("0123abc")  # This stands for a checkout's commit.
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    result = subprocess.run([sys.executable, "-I", "-c", build], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return next(tmp_path.glob("dist/*.whl"))


def test_the_wheel_holds_every_source_file_and_preset_its_commit_and_nothing_else(wheel_path):
    with zipfile.ZipFile(wheel_path) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name} - {"tnl/COMMIT"}
        assert wheel.read("tnl/COMMIT") == b"0123abc"
    sources = [path for name in FOLDERS for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".yaml")]
    assert shipped == {f"tnl/{path.relative_to(ROOT)}" for path in (*ROOT.glob("*.py"), *sources)}


def with_requirements(*names):
    """Yields these installed distributions, and all that they require."""
    for found in map(importlib.metadata.distribution, names):
        yield found
        needs = map(Requirement, found.requires or [])
        yield from with_requirements(*(x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""})))


@pytest.mark.slow
def test_the_kernels_work_with_only_torch_and_triton_installed(wheel_path, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", tmp_path]
    subprocess.run([*install, wheel_path], check=True)
    for found in with_requirements("torch", "triton"):
        for name in {file.parts[0] for file in found.files} - {"..", *os.listdir(tmp_path)}:
            (tmp_path / name).symlink_to(found.locate_file(name))
    environment = {name: x for name, x in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    subprocess.run([sys.executable, "-S", "-c", USE_KERNELS], cwd=tmp_path, env=environment, check=True)
