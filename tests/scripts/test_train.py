"""`tnl train`: its help, its dry runs and what it makes of awkward values."""

import re
from pathlib import Path

import pytest
import yaml
from runs import SMALL, tnl_train

from tnl.configs.keys import all_keys, manual_page
from tnl.scripts import train


def test_the_help_and_the_manual_explain_every_key(capsys):
    with pytest.raises(SystemExit, match="0"):
        train.main(["--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert [key.name for key in all_keys() if f"{key.name}=" not in shown or key.option.help not in shown] == []
    page = Path(__file__).parents[2] / "docs/reference/keys.md"
    assert page.read_text() == manual_page(), "run: python -m tnl.configs.keys > docs/reference/keys.md"


def test_a_dry_run_on_a_small_machine_plans_for_the_gpu_that_it_is_told_of(text, tmp_path):
    shape = ["model=tnl_1b", "model.vocab_size=64000", "train.seq_len=94208", "train.batch_size=1"]
    said = tnl_train(tmp_path, *shape, f"data.path={text}", "train.memory_limit_gib=78", "run.dry=true")
    assert re.search(r"recompute=\w+:\d+\+\w+ \(.* blocks\), the fastest that fits in 78 GiB", " ".join(said.split()))
    assert "planned for a GPU" in said


@pytest.mark.parametrize("name", ["cost_$5_vs_${x} bücher", "../a/b", "[b]old" * 60])
def test_a_name_stays_text_and_its_folder_lies_under_runs(text, tmp_path, name):
    said = tnl_train(tmp_path, *SMALL, f"data.path={text}", "train.steps=1", f"run.name={name}")
    assert f"Model:    {name}," in said
    [config] = tmp_path.glob("runs/*/config.yaml")
    assert yaml.safe_load(config.read_text())["run"]["name"] == name
    assert ("bücher" in config.read_text()) == ("bücher" in name)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("run.seed=99999999999999999999999", "run.seed must be at most"),
        ("run.dir=~nobody_here/x", "no user's home folder"),
        ("run.init_from=~nobody_here/x", "no user's home folder"),
        ("run.dir=file/run", "a file is in the way"),
        ("run.name=???", "Hydra's mark for a missing value"),
        ("model.hidden_size=4000000000000", "too large"),
    ],
)
def test_a_bad_value_gives_one_line(text, tmp_path, word, message):
    (tmp_path / "file").touch()
    [line] = tnl_train(tmp_path, f"data.path={text}", word).splitlines()
    assert line.startswith("Error: ")
    assert message in line
