"""Small training runs, for the tests of everything that makes or reads one."""

import io
import json
import logging
import os
import random
from contextlib import redirect_stderr
from unittest import mock

import torch
from ranks import run_ranks

from tnl.configs.load import compose
from tnl.scripts import train as train_verb
from tnl.training import loop
from tnl.training.feeding.loader import Loader
from tnl.training.feeding.text import open_text
from tnl.training.planning.plan import resolve
from tnl.training.step.engine import Engine
from tnl.training.world import World

SMALL = [
    "model.num_hidden_layers=2", "model.hidden_size=32", "model.num_attention_heads=2", "model.intermediate_size=64",
    "train.seq_len=32", "train.batch_size=8", "train.steps=10", "schedule.warmup_steps=2", "optimizer.lr=0.01",
    "validation.tokens=256", "wandb.mode=disabled",
]  # fmt: skip


def write_text(path, seed=0, documents=300):
    words, generator = ["state", "decay", "chunk", "head", "token", "linear", "span"], random.Random(seed)
    texts = (" ".join(generator.choices(words, k=generator.randint(1, 20))) for _ in range(documents))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def small_config(text, run, *overrides):
    return compose([*SMALL, f"data.path='{text}'", f"run.dir='{run}'", *overrides])


def build(text, *overrides):
    """For `run_ranks`: an engine, its loader and the held-out text."""
    world = World.find()
    config = resolve(small_config(text, "unused", *overrides), world)
    mixture, held_out, _ = open_text(config.data, validating=True)
    world.connect(2)
    engine = Engine(config, world)
    return engine, Loader(mixture.stream(0), config.train, engine.mesh), held_out["train"]


def training_corpus(config):
    return open_text(config.data, validating=False).mixture.corpora["train"]


def weights(engine):
    """The whole model, whatever its ZeRO stage."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.model.parameters())):
        return {name: parameter.detach().clone() for name, parameter in engine.model.named_parameters()}


def train(text, run, *overrides):
    """For `run_ranks`. Returns the last weights and what the run said."""
    kept, said, close = {}, [], Engine.close

    def look_and_close(engine):
        kept.update(weights(engine))
        close(engine)

    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("tnl").addHandler(handler)
    logging.getLogger("tnl").setLevel(logging.INFO)
    with mock.patch.object(Engine, "close", look_and_close):
        loop.train(small_config(text, run, *overrides))
    return kept, "\n".join(said)


def column(run, key):
    return [json.loads(line).get(key) for line in (run / "metrics.jsonl").read_text().splitlines()]


def same_weights(a, b):
    return a.keys() == b.keys() and len(a) > 0 and all(torch.equal(a[name], b[name]) for name in a)


def command(folder, *words):
    """For `run_ranks`: `tnl train` in a folder. Returns all that it said, with its error, if any, last."""
    os.chdir(folder)
    with redirect_stderr(io.StringIO()) as said:
        try:
            train_verb.main([str(word) for word in words])
        except SystemExit as error:
            print(error.code, file=said)
    return said.getvalue()


def tnl_train(folder, *words, ranks=1):
    return run_ranks(ranks, command, folder, *words)[0]


def commands(folder, *lines):
    """For `run_ranks`: as `command`, for several in one process. Each is a list of words."""
    return [command(folder, *words) for words in lines]
