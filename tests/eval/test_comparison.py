import json
from dataclasses import asdict

import pytest
import yaml

from tnl.configs.load import compose
from tnl.scripts.compare import main
from tnl.training.errors import RunError


def write_run(folder, losses, *overrides):
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(asdict(compose(overrides))))
    lines = ({"step": i, "tokens": 100 * i, "seconds": 2.0, "val_loss": loss} for i, loss in enumerate(losses, 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(folder)


def test_seeds_are_joined_and_other_differences_are_named(tmp_path):
    runs = [
        write_run(tmp_path / "a", [5, None, 3], "optimizer.lr=0.1"),
        write_run(tmp_path / "run.seed=1", [5, None, 4, 1], "optimizer.lr=0.1", "run.seed=1"),
        write_run(tmp_path / "c", [6, 2], "optimizer.lr=0.2"),
        write_run(tmp_path / "d", [7], "model=llama_tiny"),
    ]
    main([*runs, f"out={tmp_path / 'out'}"])
    assert (tmp_path / "out" / "compare.md").read_text().splitlines()[2:] == [
        "| tnl_tiny lr=0.1 | 2 | 300 | 6 | 3.5000 | 3.0000-4.0000 |",
        "| tnl_tiny lr=0.2 | 1 | 200 | 4 | 2.0000 |  |",
        "| llama_tiny | 1 | 100 | 2 | 7.0000 |  |",
    ]
    assert (tmp_path / "out" / "compare.png").exists()


def test_a_run_without_validation_is_refused(tmp_path):
    with pytest.raises(RunError, match=r"validation\.every"):
        main([write_run(tmp_path / "a", [None]), f"out={tmp_path}"])
