"""Under ZeRO-3 a rank holds its share of the model: while it is built, between the passes, and in each copy."""

from unittest import mock

import pytest
import torch
from helpers import compiling_with, slow, worst_error
from ranks import run_ranks
from runs import build, column, same_weights, train, weights
from torch.multiprocessing.reductions import StorageWeakRef

from tnl.training.step import compiling
from tnl.training.step.engine import Engine
from tnl.training.zero import settings

STAGE_3 = "parallel.zero_stage=3"


def built(text, *overrides):
    """The first weights, and the most values that were whole at any time at which one more module was finished."""
    modules, most = [], 0

    def count(_, __, module):
        nonlocal most
        modules.append(module)
        whole = {x for each in modules if each is not None for x in each._parameters.values() if x is not None}
        most = max(most, sum(x.numel() for x in whole if not x.is_meta))

    with torch.nn.modules.module.register_module_module_registration_hook(count):
        engine, _, _ = build(text, *overrides)
    return weights(engine), most


@pytest.mark.parametrize(
    "model",
    ["model=llama_tiny model.tie_word_embeddings=false", "model.mixers=[linear,hgrn] model.decay=learned"],
)
def test_a_model_is_built_in_shares_from_the_same_random_numbers(text, model):
    [(expected, whole)] = run_ranks(1, built, text, *model.split())
    for actual, most in run_ranks(2, built, text, *model.split(), STAGE_3):
        assert same_weights(actual, expected)
        assert most < whole / 100


def started_from(text, first):
    fresh, _, _ = build(text, STAGE_3)
    return weights(Engine(fresh.config, fresh.world, weights=first))


def test_first_weights_reach_every_share_and_a_missing_one_is_named(text):
    first = {name: torch.randn_like(x) for name, x in run_ranks(1, built, text)[0][0].items()}
    assert all(same_weights(actual, first) for actual in run_ranks(2, started_from, text, first))
    del first["model.layers.1.mlp.up.weight"]
    with pytest.raises(RuntimeError, match=r"only one of.*layers\.1\.mlp\.up"):
        run_ranks(1, started_from, text, first)


def passes_with_large_weights(text, *overrides):
    """The loss and the norm of two steps, and how many gathered matrices were still in memory after a forward pass."""
    torch.compile = compiling_with("aot_eager")
    torch._dynamo.config.recompile_limit = compiling.MOST_GRAPHS = 1  # all blocks must share a compilation
    shape = ["model.hidden_size=128", "model.intermediate_size=800", "model.lrpe_layers=[]", "train.batch_size=2"]
    with mock.patch.object(settings, "GATHERED_VALUES", 0):  # as in a model that is far larger than that bound
        engine, loader, _ = build(text, *shape, "data.reset_documents=false", *overrides)
    gathered, alive = [], []
    for block in engine.model.model.layers:
        block.register_forward_pre_hook(lambda x, _: gathered.append(StorageWeakRef(x.mlp.up.weight.untyped_storage())))
    engine.model.register_forward_hook(lambda *_: alive.append(sum(not x.expired() for x in gathered)))
    return [engine.step(loader.batches(1, position), 0.01)[:2] for position in (0, 64)], alive, len(gathered)


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_a_blocks_weights_are_freed_between_its_passes(text, compiled):
    [(expected, _, _)] = run_ranks(1, passes_with_large_weights, text)
    for results, alive, gathers in run_ranks(2, passes_with_large_weights, text, STAGE_3, f"train.compile={compiled}"):
        assert (alive, gathers) == ([0, 0], 4)
        assert torch.allclose(torch.tensor(results), torch.tensor(expected), rtol=1e-4)


@pytest.mark.parametrize("more", ["optimizer.kind=muon", slow("parallel.sequence=2")])
@pytest.mark.slow
def test_two_copies_on_four_ranks_train_as_one_rank_and_save_one_copy(text, tmp_path, more):
    common = [STAGE_3, "train.steps=4", "train.micro_batch_size=1", "optimizer.eps=1e-3", more]
    copies = [*common, "parallel.shard_ranks=2"]
    alone = [*common, "parallel.sequence=1"]
    [(expected, _)] = run_ranks(1, train, text, tmp_path / "alone", *alone)

    run = tmp_path / "copies"
    run_ranks(4, train, text, run, *copies, "run.stop_at_step=2")
    assert len(list(run.glob("checkpoints/*/*.safetensors"))) == 4  # two files of each rank of the first copy
    for actual, _ in run_ranks(4, train, text, run, *copies):
        assert worst_error(actual, expected) < 1e-3
    for key in ("loss", "grad_norm"):
        assert column(run, key) == pytest.approx(column(tmp_path / "alone", key), rel=1e-4)
