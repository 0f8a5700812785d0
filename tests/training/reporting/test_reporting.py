"""The dry run and mixtures, as a user sees them."""

import logging
import re

import pytest
from ranks import run_ranks
from runs import SMALL, column, write_text

from tnl.configs.load import compose
from tnl.training import loop


def mixed(text, other, run, *overrides):
    sources = [f"+data.sources.a.path={text}", "+data.sources.a.weight=3", f"+data.sources.b.path={other}"]
    return compose([*SMALL, *sources, "data.validation_fraction=0.1", f"run.dir={run}", *overrides])


def train_config(config):
    loop.train(config)


def test_a_mixture_logs_tokens_and_losses_by_source(text, tmp_path):
    config = mixed(text, write_text(tmp_path / "b.jsonl", 1), tmp_path / "run", "train.batch_size=64", "train.steps=8")
    run_ranks(1, train_config, config)
    tokens, a, b, both = (
        column(tmp_path / "run", key)[-1] for key in ("source_tokens", "val_loss/a", "val_loss/b", "val_loss")
    )
    assert tokens["a"] + tokens["b"] == 8 * 64 * 32
    assert tokens["a"] / tokens["b"] == pytest.approx(3, rel=0.1)
    assert both == pytest.approx(0.75 * a + 0.25 * b)


def test_a_dry_run_describes_the_run_and_writes_nothing(text, tmp_path, caplog):
    other = write_text(tmp_path / "b.jsonl", 1, documents=30)
    with caplog.at_level(logging.INFO, "tnl"):
        assert loop.train(mixed(text, other, tmp_path / "run", "run.dry=true", "train.steps=1000")) is None
    assert not (tmp_path / "run").exists()
    parameters = 384 * 32 + 2 * (4 * 32 * 32 + 2 * 16 * 32 + 3 * 32 * 64)
    assert all(part in caplog.text for part in (f"{parameters:,} parameters", "256,000 tokens", "GiB a rank"))
    epochs = [float(count) for count in re.findall(r"([\d.]+) epochs of", caplog.text)]
    assert epochs[1] / epochs[0] == pytest.approx(10 / 3, rel=0.3)  # a third of the tokens from a tenth of the text
