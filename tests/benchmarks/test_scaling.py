"""`tnl bench scaling` never shows a prediction as a measurement."""

import json
import os

import pytest
from ranks import run_ranks

from tnl.common.errors import ConfigError
from tnl.scripts.bench import main

SMALL = ["model.num_hidden_layers=2", "model.hidden_size=32", "model.intermediate_size=64", "train.precision=bf16"]


@pytest.mark.parametrize(("links", "share"), [(8, 0.955), (1, 0.753)])
def test_the_prediction_for_1b_is_that_from_a_traced_step_of_64_ranks(tmp_path, links, share):
    """The expected figures come from a trace of each collective that rank 0 starts and waits for in that step."""
    main(["scaling", "model=tnl_1b", "tgs=85579", "ranks=[64]", f"links={links}", f"out={tmp_path}"])
    [point] = json.loads((tmp_path / "scaling.json").read_text())["prediction"]["points"]
    assert point["tgs"] / 85579 == pytest.approx(share, abs=0.02)
    assert point["sent_bytes"] == pytest.approx(3.8e9, rel=0.03)


def bench(folder, *words):
    os.chdir(folder)
    main(["scaling", "out=out", "model=tnl_tiny", "length=8", "batch=4", "steps=1", *SMALL, *words])


@pytest.mark.slow
def test_launched_ranks_are_measured_beside_a_labelled_prediction(tmp_path):
    run_ranks(2, bench, tmp_path)
    run_ranks(1, bench, tmp_path, "tgs=100000", "ranks=[4]", "node_ranks=2")
    results = json.loads((tmp_path / "out" / "scaling.json").read_text())
    assert [(point["ranks"], point["device"]) for point in results["measured"]] == [(2, "CPU")]
    [point] = results["prediction"]["points"]
    assert point["tgs"] == pytest.approx(8 / (8 / 100_000 + point["waiting_seconds"]))
    assert point["waiting_seconds"] > 0
    assert (
        "A prediction, not a measurement. One GPU: 100,000 TGS, as stated"
        in (tmp_path / "out" / "scaling.md").read_text()
    )
    with pytest.raises(ConfigError, match="other settings"):
        run_ranks(1, bench, tmp_path, "batch=8")
