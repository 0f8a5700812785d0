"""A checkpoint that a run keeps holds what its name says, and opening one runs none of its code."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from ranks import run_ranks
from runs import SMALL, column, commands, same_weights

from tnl.common.errors import UserError
from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import load_pretrained

STORED = Path(__file__).parents[2] / "stored"


def checkpoint(run, step):
    return run / "checkpoints" / f"step_{step:08d}"


def names_in(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir() if not path.name.startswith("."))


def weights_at(run, step):
    return load_pretrained(str(run), step=step, device="cpu").model.state_dict()


def damage(run, step, how):
    """Overwrites 4 KiB in each of a checkpoint's tensor files with zeros, or cuts each in half."""
    for path in checkpoint(run, step).iterdir():
        if path.suffix in (".pt", ".safetensors"):
            data = path.read_bytes()
            half = len(data) // 2
            path.write_bytes(data[:half] + (bytes(4096) + data[half + 4096 :] if how == "zeros" else b""))


def live_through_faults(folder, text):
    """Runs every scenario in one process, and returns what each one's last command said."""
    start = [*SMALL, f"data.path={text}", "validation.every=0", "checkpoint.every=2", "checkpoint.weights_every=4"]
    commands(folder, [*start, "run.dir=stopped", "run.stop_at_step=6"])
    said = {}
    for how in ("zeros", "cut"):
        damage(shutil.copytree(folder / "stopped", folder / how), 4, how)
        [said[how]] = commands(folder, [f"run.dir={how}"])

    commands(folder, [*start, "run.dir=rewound", "checkpoint.keep_steps=[4]", "checkpoint.keep_last=1"])
    shutil.copytree(folder / "rewound", folder / "abandoned")
    damage(folder / "rewound", 10, "zeros")
    again = ["run.dir=rewound", "optimizer.lr=0.05"]
    commands(folder, [*again, "run.stop_at_step=6"])
    shutil.copytree(folder / "rewound", folder / "rewound_to_6")
    commands(folder, [*again, "run.stop_at_step=8"])
    shutil.copytree(folder / "rewound", folder / "rewound_to_8")
    commands(folder, again)

    shutil.copytree(folder / "abandoned", folder / "extended")
    commands(folder, ["run.dir=extended", "train.steps=15"])

    renamed = shutil.copytree(folder / "stopped", folder / "renamed")
    checkpoint(renamed, 4).rename(checkpoint(renamed, 8))
    only_weights = shutil.copytree(folder / "abandoned", folder / "only_weights")
    for step in (4, 10):
        shutil.rmtree(checkpoint(only_weights, step))
    said["renamed"], said["only_weights"] = commands(folder, ["run.dir=renamed"], [*start, "run.dir=only_weights"])
    return said


@pytest.fixture(scope="module")
def runs(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    return folder, run_ranks(1, live_through_faults, folder, text)[0]


@pytest.mark.parametrize("how", ["zeros", "cut"])
@pytest.mark.slow
def test_pruning_sets_a_damaged_checkpoint_aside_and_the_run_goes_on(runs, how):
    folder, said = runs
    assert names_in(folder / how) == ["step_00000004.damaged-1", "step_00000008", "step_00000010"]
    assert "step 4 is damaged" in said[how]
    assert column(folder / how, "loss") == column(folder / "abandoned", "loss")


def test_a_step_that_was_trained_again_gives_the_new_weights(runs):
    folder, _ = runs
    assert same_weights(weights_at(folder / "rewound", 8), weights_at(folder / "rewound_to_8", 8))
    assert not same_weights(weights_at(folder / "rewound", 8), weights_at(folder / "abandoned", 8))


def test_the_latest_weights_are_never_those_of_an_abandoned_attempt(runs):
    assert load_pretrained(str(runs[0] / "rewound_to_6"), device="cpu").step == 6


def test_the_final_checkpoint_stays_when_a_finished_run_is_extended(runs):
    folder, _ = runs
    assert (checkpoint(folder / "extended", 10) / "manifest.json").exists()
    assert same_weights(weights_at(folder / "extended", 10), weights_at(folder / "abandoned", 10))


def test_a_checkpoint_under_another_steps_name_counts_as_damaged(runs):
    assert "holds step 4" in runs[1]["renamed"]
    assert "Resumed from step 6" in runs[1]["renamed"]


def test_a_run_that_has_only_weights_left_does_not_start_over(runs):
    folder, said = runs
    assert "run.init_from" in said["only_weights"].splitlines()[-1]
    assert names_in(folder / "only_weights") == ["weights_00000008"]


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def run_with_code(tmp_path):
    """A run in the pickled format whose checksums are right, and whose pickle would make the folder `proof`."""
    run = shutil.copytree(STORED / "version_1/run", tmp_path / "run")
    path = checkpoint(run, 3) / "mp_rank_00_model_states.pt"
    torch.save({"module": MakesAFolder(tmp_path / "proof")}, path)
    manifest = json.loads(path.with_name("manifest.json").read_text())
    del manifest["checksum"]
    manifest["files"][path.name] = [path.stat().st_size, xxhash.xxh3_128_hexdigest(path.read_bytes())]
    manifest["checksum"] = xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
    path.with_name("manifest.json").write_text(json.dumps(manifest))
    return run


def test_loading_and_exporting_run_no_code_from_a_checkpoint(run_with_code, tmp_path):
    for use in (lambda: load_pretrained(str(run_with_code)), lambda: export(run_with_code, tmp_path / "export")):
        with pytest.raises(UserError, match="more than tensors"):
            use()
    assert not (tmp_path / "proof").exists()


def test_resuming_and_branching_run_no_code_from_a_checkpoint(run_with_code, tmp_path):
    text = f"data.path={STORED / 'version_1/corpus'}"
    [said] = run_ranks(1, commands, tmp_path, ["run.dir=run", text], ["run.branch_from=run", "run.dir=branch", text])
    assert all("more than tensors" in output.splitlines()[-1] for output in said)
    assert not (tmp_path / "proof").exists()


def test_an_export_with_a_folder_of_checkpoints_loads_as_the_export(run_with_code, tmp_path):
    folder = shutil.copytree(STORED / "version_1/export", tmp_path / "export")
    for name in ("checkpoints", "tokenizer"):
        shutil.copytree(run_with_code / name, folder / name)
    assert same_weights(weights_at(folder, None), weights_at(STORED / "version_1/export", None))
    assert not (tmp_path / "proof").exists()
