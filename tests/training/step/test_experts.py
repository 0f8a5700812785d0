"""Runs with experts: their balancing, and that no way of splitting a step or the experts changes it."""

import random
import time
from contextlib import nullcontext

import pytest
import torch
from collectives import Tracer
from helpers import slow, worst_error
from ranks import Ranks, run_ranks
from runs import SMALL, build, column, command, commands, same_weights, train

from tnl.artifacts.checkpoint.reading import find_checkpoint, read_weights
from tnl.common.errors import ConfigError
from tnl.configs.load import compose
from tnl.data.sampling.stream import Batch
from tnl.training.huggingface.export import export
from tnl.training.optimizers import muon
from tnl.training.planning.forecast.traffic import step_collectives
from tnl.training.planning.memory import meta_model

# With so large an epsilon the update is proportional to the gradient, so a wrong scale shows in the weights.
EXPERTS = [
    "model.experts=4", "model.dense_layers=0", "model.shared_gate=true", "model.norm=rms", "model.balance_loss=0.1",
    "model.balance_rate=0.01", "optimizer.eps=1", "optimizer.lr=0.3", "optimizer.clip=0.5", "train.steps=4",
    "train.micro_batch_size=2", "train.diagnostics_every=4",
]  # fmt: skip
BIAS = "model.layers.1.mlp.balancing_bias"


def run(text, folder, ranks, settings=""):
    run_ranks(ranks, train, text, folder, *EXPERTS, *settings.split())
    return folder


def saved(folder):
    return read_weights(find_checkpoint(folder, None))


def assert_same_run(folder, expected):
    for key in ("loss", "aux_loss", "grad_norm", "largest_load/1", "idle_experts/0"):
        assert column(folder, key) == pytest.approx(column(expected, key), rel=2e-5), key
    for key in ("val_loss", "layer_grad_norm", "layer_weight_norm"):
        assert column(folder, key)[-1] == pytest.approx(column(expected, key)[-1], rel=2e-5), key
    assert worst_error(saved(folder), saved(expected)) < 2e-5
    assert torch.equal(saved(folder)[BIAS], saved(expected)[BIAS])


@pytest.fixture(scope="module")
def alone(text, tmp_path_factory):
    return run(text, tmp_path_factory.mktemp("alone"), 1, "train.micro_batch_size=8")


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        slow(1, "train.segment_len=16 train.recompute=full"),
        slow(2, "parallel.zero_stage=0"),
        slow(2, "parallel.zero_stage=3"),
        slow(2, "parallel.experts=2 train.recompute=mlp"),
        slow(2, "parallel.experts=2 train.fused=true train.recompute=full train.segment_len=16"),
        slow(2, "parallel.experts=2 parallel.zero_stage=3 train.recompute=elementwise"),
        slow(4, "parallel.experts=4 parallel.zero_stage=2"),
        slow(4, "parallel.experts=2 parallel.sequence=2"),
        slow(4, "parallel.experts=2 parallel.sequence=4 parallel.zero_stage=2"),
        slow(4, "parallel.experts=2 parallel.sequence=2 parallel.zero_stage=3 train.recompute=full"),
    ],
)
def test_any_split_gives_one_ranks_run(text, tmp_path, alone, ranks, settings):
    fused = "fused" in settings  # Its attention stores SiLU's slope in one byte.
    expected = run(text, tmp_path / "alone", 1, "train.fused=true train.segment_len=16") if fused else alone
    assert_same_run(run(text, tmp_path / "split", ranks, settings), expected)


def test_a_run_resumes_with_its_experts_on_another_number_of_ranks(text, tmp_path, alone):
    run(text, tmp_path, 2, "parallel.experts=2 run.stop_at_step=2")
    run_ranks(1, command, tmp_path, f"run.dir={tmp_path}")
    assert_same_run(tmp_path, alone)


@pytest.mark.slow
def test_muon_resumes_through_every_stage_and_starts_from_an_earlier_run(text, tmp_path, alone):
    common = f"optimizer.kind=muon optimizer.lr=0.01 run.init_from={alone} "
    expected = run(text, tmp_path / "alone", 1, common)
    for step, (ranks, sharing, stage) in enumerate([(4, 2, 3), (4, 4, 1), (2, 1, 2), (4, 2, 2)], start=1):
        settings = f"parallel.experts={sharing} parallel.zero_stage={stage} run.stop_at_step={step}"
        moved = run(text, tmp_path / "moved", ranks, common + settings)
    assert column(moved, "loss") == pytest.approx(column(expected, "loss"), rel=2e-5)
    assert worst_error(saved(moved), saved(expected)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "stage", "sharing"), [("bf16", 1, 2), ("fp8", 1, 4), ("bf16", 2, 4), ("fp8", 3, 2)]
)
def test_in_low_precision_four_ranks_follow_one_ranks_curve(text, tmp_path, precision, stage, sharing):
    common = f"train.precision={precision} model.short_conv=2 "
    expected = run(text, tmp_path / "alone", 1, common)
    settings = f"parallel.experts={sharing} parallel.sequence=2 parallel.zero_stage={stage}"
    split = run(text, tmp_path / "split", 4, common + settings)
    rounding = 0.05 if precision == "fp8" else 0.02  # as for two NCCL ranks
    assert column(split, "loss") == pytest.approx(column(expected, "loss"), rel=2e-3)
    assert column(split, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=rounding)
    assert saved(split)[BIAS].dtype == torch.float32


@pytest.mark.slow
def test_kills_at_random_moments_end_on_the_same_bits(text, tmp_path):
    settings = "parallel.experts=2 train.precision=bf16 train.steps=24 checkpoint.every=2"
    whole, killed, generator = run(text, tmp_path / "whole", 2, settings), tmp_path / "killed", random.Random(0)

    def logged():
        return (killed / "metrics.jsonl").read_text().count("\n") if (killed / "metrics.jsonl").exists() else 0

    for step in sorted(generator.sample(range(3, 18), 3)):
        ranks = Ranks(2, train, text, killed, *EXPERTS, *settings.split())
        while ranks.running() and logged() < step:
            time.sleep(0.005)
        time.sleep(generator.uniform(0, 0.05))
        ranks.kill()
    assert logged() < 24
    assert same_weights(saved(run(text, killed, 2, settings)), saved(whole))
    assert saved(whole)[BIAS].any()
    assert column(killed, "loss") == column(whole, "loss")


def predicted_and_sent(text, *overrides):
    tracer = Tracer()
    with tracer.listening():
        engine, loader, _ = build(text, *EXPERTS, "train.precision=bf16", "parallel.experts=2", *overrides)
        sent = sum(x.sent for x in tracer.step(engine, loader.batches(1, 0), 0.01).collectives)
    return sum(x.calls * x.sent for x in step_collectives(engine.config, meta_model(engine.config.model), 4)), sent


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_the_predicted_bytes_are_those_that_real_ranks_send(text, recompute):
    settings = ["train.seq_len=512", "model.expert_size=128", "train.fused=true", f"train.recompute={recompute}"]
    predicted, sent = torch.tensor(run_ranks(4, predicted_and_sent, text, *settings)).mean(0).tolist()
    assert predicted == pytest.approx(sent, rel=0.1)


def look_at_steps(text):
    """Returns what a good step and then one with a non-finite gradient leave, and the shapes that Muon saw."""
    shapes, orthogonalise = set(), muon.orthogonalise
    muon.orthogonalise = lambda x, *others: shapes.add(tuple(x.shape)) or orthogonalise(x, *others)
    settings = ["optimizer.kind=muon", "train.precision=bf16", "model.expert_size=48", "model.shared_experts=0"]
    engine, loader, _ = build(text, *EXPERTS, *settings)
    layer = engine.model.model.layers[1].mlp
    layer.balancing_bias[3] = -8.0
    seen = []
    for step in (1, 2):
        skipped = engine.step(loader.batches(step, 256 * step), 0.01).skipped
        seen.append((skipped, layer.balancing_bias.clone(), layer.last_counts.clone(), engine.metrics))
        layer.down.weight.register_hook(lambda gradient: gradient * torch.inf)
    return seen, shapes


def test_a_step_moves_the_bias_towards_idle_experts_unless_it_is_skipped_and_muon_takes_each_expert_alone(text):
    [[(first, second), shapes]] = run_ranks(1, look_at_steps, text)
    skipped, bias, counts, metrics = first
    assert (skipped, int(counts.sum()), int(counts[3])) == (False, 2 * 8 * 32, 0)
    assert (metrics["idle_experts/1"], metrics["largest_load/1"]) == (1, counts.max() / 128)
    direction = (128 - counts).sign().float()
    assert torch.allclose(bias, torch.tensor([0, 0, 0, -8.0]) + 0.01 * (direction - direction.mean()), atol=1e-6)
    assert (second[0], second[1].tolist(), second[2].tolist()) == (True, bias.tolist(), counts.tolist())
    assert {(2 * 4 * 2, 48, 32), (2 * 4, 32, 48)} <= shapes  # two layers of four experts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.experts=3 parallel.experts=2", "needs a model.experts that it divides, not 3"),
        ("model.experts=6 parallel.experts=3", "needs a number of ranks that it divides, not 4"),
        ("model.experts=4 parallel.experts=2 parallel.zero_stage=0", "needs a parallel.zero_stage from 1 to 3"),
        ("model.experts=2 model.active_experts=3", "model.active_experts=3 must be at most model.experts=2"),
        ("model.experts=2 model.dense_layers=4", "leaves none of the 4 layers with experts"),
        ("model.feed_forward=experts", "as in model.experts=32"),
    ],
)
def test_impossible_settings_are_refused_with_their_fix(settings, message, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigError, match=message):
        compose(settings.split())


def test_a_fine_tune_shares_the_experts_of_its_model_also_when_it_resumes_or_branches(text, tmp_path):
    settings = [f"data.path={text}", *(word for word in SMALL if not word.startswith("model.")), "train.steps=2"]
    tune = [*settings, "run.init_from=first", "checkpoint.every=1"]
    lines = [[*SMALL, *EXPERTS, *settings, "run.dir=first"], [*tune, "run.dir=whole"]]
    lines += [[*tune, "run.dir=shared", "parallel.experts=2", "run.stop_at_step=1"], ["run.dir=shared"]]
    lines += [["run.branch_from=whole", "run.branch_step=1", "run.dir=branch", "parallel.experts=2"]]
    lines += [[*SMALL, *settings, "run.dir=dense"], [*settings, "run.init_from=dense", "parallel.experts=2"]]
    *_, refusal = run_ranks(2, commands, tmp_path, *lines)[0]
    losses = column(tmp_path / "whole", "loss")
    assert column(tmp_path / "shared", "loss") == pytest.approx(losses, rel=1e-5)
    assert column(tmp_path / "branch", "loss")[-1] == pytest.approx(losses[-1], rel=1e-5)
    assert "needs a model.experts that it divides, not 0" in refusal


@pytest.mark.parametrize("rate", [0, 0.01], ids=["no bias", "a learnt bias"])
def test_the_summary_promises_a_native_export_only_if_no_earlier_training_left_a_bias(text, tmp_path, rate):
    unbiased = ["model.balance_rate=0", f"data.path={text}"]
    tune = [*(word for word in SMALL if not word.startswith("model.")), *unbiased, "train.steps=1"]
    first = [*tune, *SMALL[:4], "model=delta_tiny", "model.experts=4", f"model.balance_rate={rate}", "run.dir=first"]
    heirs = {
        "branch": ["run.branch_from=first", "run.dir=branch", *unbiased, "train.steps=2"],
        "resumed branch": ["run.dir=branch", "train.steps=3"],
        "second branch": ["run.branch_from=branch", "run.dir=second", "train.steps=4"],
        "fine-tune": [*tune, "run.init_from=second", "run.dir=tuned"],
        "resumed fine-tune": ["run.dir=tuned", "run.dry=true"],
    }
    said = dict(zip(["first", *heirs], run_ranks(1, commands, tmp_path, first, *heirs.values())[0], strict=True))
    export(tmp_path / "tuned", tmp_path / "own")
    [said["from an export"]] = run_ranks(1, commands, tmp_path, [*tune, "run.init_from=own", "run.dry=true"])[0]

    promise = "format=native saves it as Qwen3.5-MoE"
    assert ("model.balance_rate must be 0" if rate else promise) in said.pop("first")
    for name, summary in said.items():
        assert ("Qwen3.5-MoE has no balancing bias" if rate else promise) in summary, name
    for name in ("branch", "second", "tuned"):
        with pytest.raises(ConfigError, match="has no balancing bias") if rate else nullcontext():
            export(tmp_path / name, tmp_path / f"native-{name}", format="native")


def test_a_damaged_checkpoint_leaves_the_export_unknown_and_the_run_resumes_from_an_earlier_one(text, tmp_path):
    new = [*SMALL, "model=delta_tiny", "model.experts=4", f"data.path={text}", "train.steps=2", "checkpoint.every=1"]
    run_ranks(1, command, tmp_path, *new, "run.dir=run")
    (find_checkpoint(tmp_path / "run", 2) / "weights-00000.safetensors").write_bytes(b"damaged")
    [said] = run_ranks(1, command, tmp_path, "run.dir=run")
    assert "Export:   not known, as" in said
    assert "Resumed from step 1." in said


def loads_with_and_without_padding(text, settings):
    engine, *_ = build(text, *EXPERTS, *settings.split())
    ids = torch.randint(256, (1, 32), generator=torch.Generator().manual_seed(0))
    loads = []
    for length in (20, 32):
        labels = ids[:, :length].masked_fill((torch.arange(length) < 5) | (torch.arange(length) >= 20), -100)
        engine.accumulate([Batch(ids[:, :length], labels, torch.tensor([0, length]).int())], masked=True)
        loads.append(engine._passes.take_counts()[1].tolist())
    return loads


@pytest.mark.parametrize("settings", ["", slow("train.fused=true train.segment_len=8")])
def test_the_padding_after_a_conversation_is_no_load(text, settings):
    [(without, padded)] = run_ranks(1, loads_with_and_without_padding, text, settings)
    assert padded == without and sum(padded) > 0 and sum(padded) % 20 == 0
