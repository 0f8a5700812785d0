"""One step under DeepSpeed is the step that plain PyTorch takes."""

import math
from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from helpers import compiling_with, slow, worst_error
from ranks import run_ranks
from runs import build, small_config, training_corpus, weights

from tnl.data.sampling.stream import TokenStream
from tnl.model.configuration import TnlConfig
from tnl.model.mixers.linear import slopes
from tnl.model.modeling import TnlForCausalLM
from tnl.training.callbacks.validation import spread_batches
from tnl.training.step import compiling

# With so large an epsilon the update is proportional to the gradient, so a wrong scale shows in the weights.
LINEAR = ["optimizer.eps=1", "optimizer.clip=0.5", "model.norm=rms"]


def two_steps(text, *overrides):
    engine, loader, held_out = build(text, *LINEAR, *overrides)
    before = weights(engine)
    results = [engine.step(loader.batches(1, position), 1.0)[:2] for position in (0, 256)]
    validation = engine.evaluate(spread_batches(held_out, engine.config.train, engine.mesh, tokens=160))
    return results, validation, {name: x - before[name] for name, x in weights(engine).items()}


@pytest.fixture(scope="module")
def plain(text):
    config = small_config(text, "unused", *LINEAR, "model.vocab_size=384", "data.validation_fraction=0.1")
    corpus = training_corpus(config)
    held_out = corpus.validation
    torch.manual_seed(0)
    model = TnlForCausalLM(TnlConfig(**asdict(config.model)))
    before = {name: x.detach().clone() for name, x in model.named_parameters()}
    groups = [{"params": [x], "weight_decay": 0.1 if x.ndim == 2 else 0} for x in model.parameters()]
    optimizer, results = torch.optim.AdamW(groups, lr=1.0, betas=(0.9, 0.95), eps=1.0), []

    def loss_of(batch):
        return F.cross_entropy(model(batch.input_ids, cu_seqlens=batch.cu_seqlens).logits.mT, batch.labels)

    for position in (0, 256):
        loss = loss_of(TokenStream(corpus, 0).batch(position, 8, 32))
        loss.backward()
        results.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        optimizer.step()
        optimizer.zero_grad()
    rows = [TokenStream(held_out, None).batch(row * (held_out.num_tokens // 5), 1, 32) for row in range(5)]
    validation = sum(loss_of(row).item() for row in rows) / 5
    return results, validation, {name: x.detach() - before[name] for name, x in model.named_parameters()}


@pytest.mark.parametrize(("ranks", "micro"), [(1, 1), (1, 4), (2, 2)])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.sampled(2)
def test_accumulation_ranks_and_sharding_change_nothing(text, plain, stage, ranks, micro):
    overrides = [f"parallel.zero_stage={stage}", f"train.micro_batch_size={micro}", "data.validation_fraction=0.1"]
    recompute = "train.recompute=" + {1: "none", 4: "full", 2: "full:1+elementwise"}[micro]
    for results, validation, change in run_ranks(ranks, two_steps, text, *overrides, recompute):
        assert torch.allclose(torch.tensor(results), torch.tensor(plain[0]), rtol=1e-5)
        assert validation == pytest.approx(plain[1], rel=1e-5)
        assert worst_error(*({k: x for k, x in c.items() if x.ndim == 2} for c in (change, plain[2]))) < 1e-5
        assert all(torch.allclose(x, plain[2][name], atol=3e-7) for name, x in change.items())


def first_update_in_bf16(text, stage):
    engine, loader, _ = build(text, "train.precision=bf16", f"parallel.zero_stage={stage}", "optimizer.weight_decay=0")
    before = weights(engine)
    engine.step(loader.batches(1, 0), 0.5)
    return max((x - before[name]).abs().max().item() for name, x in weights(engine).items())


@pytest.mark.parametrize("stage", [0, 1])
def test_adams_first_step_is_as_long_as_the_rate(text, stage):
    assert run_ranks(1, first_update_in_bf16, text, stage) == [pytest.approx(0.5, rel=0.01)]


def tiny_gradients_in_bf16(text, stage):
    """256 backward passes add 1 and then 255 times 2^-9 to one gradient. In bf16 the sum would stay at 1."""
    overrides = ["model.hidden_size=96", "model.num_attention_heads=12", "optimizer.clip=0"]
    engine, _, _ = build(text, "train.precision=bf16", f"parallel.zero_stage={stage}", *overrides)
    weight = engine.model.lm_head.weight
    engine.model.forward = lambda size: size * engine.model.model.embed_tokens(torch.tensor(0))[0].float()
    for size in [1.0] + [2.0**-9] * 255:
        engine.zero.backward(engine.zero.forward(size) * 1)
    engine.zero.deepspeed.step()
    master = next(iter(engine.zero.optimizer.state))
    dtypes = weight.dtype, master.dtype
    return (
        float(engine.zero.deepspeed.get_global_grad_norm()),
        dtypes,
        engine.model.model.layers[0].mixer.decay.slopes().tolist(),
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.sampled(3)
def test_bf16_keeps_gradient_sums_master_weights_and_slopes_wide(text, stage):
    [(norm, dtypes, kept)] = run_ranks(1, tiny_gradients_in_bf16, text, stage)
    assert norm == pytest.approx(1 + 255 / 512)
    assert dtypes == (torch.bfloat16, torch.float32)
    assert kept == slopes("alibi", 12, 0, 2)


def poisoned_step(text, *overrides):
    engine, loader, _ = build(text, *overrides)

    def snapshot():
        moments = [x.clone() for state in engine.zero.optimizer.state.values() for x in state.values()]
        return [*weights(engine).values(), *moments]

    results = [engine.step(loader.batches(1, 0), 0.01) for _ in range(2)]
    before = snapshot()
    factor = torch.inf if engine.world.rank == 1 else 1.0
    with engine.model.model.norm.register_forward_hook(lambda _, __, x: x.register_hook(lambda g: g * factor) and None):
        results.append(engine.step(loader.batches(1, 0), 0.01))
    unchanged = all(map(torch.equal, snapshot(), before))
    results.append(engine.step(loader.batches(1, 0), 0.01))
    return [result.skipped for result in results], unchanged, all(x.isfinite().all() for x in snapshot())


@pytest.mark.parametrize(
    ("stage", "precision"),
    [*((stage, "bf16") for stage in range(4)), (1, "fp32"), *(slow(x, "fp32") for x in (0, 2, 3))],
)
@pytest.mark.sampled(2)
def test_an_infinite_gradient_on_one_rank_skips_the_step_on_all(text, stage, precision):
    outcomes = run_ranks(2, poisoned_step, text, f"parallel.zero_stage={stage}", f"train.precision={precision}")
    assert outcomes == [([False, False, True, False], True, True)] * 2


@pytest.mark.parametrize(
    ("stage", "precision"), [(0, "fp32"), slow(0, "bf16"), (1, "bf16"), slow(2, "fp32"), (3, "bf16")]
)
@pytest.mark.sampled(3)
def test_muon_skips_a_step_likewise(text, stage, precision):
    settings = ["optimizer=muon", f"parallel.zero_stage={stage}", f"train.precision={precision}"]
    outcomes = run_ranks(2, poisoned_step, text, *settings)
    assert outcomes == [([False, False, True, False], True, True)] * 2


def compiled_sweep(text):
    losses = []
    torch.compile = compiling_with("eager")
    torch._dynamo.config.recompile_limit = compiling.MOST_GRAPHS = 1  # all blocks of a model must share a compilation
    for family in ("llama", "hgrn"):
        engine, loader, _ = build(text, f"model={family}_tiny", "train.compile=true", "data.reset_documents=false")
        losses.append(engine.step(loader.batches(1, 0), 0.01).loss)
        engine.close()
    return losses


@pytest.mark.slow
def test_the_models_of_a_sweep_do_not_share_a_limit_of_recompilations(text):
    assert run_ranks(1, compiled_sweep, text) == [pytest.approx([math.log(384)] * 2, rel=0.02)]


def inputs_of_two_steps(text):
    _, loader, _ = build(text, "train.micro_batch_size=2")
    return [torch.cat([batch.input_ids for batch in loader.batches(1, position)]) for position in (0, 256)]


def test_ranks_share_the_stream_without_gap_or_overlap(text):
    first, second = run_ranks(2, inputs_of_two_steps, text)
    corpus = training_corpus(small_config(text, "unused"))
    expected = TokenStream(corpus, 0).batch(0, 16, 32).input_ids
    assert torch.equal(torch.cat([first[0], second[0], first[1], second[1]]), expected)


@pytest.mark.gpu
def test_forward_and_backward_never_make_the_host_wait(text):
    engine, loader, _ = build(text, "model.hidden_size=256", "train.micro_batch_size=4", "train.compile=false")
    engine.step(loader.batches(1, 0), 1e-3)
    batches = loader.batches(1, 256)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = engine.accumulate(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def flops_of_batches(text, *overrides):
    """Those that the engine reports, and those of each document by itself."""
    engine, loader, _ = build(text, "model.mixers=[softmax]", "model.lrpe_layers=[]", *overrides)
    [batch] = loader.batches(1, 0)
    lengths = batch.cu_seqlens.diff().tolist() if engine.config.data.reset_documents else [32]
    each = sum(length * engine.model.flops_per_token(context=length / 2) for length in lengths) / sum(lengths)
    without_attention = engine.model.flops_per_token(context=0)
    return engine.flops_per_token([batch]) - without_attention, each - without_attention


@pytest.mark.parametrize("packed", ["true", "false"])
@pytest.mark.parametrize(("window", "within"), [("null", 1e-9), (4, 0.06)])
def test_a_steps_flops_count_only_the_keys_that_its_tokens_see(text, packed, window, within):
    [(reported, exact)] = run_ranks(
        1, flops_of_batches, text, f"model.window={window}", f"data.reset_documents={packed}"
    )
    assert reported == pytest.approx(exact, rel=within)
