"""A trained run goes on at a longer context: as a branch with its optimizer's state, or from its weights alone."""

import inspect
import math
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from runs import SMALL, column, commands, same_weights, write_text

from tnl.artifacts.checkpoint.folder import read_manifest
from tnl.artifacts.checkpoint.reading import find_checkpoint, open_checkpoint, read_weights
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.replay.past_step import PastStep

PARENT = [
    *SMALL, "model.mixers=[linear,softmax]", "model.window=8", "data.path=text.jsonl", "data.reset_documents=false",
    "validation.every=0", "train.steps=3", "checkpoint.weights_every=1", "checkpoint.keep_last=1", "run.dir=parent",
]  # fmt: skip
LONGER = [
    "run.branch_from=parent", "model.window=48", "model.rope_base=5e5", "train.seq_len=64", "train.batch_size=2",
    "train.steps=7", "schedule.rewarmup_steps=2", "schedule.kind=wsd", "schedule.decay_steps=2",
]  # fmt: skip
FROZEN = ["data.path=text.jsonl", "optimizer.lr=0", "train.steps=1", "train.seq_len=16", "validation.every=0"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("longer")
    write_text(folder / "text.jsonl")
    run_ranks(1, commands, folder, PARENT, [*LONGER, "checkpoint.keep_steps=[4]", "run.dir=longer"])
    return folder


def last_lines(folder, *lines):
    return [said.splitlines()[-1] for said in run_ranks(1, commands, folder, *lines)[0]]


def test_the_branchs_first_step_is_adamws_next_step_on_the_wider_model(folder):
    parent = load_pretrained(str(folder / "parent"), device="cpu").model
    parent.config.update({"window": 48, "rope_base": 5e5})
    model = type(parent)(parent.config)
    model.load_state_dict(parent.state_dict())
    rows = PastStep(folder / "longer", 4).rows
    logits = model(torch.cat([row.input_ids for row in rows])).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.cat([row.labels[0] for row in rows]))
    assert column(folder / "longer", "loss")[3] == pytest.approx(loss.item(), abs=1e-5)

    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    name = "model.layers.1.mixer.qkv.weight"
    weight, saved = model.get_parameter(name), open_checkpoint(find_checkpoint(folder / "parent", 3))
    moments = saved.optimizer_state(name, range(math.prod(weight.shape)))
    optimizer = torch.optim.AdamW([weight], lr=0.005, betas=(0.9, 0.95), weight_decay=0.1)
    optimizer.state[weight] = {key: moments[key].view_as(weight) for key in ("exp_avg", "exp_avg_sq")}
    optimizer.state[weight]["step"] = torch.tensor(3.0)
    optimizer.step()
    torch.testing.assert_close(read_weights(find_checkpoint(folder / "longer", 4))[name], weight, rtol=0, atol=1e-5)


def test_the_learning_rate_warms_up_again_and_decays_over_the_branchs_steps(folder):
    assert column(folder / "longer", "lr")[2:] == pytest.approx([0.001, 0.005, 0.01, 0.0055, 0.001])


def test_a_resume_and_a_further_branch_keep_the_context_and_the_restart(folder):
    again = ["run.branch_from=longer", "run.branch_step=4", "run.stop_at_step=5", "run.dir=again"]
    *_, refusal = last_lines(folder, again, ["run.dir=again"], ["run.dir=again", "model.window=64"])
    for key in ("loss", "lr"):
        assert column(folder / "again", key) == column(folder / "longer", key)
    assert "model.window was 48 and is now 64" in refusal
    assert "run.branch_from=" in refusal


@pytest.mark.slow
def test_a_further_branch_can_drop_the_window_and_restart_again(folder):
    words = ["run.branch_from=longer", "model.window=null", "schedule.rewarmup_steps=4", "train.steps=20"]
    last_lines(folder, [*words, "run.stop_at_step=8", "run.dir=full"], ["run.dir=full", "run.stop_at_step=9"])
    assert column(folder / "full", "lr")[7:] == pytest.approx([0.0025, 0.005])
    config = load_pretrained(str(folder / "full"), device="cpu").model.config
    assert (config.window, config.rope_base, config.max_position_embeddings) == (None, 5e5, 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (["model=sparse_tiny", "model.sparse_window=32"], {"sparse_window": 64, "sparse_picks": 4}),
        (["model=windowed_tiny"], {"window": 512}),
        (["model=windowed_tiny", "model.window=null"], {"rope_factor": 2, "rope_original_length": 256}),
    ],
    ids=["sparse", "windowed", "full"],
)
def test_the_long_context_experiment_trains_and_a_branch_extends_it(tmp_path, model, changes):
    (tmp_path / "code.txt").write_text(Path(inspect.__file__).read_text())
    tiny = [*SMALL[1:4], "data.tokenizer=bytes", "data.sources.code.path=code.txt", "train.precision=fp32"]
    lengths = ["train.seq_len=256", "train.length_mix=[[0,64,1],[0.7,64,0.5]]", "train.steps=6"]
    quiet = ["validation.tokens=256", "wandb.mode=disabled", "run.dir=runs"]
    last_lines(tmp_path, ["experiment=long_context_50m", *model, *tiny, *lengths, *quiet])
    [run] = (tmp_path / "runs").glob("model=*")
    longer = ["train.seq_len=512", "train.steps=8", "schedule.rewarmup_steps=1", "run.dir=longer"]
    last_lines(tmp_path, [f"run.branch_from={run}", *longer, *(f"model.{key}={x}" for key, x in changes.items())])
    losses = column(tmp_path / "longer", "loss")
    assert len(losses) == 8 and max(losses[-3:]) < losses[0] - 0.3
    config = load_pretrained(str(tmp_path / "longer"), device="cpu").model.config
    assert {key: getattr(config, key) for key in changes} == changes


@pytest.mark.parametrize(
    ("ranks", "step", "words"),
    [
        (1, 1, ["run.init_step=1"]),  # This checkpoint has only weights.
        pytest.param(1, 3, [], marks=pytest.mark.slow),
        pytest.param(2, 3, ["parallel.zero_stage=3"], marks=pytest.mark.slow),
    ],
)
def test_a_run_starts_from_another_runs_weights_and_inherits_its_context_length(folder, tmp_path, ranks, step, words):
    run_ranks(ranks, commands, folder, ["run.init_from=parent", *FROZEN, *words, f"run.dir={tmp_path}"])
    saved = find_checkpoint(tmp_path, 1)
    assert same_weights(read_weights(saved), read_weights(find_checkpoint(folder / "parent", step)))
    manifest = read_manifest(saved)
    assert (manifest.config["run"]["init_step"], manifest.lineage["context"]) == (step, 32)


def test_what_the_weights_do_not_allow_is_refused_with_the_fix(folder):
    mistakes = {
        "model.qk_norm was False and is now True": [*LONGER, "model.qk_norm=true"],
        "Raise train.steps": ["run.branch_from=parent", "schedule.rewarmup_steps=2"],
        "The saved steps are 1, 2, 3": ["run.init_from=parent", "run.init_step=4", *FROZEN],
        "is no run folder": ["run.init_from=text.jsonl", "run.init_step=1", *FROZEN],
        "run.init_from has 32": ["run.init_from=parent", "model.hidden_size=64", *FROZEN],
    }
    for message, line in zip(mistakes, last_lines(folder, *mistakes.values())):
        assert message in line
