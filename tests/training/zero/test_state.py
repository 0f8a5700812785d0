"""Any ZeRO stage and number of ranks gets every weight and moment of a checkpoint, as DeepSpeed sees them."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import worst_error
from ranks import run_ranks
from runs import build, column, small_config, weights

from tnl.artifacts.checkpoint.folder import Manifest, folder_of
from tnl.artifacts.checkpoint.reading import open_checkpoint
from tnl.artifacts.checkpoint.tensors import snapshot_of
from tnl.common.sharding import Sharding
from tnl.training import loop
from tnl.training.saving.writing import Write
from tnl.training.step.engine import Engine
from tnl.training.world import World
from tnl.training.zero.partitions import Partition
from tnl.training.zero.state import load_partition, shards_of

SETTINGS = ["optimizer=muon", "model.norm=rms", "train.precision=bf16", "train.batch_size=6"]
STAGES = [f"parallel.zero_stage={stage}" for stage in (1, 2, 3)]


def state_of(engine):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if engine.config.parallel.zero_stage < 3:  # DeepSpeed links its accessors once, before Muon has all its state.
        engine.zero.deepspeed.optimizer._relink_hp_params_optimizer_state()
    state = {(name, "as used"): x for name, x in weights(engine).items()}
    for name, x in engine.model.named_parameters():
        state[name] = safe_get_full_fp32_param(x).clone()
        is_muons = "layers" in name and "norm" not in name
        for key in ["momentum_buffer"] if is_muons else ["exp_avg", "exp_avg_sq"]:
            state[name, key] = safe_get_full_optimizer_state(x, key).clone()
    return state, {int(x["step"]) for x in engine.zero.optimizer.state.values() if "step" in x}


def train_at_each_stage(text, folder):
    states, close = [], Engine.close
    Engine.close = lambda engine: (states.append(state_of(engine)), close(engine))
    for stage in STAGES:
        loop.train(small_config(text, folder / stage, *SETTINGS, stage, "run.stop_at_step=3"))
    return states


def load_each_at_the_next_stage(text, folder):
    states = []
    for saved, stage in zip(STAGES, [*STAGES[1:], STAGES[0]]):
        engine, _, _ = build(text, *SETTINGS, stage)
        engine.zero.state.load(folder_of(folder / saved, 3))
        states.append(state_of(engine))
        engine.close()
    return states


def test_another_stage_and_number_of_ranks_get_the_same_weights_and_moments(text, tmp_path):
    trained = run_ranks(2, train_at_each_stage, text, tmp_path)[-1]
    for ranks in (1, 3):
        loaded = run_ranks(ranks, load_each_at_the_next_stage, text, tmp_path)[-1]
        for (expected, _), (actual, steps) in zip(trained, loaded, strict=True):
            assert all(x.any() for x in expected.values())
            assert (worst_error(actual, expected), steps) == (0, {3})


def train_through_the_stages(text, folder):
    loop.train(small_config(text, folder / "whole", *SETTINGS[:2]))
    for stage, last in ((0, 2), (3, 4), (0, 6), (2, 8), (1, 10)):
        changes = [f"parallel.zero_stage={stage}", f"run.stop_at_step={last}"]
        loop.train(small_config(text, folder / "parts", *SETTINGS[:2], *changes))


@pytest.mark.slow
def test_a_run_that_changes_its_stage_continues_one_curve(text, tmp_path):
    run_ranks(2, train_through_the_stages, text, tmp_path)
    assert column(tmp_path / "parts", "loss") == pytest.approx(column(tmp_path / "whole", "loss"), rel=1e-5)


def save_with_two_process_groups(folder, values):
    """Shards a dense weight over both ranks. Each rank has an expert of its own, in a process group of its own."""
    world = World.find()
    world.connect(1)
    alone, _ = dist.new_subgroups(1)
    shards = []
    for name, ranks in (("dense", dist.group.WORLD), (f"expert.{world.rank}", alone)):
        weight = values[name]
        sharding = Sharding([weight.numel()], ranks.size())
        padded = F.pad(weight.flatten(), (0, sharding.length * ranks.size() - weight.numel()))
        master = padded.chunk(ranks.size())[ranks.rank()]
        state = {"exp_avg": 2 * master, "step": torch.tensor(7.0), "warm": 3}
        shards += shards_of(Partition(master, [weight], sharding, ranks), state, {weight: name})
    manifest = Manifest(step=7, tokens=0, ranks=2, config={}, corpus="", tokenizer="", files={})
    assert Write(folder, manifest, snapshot_of(shards, world.rank), world, patience=60).finish() is None
    world.on_all(lambda: None)


def test_weights_of_different_process_groups_load_into_one_partition(tmp_path):
    values = {"dense": torch.randn(3, 5), "expert.0": torch.randn(2, 3), "expert.1": torch.randn(2, 3)}
    run_ranks(2, save_with_two_process_groups, folder_of(tmp_path, 7), values)
    sharding = Sharding([x.numel() for x in values.values()], ranks=1)
    partition = Partition(torch.zeros(sharding.length), list(values.values()), sharding, ranks=None)
    state = load_partition(partition, open_checkpoint(folder_of(tmp_path, 7)), {x: name for name, x in values.items()})
    expected = F.pad(torch.cat([x.flatten() for x in values.values()]), (0, 1))
    assert torch.equal(partition.master, expected)
    torch.testing.assert_close(state, {"exp_avg": 2 * expected, "step": torch.tensor(7.0), "warm": 3}, rtol=0, atol=0)
