"""The example package's five plug-ins train together on two ranks, resume and export, from outside the repository."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from exports import PROBE, load_remote
from helpers import worst_error
from ranks import run_ranks
from runs import SMALL, build, column, commands, same_weights, training_corpus, weights

from tnl.artifacts.checkpoint.reading import find_checkpoint, read_weights
from tnl.data.sampling.stream import TokenStream
from tnl.testing.training import CallbackTests, ObjectiveTests, OptimizerTests
from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import load_pretrained

ROOT = Path(__file__).parents[2]
TEACHER = ROOT / "tests/stored/version_1/export"
OBJECTIVE = ["objective.kind=tnl_plugins.imitation.Imitation", f"objective.options.teacher={TEACHER}"]
OPTIMIZER = ["optimizer.kind=tnl_plugins.lion.Lion", "optimizer.options.decay=0.95"]
CALLBACK = ["callbacks.classes=[tnl_plugins.early_stopping.EarlyStopping]", "callbacks.options.patience=3"]
LAYERS = ["model.mixers=[linear,tnl_plugins.mixer.MovingAverage]", "model.feed_forward=tnl_plugins.experts.Experts"]


class TestNextToken(ObjectiveTests):
    overrides = ["train.z_loss=0.01"]


class TestImitation(ObjectiveTests):
    overrides = OBJECTIVE


class TestMuon(OptimizerTests):
    overrides = ["optimizer=muon"]  # It is a subclass of AdamW, whose step it takes outside the matrices.


class TestLion(OptimizerTests):
    overrides = OPTIMIZER


class TestEarlyStopping(CallbackTests):
    overrides = [*CALLBACK, "callbacks.options.least_gain=9"]


def train_with_all_five(folder, text):
    sys.path[:] = [str(folder / "installed"), *(path for path in sys.path if "examples" not in path)]
    words = [*SMALL, *LAYERS, *OPTIMIZER, *CALLBACK, OBJECTIVE[0], f"objective.options.teacher={folder / 'teacher'}"]
    words += [f"data.path={text}", "validation.every=2", "callbacks.options.least_gain=9", "parallel.zero_stage=3"]
    lines = {
        "whole": [*words, "run.dir=whole"],
        "stopped": [*words, "run.dir=parts", "run.stop_at_step=5"],
        "misspelt": ["run.dir=parts", "optimizer.options.decai=0.9"],
        "other objective": ["run.dir=parts", "objective.kind=next_token"],
        "other teacher": ["run.dir=parts", f"objective.options.teacher={folder / 'other'}"],
        "sliced": ["run.dir=parts", "train.segment_len=8"],
        "resumed": ["run.dir=parts"],
        "without the callback": [
            "run.branch_from=whole",
            "run.dir=on",
            "callbacks.classes=[]",
            "parallel.zero_stage=1",
        ],
    }
    said = dict(zip(lines, commands(folder, *lines.values())))
    assert Path(sys.modules["tnl_plugins"].__file__).is_relative_to(folder)
    return said


@pytest.fixture(scope="module")
def project(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    shutil.copytree(ROOT / "examples/plugins/tnl_plugins", folder / "installed/tnl_plugins")
    shutil.copytree(TEACHER, folder / "teacher")
    other = load_pretrained(str(TEACHER), device="cpu")
    other.model.model.layers[0].mlp.down.weight.data += 1
    for part in other[:2]:
        part.save_pretrained(folder / "other")
    return folder, run_ranks(2, train_with_all_five, folder, text)[0]


@pytest.mark.slow
def test_the_callback_ends_the_run_and_keeps_its_state_through_a_resume(project):
    folder, said = project
    assert "A callback has ended the run" in said["resumed"]
    assert (folder / "parts/finished").exists()
    assert column(folder / "parts", "best_val_loss") == [None, column(folder / "whole", "val_loss")[1]] * 4
    assert column(folder / "on", "best_val_loss")[8:] == [None, None]


@pytest.mark.slow
def test_a_resumed_run_ends_on_the_same_weights_and_metrics(project):
    runs = [project[0] / name for name in ("whole", "parts")]
    for key in ("loss", "aux_loss", "objective/distance", "largest_load/1"):
        assert None not in column(runs[0], key)
        assert column(runs[0], key) == column(runs[1], key)
    whole, parts = (read_weights(find_checkpoint(run, 8)) for run in runs)
    assert "objective.projection.weight" in whole
    assert same_weights(whole, parts)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("misspelt", "Did you mean optimizer.options.decay?"),
        ("other objective", "objective.kind was tnl_plugins"),
        ("other teacher", "frozen model is not the one"),
        ("sliced", "would see only slices"),
    ],
)
def test_a_change_that_cannot_apply_is_refused(project, name, message):
    assert message in project[1][name].partition("Error: ")[2]


def test_the_export_has_the_layers_and_names_the_other_plug_ins(project, tmp_path):
    run = project[0] / "whole"
    export(run, tmp_path / "export")
    expected = load_pretrained(str(run), device="cpu").model(PROBE).logits
    torch.testing.assert_close(load_remote(tmp_path / "export")(PROBE).logits, expected)
    record = json.loads((tmp_path / "export/tnl-export.json").read_text())
    assert record["objective"]["options"] == {"teacher": "teacher", "weight": 1.0}
    assert (record["optimizer"]["options"]["decay"], record["callbacks"]["options"]["patience"]) == (0.95, 3)


def first_step_by_the_engine_and_by_hand(text):
    """Lion's first momentum is a fixed share of the gradient, and the objective's weights are among those."""
    settings = ["optimizer.clip=0", "parallel.zero_stage=0", "train.micro_batch_size=2"]
    engine, loader, _ = build(text, *OBJECTIVE, *OPTIMIZER, *settings)
    start = weights(engine)
    result = engine.step(loader.batches(1, 0), lr=0.01)
    actual = {name: engine.zero.optimizer.state[x]["momentum"] / 0.05 for name, x in engine.model.named_parameters()}

    student, teacher = type(engine.model)(engine.model.config), load_pretrained(str(TEACHER), device="cpu").model
    projection = start.pop("objective.projection.weight").requires_grad_()
    student.load_state_dict(start, strict=False)
    ids, labels, bounds = TokenStream(training_corpus(engine.config), 0).batch(0, 8, 32)
    hidden, wanted = (model.model(ids, cu_seqlens=bounds).last_hidden_state for model in (student, teacher))
    distance = 1 - F.cosine_similarity(hidden @ projection.T, wanted.detach(), dim=-1).mean()
    loss = F.cross_entropy(student.lm_head(hidden).flatten(0, 1), labels.flatten()) + distance
    loss.backward()
    expected = {name: x.grad for name, x in student.named_parameters()} | {
        "objective.projection.weight": projection.grad
    }
    return (
        worst_error(actual, expected),
        (result.loss, engine.metrics["objective/distance"]),
        (loss.item(), distance.item()),
    )


def test_two_ranks_with_micro_batches_get_the_gradient_of_plain_pytorch(text):
    for gradient_error, actual, expected in run_ranks(2, first_step_by_the_engine_and_by_hand, text):
        assert gradient_error < 1e-5
        assert actual == pytest.approx(expected, rel=1e-5)
