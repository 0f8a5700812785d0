"""Two layers of the largest presets take steps on a GPU."""

import contextlib

import pytest
import torch

from tnl.benchmarks.tgs.steps import random_batch
from tnl.configs.presets import preset_config
from tnl.training.planning.plan import resolve
from tnl.training.step.engine import Engine
from tnl.training.world import World


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("size", ["7b", "15b"])
def test_they_learn_a_batch_by_heart(size, precision):
    settings = ["model.num_hidden_layers=2", "train.seq_len=4096", "parallel.zero_stage=3", "train.compile=false"]
    world = World.find()
    world.connect(2)
    config = resolve(preset_config(f"tnl_{size}", *settings, f"train.precision={precision}"), world, vocabulary=0)
    with contextlib.closing(Engine(config, world)) as engine:
        batches = [random_batch(engine, rows=1, length=4096)]
        results = [engine.step(batches, 1e-4) for _ in range(4)]
    torch.cuda.empty_cache()
    assert not any(result.skipped for result in results)
    assert results[-1].loss < results[0].loss - 0.1
