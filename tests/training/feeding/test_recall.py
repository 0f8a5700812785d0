"""A run on associative recall learns it, scores it, and is otherwise a run like any other."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import slow, worst_error
from ranks import run_ranks
from runs import SMALL, column, tnl_train

from tnl.configs.load import compose
from tnl.data.sampling.recall import RecallTask
from tnl.scripts import compare, export
from tnl.training.callbacks.base import Run
from tnl.training.callbacks.validation import Validation
from tnl.training.feeding.loader import Loader
from tnl.training.feeding.text import Text
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.planning.plan import resolve
from tnl.training.step.engine import Engine
from tnl.training.world import World

RECALL = [*SMALL, "data.recall_pairs=4", "data.recall_vocabulary=32", "train.seq_len=24", "model=windowed_tiny"]
RECALL += ["model.mixers=[linear,softmax]"]


@pytest.mark.slow
def test_a_windowed_model_learns_it_across_a_resume_and_its_export_answers(tmp_path):
    settings = ["optimizer=muon", "train.steps=300", "train.batch_size=32", "validation.tokens=2400"]
    said = tnl_train(tmp_path, *RECALL, *settings, "run.dir=run", "run.stop_at_step=5")
    assert "associative recall of 4 pairs" in said
    assert "data.recall_pairs was 4" in tnl_train(tmp_path, "run.dir=run", "data.recall_pairs=3")
    tnl_train(tmp_path, "run.dir=run")
    accuracy = column(tmp_path / "run", "val_accuracy")[-1]
    assert accuracy > 0.95

    compare.main([str(tmp_path / "run"), f"out={tmp_path}"])
    assert json.loads((tmp_path / "compare.json").read_text())["runs"][0]["accuracy"] == accuracy
    assert f"| {accuracy:.1%} |" in (tmp_path / "compare.md").read_text()

    export.main([f"run={tmp_path / 'run'}", f"out={tmp_path / 'export'}"])
    loaded = load_pretrained(str(tmp_path / "export"), device="cpu")
    prompt = loaded.tokenizer("k3 v9 k1 v4 k7 v2 k0 v11 _ _ k7", return_tensors="pt")
    assert loaded.tokenizer.decode(loaded.model(**prompt).logits[0, -1].argmax()) == "v2"


def first_step(*overrides):
    """The validation's metrics, the step's loss and its gradient; and all three from plain PyTorch."""
    world = World.find()
    world.connect(2)
    config = resolve(
        compose([*RECALL, "optimizer.betas=[0,0]", "optimizer.clip=0", "parallel.zero_stage=0", *overrides]), world
    )
    engine = Engine(config, world)
    task = RecallTask(4, 32)
    plain = type(engine.model)(engine.model.config)
    plain.load_state_dict(engine.model.state_dict())

    def plain_scores(batch):
        logits = plain(batch.input_ids).logits
        hits = (logits.argmax(-1) == batch.labels).sum() / (batch.labels >= 0).sum()
        return F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten()), hits

    config.validation.tokens = 24 * 301
    metrics = Validation(Run(config, None, engine), Text(task, {})).scores()
    loss = engine.step(Loader(task.stream(0), config.train, engine.mesh).batches(1, 0), 0.01).loss
    gradient = {name: engine.zero.optimizer.state[x]["exp_avg"] for name, x in engine.model.named_parameters()}

    plain_loss, _ = plain_scores(task.stream(0).batch(0, 8, 24))
    plain_loss.backward()
    with torch.no_grad():
        expected = [*map(float, plain_scores(task.stream(None).batch(0, 301, 24))), float(plain_loss)]
    error = worst_error(gradient, {name: x.grad for name, x in plain.named_parameters()})
    return [metrics["val_loss"], metrics["val_accuracy"], loss], expected, error


@pytest.mark.parametrize("slicing", [slow("train.segment_len=7"), "parallel.sequence=2"])
@pytest.mark.slow
def test_slices_with_few_targets_or_none_weigh_as_in_one_plain_pass(slicing):
    untied = "model.tie_word_embeddings=false"  # or a new model would only repeat its input, and never be right
    for actual, expected, gradient_error in run_ranks(2, first_step, slicing, untied):
        assert actual == pytest.approx(expected, rel=1e-5)
        assert expected[1] > 0
        assert gradient_error < 1e-4
