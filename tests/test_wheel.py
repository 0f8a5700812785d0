import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = (
    "artifacts",
    "benchmarks",
    "common",
    "configs",
    "data",
    "eval",
    "inference",
    "kernels",
    "model",
    "scripts",
    "testing",
    "training",
)


def test_the_wheel_holds_every_source_file_and_preset_and_nothing_else(tmp_path):
    for name in (*FOLDERS, "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "__init__.py", "train.py"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    result = subprocess.run([sys.executable, "-I", "-c", build], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = [path for name in FOLDERS for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".yaml")]
    assert shipped == {f"tnl/{path.relative_to(ROOT)}" for path in (*ROOT.glob("*.py"), *sources)}
