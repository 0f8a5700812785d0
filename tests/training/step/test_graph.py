"""A replayed pass is the ordinary one, and the optimizer still sees its gradients."""

import contextlib

import pytest
import torch
from runs import build, same_weights, weights

pytestmark = pytest.mark.gpu
SHAPE = ["model.hidden_size=256", "model.intermediate_size=704", "train.seq_len=256", "train.micro_batch_size=4"]
EAGER = ["train.compile=false"]


@contextlib.contextmanager
def started(text, *overrides):
    engine, loader, _ = build(text, *SHAPE, *overrides)
    with contextlib.closing(engine):
        yield engine, lambda step: loader.batches(step, step * 2048)


@pytest.mark.parametrize(
    "settings",
    [
        "train.precision=fp8",
        "train.precision=fp8 train.recompute=full data.reset_documents=false",
        "train.precision=fp8 model=selective_tiny",
        "train.precision=fp8 model=hgrn_tiny",
        "train.precision=fp8 model.experts=8 model.short_conv=4",
        "train.precision=bf16 model=delta_tiny model.experts=8 train.recompute=mlp",
        "train.precision=fp8 model=delta_tiny",
        "train.precision=fp8 model=kda_tiny",
        "train.precision=bf16 model=mamba2_tiny",
        "train.precision=fp8 model=gla_tiny model.mixers=[gla,mamba,rglru,s5,rwkv] model.num_hidden_layers=5",
        "train.precision=fp8 model=qkvu_tiny model.short_conv=4",
        "train.precision=bf16 model.lrpe_layers=[]",
        "model=windowed_tiny model.mixers=[linear,softmax] train.precision=fp8",
        "model=windowed_tiny model.mixers=[linear,softmax] train.precision=bf16",
        "model=windowed_tiny model.mixers=[linear,softmax] model.value_embeddings=true train.precision=fp8",
        "model=sparse_tiny model.mixers=[sparse] model.sparse_window=16 model.sparse_picks=4 train.precision=fp8",
    ],
)
def test_replays_give_the_same_bits_with_accumulation_new_shapes_and_more_documents(text, settings):
    found = []
    for graph in (False, True):
        overrides = [f"train.cuda_graph={graph}", "train.length_warmup=[[2,64]]", "optimizer.clip=0.01"]
        with started(text, *settings.split(), *overrides) as (engine, batches):
            results = [engine.step(batches(step), 1e-3) for step in range(1, 5)]
            crowded = [batch._replace(cu_seqlens=torch.arange(0, 1025, 2).int()) for batch in batches(5)]
            results += [engine.step(crowded, 1e-3), engine.step(batches(6), 1e-3)]
            found.append((results, weights(engine)))
    assert found[0][0] == found[1][0]
    assert same_weights(found[0][1], found[1][1])


def test_flash_attention_is_replayed_on_packed_documents(text):
    losses = []
    for graph in (False, True):
        with started(text, "model=llama_tiny", "train.precision=fp8", f"train.cuda_graph={graph}") as (engine, batches):
            losses.append([engine.step(batches(step), 1e-3).loss for step in range(4)])
    assert losses[1] == pytest.approx(losses[0], rel=5e-3)  # its backward pass does not repeat exactly


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_replayed_step_is_clipped_and_a_non_finite_one_is_skipped(text, precision):
    settings = [f"train.precision={precision}", "optimizer.eps=1", "optimizer.betas=[0,0]", "optimizer.weight_decay=0"]
    with started(text, *settings, *EAGER, "optimizer.clip=0.01") as (engine, batches):
        assert engine.config.train.cuda_graph
        factor = torch.ones((), device="cuda")
        engine.model.model.norm.register_forward_hook(lambda _, __, x: x.register_hook(lambda g: g * factor) and None)
        engine.step(batches(0), 1.0)
        [master] = engine.zero.optimizer.state

        before = master.detach().clone()
        assert engine.step(batches(1), 1.0).grad_norm > 0.1
        assert (master - before).norm().item() == pytest.approx(0.01, rel=0.01)

        before = master.detach().clone()
        factor.fill_(torch.inf)
        assert engine.step(batches(2), 1.0).skipped
        assert torch.equal(master, before)
        factor.fill_(1)
        assert not engine.step(batches(3), 1.0).skipped
