"""Small trained runs and their exports, made once in a process and shared by the tests that only read them."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import remote_code
import torch
import transformers
from ranks import run_ranks
from runs import small_config, write_text

from tnl.training import loop
from tnl.training.huggingface.export import export
from tnl.training.step.engine import Engine

remote_code.speed_up()

FOLDER = tempfile.TemporaryDirectory()
PROBE = torch.randint(257, (2, 70), generator=torch.Generator().manual_seed(1))
KINDS = {
    "tied": ["checkpoint.every=5"],
    "untied": ["model.tie_word_embeddings=false", "model.norm=rms", "model.learn_lrpe=true"],
    "llama": ["model=llama_tiny"],
    "experts": ["model.experts=4", "model.dense_layers=0", "model.balance_loss=0.1", "model.balance_rate=0.01"],
}


class Exported(NamedTuple):
    run: Path
    folder: Path
    logits: torch.Tensor  # the trainer's, for PROBE
    text: Path


def train_each(text, runs):
    """For `run_ranks`. Trains each run of `{folder: overrides}`, and returns its engine's last logits and weights."""
    from deepspeed.utils import safe_get_full_fp32_param

    results, close = [], Engine.close

    def look_and_close(engine):
        with torch.no_grad():
            logits = engine.zero.forward(PROBE).logits
        masters = {name: safe_get_full_fp32_param(p) for name, p in engine.model.named_parameters()}
        weights = {name: p if masters[name] is None else masters[name] for name, p in engine.model.named_parameters()}
        results.append((logits, {name: weight.detach().clone() for name, weight in weights.items()}))
        close(engine)

    Engine.close = look_and_close
    for run, overrides in runs.items():
        loop.train(small_config(text, run, *overrides))
    return results


def exported(kind="tied"):
    return _exported(kind)


@functools.cache
def _exported(kind):
    root = Path(FOLDER.name)
    text, run, folder = root / "text.jsonl", root / f"{kind}-run", root / kind
    if not text.exists():
        write_text(text)
    [[(logits, _)]] = run_ranks(1, train_each, text, {run: KINDS[kind]})
    export(run, folder, shard_size="40KB")
    return Exported(run, folder, logits, text)


def load_remote(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)
