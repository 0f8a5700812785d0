"""Presets and runs of a released tnl mean the same today. `record.py` wrote the files that these read."""

import json
import os
import runpy
from pathlib import Path

import pytest
from ranks import run_ranks

HERE = Path(__file__).parent
RECORD = runpy.run_path(str(HERE / "record.py"))
PRESETS = json.loads((HERE / "presets.json").read_text())
CURVES = json.loads((HERE / "curves.json").read_text())


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "default"])
@pytest.mark.sampled(2)
def test_a_preset_resolves_to_the_same_config(preset):
    expected, today = PRESETS["default"] | PRESETS[preset], RECORD["resolved"](preset)
    today["train.recompute"] = today["train.recompute"].partition(":")[0]  # It may now spare some blocks that level.
    assert {key: today[key] for key in expected} == expected


@pytest.mark.parametrize("name", CURVES)
def test_a_short_run_follows_the_same_curve(tmp_path, name):
    """Each kind of CPU rounds in its own way. On the one that recorded the curves, TNL_TEST_EXACT=1 compares bits."""
    tolerance = 0 if os.environ.get("TNL_TEST_EXACT") else 0.02 if "bf16" in name else 1e-4
    [curve] = run_ranks(1, RECORD["curve_of"], tmp_path, RECORD["CURVES"][name])
    assert curve == pytest.approx(CURVES[name], rel=0, abs=tolerance)
