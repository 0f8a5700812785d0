"""Muon under DeepSpeed takes the step that its formula gives."""

from dataclasses import asdict

import pytest
import torch
import yaml
from helpers import error, slow, worst_error
from ranks import run_ranks
from runs import SMALL, build, small_config, tnl_train, training_corpus, weights

from tnl.data.sampling.stream import TokenStream
from tnl.model.configuration import TnlConfig
from tnl.model.modeling import TnlForCausalLM

SETTINGS = ["optimizer.kind=muon", "model.norm=rms", "optimizer.eps=1e-3", "optimizer.momentum=0.8"]
RATE, POSITIONS = 0.01, (0, 384, 768)
STACKED = {"qkv": 3, "up": 2}


def orthogonalised(x):
    """Five Newton-Schulz steps, which act on each singular value alone."""
    u, s, v = torch.linalg.svd(x.double() / x.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ v).float()


def by_formula(text, clip, stacked=STACKED):
    config = small_config(text, "unused", *SETTINGS, "model.vocab_size=384")
    stream = TokenStream(training_corpus(config), 0)
    torch.manual_seed(0)
    model = TnlForCausalLM(TnlConfig(**asdict(config.model)))
    before = {name: x.detach().clone() for name, x in model.named_parameters()}
    momenta = {x: torch.zeros_like(x) for x in model.model.layers.parameters() if x.ndim == 2}
    rest = [{"params": [x], "weight_decay": 0.1 * (x.ndim == 2)} for x in model.parameters() if x not in momenta]
    adam = torch.optim.AdamW(rest, lr=RATE, betas=(0.9, 0.95), eps=1e-3)
    parts = {x: stacked.get(name.split(".")[-2], 1) for name, x in model.named_parameters()}
    for position in POSITIONS:
        batch = stream.batch(position, 12, 32)
        model(batch.input_ids, targets=batch.labels, cu_seqlens=batch.cu_seqlens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        adam.step()
        for x, momentum in momenta.items():
            momentum.lerp_(x.grad, 0.2)
            directions = x.grad.lerp(momentum, 0.8).chunk(parts[x])
            update = torch.cat([0.2 * max(part.shape) ** 0.5 * orthogonalised(part) for part in directions])
            x.data -= RATE * (update + 0.1 * x.data)
        model.zero_grad()
    return {name: x.detach() - before[name] for name, x in model.named_parameters()}


def by_engine(text, *overrides):
    engine, loader, _ = build(text, *SETTINGS, "train.batch_size=12", "train.micro_batch_size=1", *overrides)
    before = weights(engine)
    for position in POSITIONS:
        engine.step(loader.batches(1, position), RATE)
    return {name: x - before[name] for name, x in weights(engine).items()}


@pytest.mark.parametrize(("stage", "ranks"), [(0, 2), slow(1, 1), (1, 3), slow(2, 3), (3, 3)])
@pytest.mark.sampled(2)
def test_every_stage_clips_the_gradient_and_follows_the_formula(text, stage, ranks):
    """Three ranks cut through the matrices, and ZeRO-3 has to pad them."""
    expected = by_formula(text, clip=0.5)
    for actual in run_ranks(ranks, by_engine, text, f"parallel.zero_stage={stage}", "optimizer.clip=0.5"):
        assert worst_error(actual, expected) < 1e-3


def test_stacked_matrices_can_stay_whole(text):
    actual = run_ranks(2, by_engine, text, "optimizer.split_matrices=false", "optimizer.clip=0")[0]
    assert worst_error(actual, by_formula(text, clip=0, stacked={})) < 1e-3


def test_in_bf16_the_gradient_is_clipped_and_not_the_update(text):
    actual, expected = (
        run_ranks(2, by_engine, text, "train.precision=bf16", "optimizer.clip=0.5")[0],
        by_formula(text, 0.5),
    )
    matrices = [name for name, x in expected.items() if x.ndim == 2]
    assert [actual[name].norm().item() for name in matrices] == pytest.approx(
        [expected[name].norm().item() for name in matrices], rel=0.05
    )
    assert error(*(torch.cat([x[name].flatten() for name in matrices]) for x in (actual, expected))) < 0.15


@pytest.mark.parametrize(("given", "split"), [([], True), (["optimizer.split_matrices=false"], False)])
def test_a_resumed_run_treats_its_matrices_as_it_began(text, tmp_path, given, split):
    run = tmp_path / "run"
    tnl_train(tmp_path, *SMALL, f"data.path={text}", "run.dir=run", "optimizer=muon", "run.stop_at_step=1", *given)
    assert "Resumed" in tnl_train(tmp_path, "run.dir=run", "run.stop_at_step=2", "optimizer.split_matrices=null")
    assert yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["split_matrices"] is split
