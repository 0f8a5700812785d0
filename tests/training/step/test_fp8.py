"""A model under FP8 computes the plain model's function, in every way that it can be trained."""

import copy

import pytest
import torch
from fused import FAMILIES, keep_exact_slope, loss_and_gradients
from helpers import DEVICE, GPU, error, gradients, slow, small_model, worst_error
from ranks import run_ranks
from runs import build, column, same_weights, train, weights
from torch import nn

from tnl.common.errors import RunError
from tnl.configs.schema import RECOMPUTE_LEVELS
from tnl.kernels.short_conv.reference import Conv
from tnl.kernels.sublayers import context, gated_unit, loss, matrix, output, projection, reference
from tnl.model.decoding.cache import TnlCache
from tnl.model.layout import Layout
from tnl.model.mixers.linear import LinearAttention
from tnl.model.parts.sublayer import is_fused
from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.planning.activations import Mode, saved_bytes
from tnl.training.step.fusing import use_fp8

FP8 = "train.precision=fp8"


def in_fp8(model, **options):
    model = copy.deepcopy(model)
    return model, use_fp8(model, model.dtype, **options)


@pytest.fixture
def no_rounding(monkeypatch):
    """Every FP8 matrix is fp32, and so is SiLU's slope."""
    keep_exact_slope(monkeypatch)
    for module in (context, gated_unit, loss):
        monkeypatch.setattr(module, "empty", lambda shape, _, *a, **k: matrix.empty(shape, torch.float32, *a, **k))


@pytest.mark.parametrize("family", FAMILIES)
def test_without_its_rounding_it_is_the_plain_model(no_rounding, family):
    plain = small_model(*FAMILIES[family])
    expected_loss, expected = loss_and_gradients(plain)
    actual_loss, actual = loss_and_gradients(in_fp8(plain)[0])
    assert error(actual_loss, expected_loss) < 1e-6
    assert worst_error(actual, expected) < 2e-5


def test_without_its_rounding_z_loss_is_the_plain_models(no_rounding):
    plain = small_model()
    _, without = loss_and_gradients(plain)
    _, expected = loss_and_gradients(plain, z_loss=0.01)
    _, actual = loss_and_gradients(in_fp8(plain)[0], z_loss=0.01)
    assert worst_error(actual, expected) < 2e-5 < 1e-2 < worst_error(without, expected)


@pytest.mark.parametrize("family", ["qkvu", "windowed", "gated_states", "recurrences"])
def test_without_its_rounding_it_carries_gradients_through_the_states(no_rounding, family):
    plain = small_model(*FAMILIES[family]).train()
    model, ids, cache = in_fp8(plain)[0], torch.randint(384, (2, 60)), TnlCache()
    parts = [
        model(part, targets=part, past_key_values=cache).loss * part.shape[1] / 60 for part in ids.split([29, 2, 29], 1)
    ]
    assert worst_error(gradients(model, sum(parts)), gradients(plain, plain(ids, targets=ids).loss)) < 2e-5


class Doubled(LinearAttention):
    def mix(self, *arguments):
        mixed, state = super().mix(*arguments)
        return 2 * mixed, state


@pytest.mark.parametrize("taps", [0, 4])
def test_a_mixer_with_its_own_mix_keeps_it(no_rounding, taps):
    plain = small_model(f"model.short_conv={taps}")
    plain.model.layers[1].mixer.__class__ = Doubled
    assert [is_fused(block.mixer) for block in plain.model.layers] == [True, False]
    assert worst_error(loss_and_gradients(in_fp8(plain)[0])[1], loss_and_gradients(plain)[1]) < 2e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_its_rounding_is_small_and_the_same_at_every_level_of_recomputation(family):
    wide = ["model.hidden_size=256", "model.intermediate_size=704"] if GPU else []
    if wide and family in ("gated_states", "kda"):  # a wide head's norm magnifies any rounding of small outputs
        wide.append("model.norm_eps=0.01")
    plain = small_model(*FAMILIES[family], *wide, device=DEVICE).to(torch.bfloat16 if GPU else torch.float32)
    expected_loss, expected = loss_and_gradients(plain)
    model, shared = in_fp8(plain)
    actual_loss, actual = loss_and_gradients(model)
    assert 0 < error(actual_loss, expected_loss) < 0.01
    assert 0.01 < error(*(torch.cat([x.flatten() for x in g.values()]) for g in (actual, expected))) < 0.25
    assert shared.saturated == 0
    for level in RECOMPUTE_LEVELS[1:]:
        model.set_recompute(level)
        assert worst_error(loss_and_gradients(model)[1], actual) <= (
            0.05 if GPU and family in ("llama", "windowed", "kda") else 0
        )


def test_full_recomputation_leaves_out_each_blocks_last_product(monkeypatch):
    model, _ = in_fp8(small_model())
    model.set_recompute("full")
    widths, add_matmul = [], reference.add_matmul
    monkeypatch.setattr(
        reference, "add_matmul", lambda a, *rest: (widths.append(a.rows.shape[1]), add_matmul(a, *rest))[1]
    )
    loss_and_gradients(model)
    assert widths == [64, 96, 64, 96, 64, 64]


@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_inputs_that_reach_each_bound_stay_finite_and_right(size, silu):
    """A one-hot row reaches the norm's bound. A row along two equal weights reaches both of the gated unit's."""
    d, dtype = 256, torch.bfloat16 if GPU else torch.float32
    shared = context.Fp8Context("triton" if GPU else "torch", DEVICE)
    x = torch.cat([torch.eye(d)[:2], torch.ones(1, d), torch.zeros(1, d)]).mul(size).to(DEVICE, dtype).requires_grad_()
    half = torch.cat([torch.eye(d)[:2] * 50, torch.ones(1, d), torch.zeros(29, d)])
    up, down = (w.to(DEVICE, dtype).requires_grad_() for w in (torch.cat([half, half]), torch.eye(d)[:, :32] * size))
    eye = torch.eye(d, device=DEVICE, dtype=dtype, requires_grad=True)
    options = {"eps": 1e-30, "context": shared}

    n = nn.functional.rms_norm(x.float(), [d], eps=1e-30)
    a, b = (n @ up.float().T).chunk(2, 1)
    pairs = [
        (projection.norm_project(x, [eye], silu=False, **options)[1][0], n),
        (output.add_gated_output(x * 0, x, x * 0 + 30, eye, **options), n),
        (
            gated_unit.add_gated_unit(x, up, down, silu=silu, recompute=False, **options),
            x + ((nn.functional.silu(a) if silu else a) * b) @ down.float().T,
        ),
    ]
    for actual, expected in pairs:
        assert error(actual, expected) < 0.07
        found = torch.autograd.grad(shared.measuring(actual).sum(), [x, up, down, eye], allow_unused=True)
        assert all(gradient.isfinite().all() for gradient in found if gradient is not None)


def convolution(taps, tokens):
    places = torch.arange(tokens, dtype=torch.int32, device=DEVICE)
    return Conv(taps.to(DEVICE), None, places.new_tensor([0, tokens]), documents=places * 0, places=places)


@pytest.mark.parametrize("one_channel", [True, False])
def test_inputs_that_reach_the_bounds_after_a_convolution_stay_right(one_channel):
    """Four one-hot tokens, which large taps add up in one channel, or put side by side in four."""
    d, dtype = 256, torch.bfloat16 if GPU else torch.float32
    x = torch.eye(d)[[0, 0, 0, 0] if one_channel else [0, 1, 2, 3]]
    taps = 7 * x.flip(0)
    y = torch.stack([(taps[: t + 1] * x[: t + 1].flip(0)).sum(0) for t in range(4)]) * d**0.5
    up, down = x.amax(0).repeat(64, 1), torch.eye(d)[:, :32]
    expected = x + (y @ up.T).chunk(2, 1)[0].square() @ down.T
    x, up, down, eye = (w.to(DEVICE, dtype) for w in (x, up, down, torch.eye(d)))
    options = {
        "eps": 1e-30,
        "context": context.Fp8Context("triton" if GPU else "torch", DEVICE),
        "conv": convolution(taps, 4),
    }
    assert error(projection.norm_project(x, [eye], silu=False, **options)[1][0], y) < 0.07
    assert error(gated_unit.add_gated_unit(x, up, down, silu=False, recompute=False, **options), expected) < 0.07


def test_a_convolution_costs_a_wide_gated_unit_little_precision():
    """A loose bound would push the product of the factors among E4M3's few smallest values."""
    d, dtype = 5120, torch.bfloat16 if GPU else torch.float32
    x, up, down = (torch.randn(shape).to(DEVICE, dtype) for shape in [(32, d), (128, d), (d, 64)])
    errors = []
    for taps in (None, torch.eye(4)[:, :1] + 0.29 * torch.randn(4, d)):
        conv = None if taps is None else convolution(taps, 32)
        n = nn.functional.rms_norm(x.float(), [d], eps=1e-6)
        y = n if conv is None else sum(conv.taps[i] * nn.functional.pad(n, (0, 0, i, -i)) for i in range(4))
        a, b = (y @ up.float().T).chunk(2, 1)
        shared = context.Fp8Context("triton" if GPU else "torch", DEVICE)
        actual = gated_unit.add_gated_unit(
            x, up, down, eps=1e-6, silu=False, recompute=False, context=shared, conv=conv
        )
        errors.append(error(actual, x + (a * b) @ down.float().T))
    assert errors[1] < 1.2 * errors[0]


@pytest.mark.parametrize("layer", [0, 1], ids=["linear", "softmax"])
def test_the_memory_estimate_counts_what_a_windowed_block_keeps_of_a_token(layer):
    wide = small_model(
        "model=windowed_tiny", "model.mixers=[linear,softmax]", "model.hidden_size=256", "model.num_attention_heads=8"
    )
    block = in_fp8(wide.bfloat16().train())[0].model.layers[layer]

    def kept_bytes(tokens):
        layout, kept = block.mixer.prepare(Layout.of_rows(1, tokens, None, torch.device("cpu"))), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.untyped_storage()), lambda x: x):
            block(torch.randn(tokens, 256).bfloat16().requires_grad_(), layout, None, False)
        return sum({storage.data_ptr(): storage.nbytes() for storage in kept}.values())

    less, more = (saved_bytes(wide.config.architecture, layer, Mode("fp8", False), 1, n)["none"] for n in (32, 64))
    assert more - less == pytest.approx(kept_bytes(64) - kept_bytes(32), rel=0.05)


def one_step(text, *overrides):
    engine, loader, _ = build(text, FP8, "optimizer.eps=1", "optimizer.clip=0", "optimizer.weight_decay=0", *overrides)
    before = weights(engine)
    result = engine.step(loader.batches(1, 0), 4.0)
    return result, torch.cat([(x.float() - before[name]).flatten() for name, x in weights(engine).items()])


@pytest.fixture(scope="module")
def on_one_rank(text):
    return run_ranks(1, one_step, text, "model.norm=rms")[0]


@pytest.mark.parametrize(
    "settings",
    [
        "parallel.zero_stage=1 parallel.sequence=2 train.recompute=full",
        "parallel.zero_stage=2 train.segment_len=12 train.recompute=mlp",
        "parallel.zero_stage=3 train.micro_batch_size=2",
        slow("parallel.zero_stage=3 train.recompute=full"),
    ],
)
@pytest.mark.sampled(2)
def test_ranks_sharding_and_slices_give_the_same_step(text, on_one_rank, settings):
    expected, expected_change = on_one_rank
    actual, change = run_ranks(2, one_step, text, "model.norm=rms", *settings.split())[0]
    assert actual.loss == pytest.approx(expected.loss, rel=2e-3)
    assert actual.grad_norm == pytest.approx(expected.grad_norm, rel=0.02)
    assert error(change, expected_change) < 0.1  # a sum in another order can tip a rounding


@pytest.mark.slow
def test_a_resumed_run_ends_on_the_same_bits_and_may_change_between_fp8_and_bf16(text, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    [(expected, summary)] = run_ranks(1, train, text, whole, FP8)
    assert "FP8 sublayers (PyTorch)" in summary
    assert column(whole, "val_loss")[-1] < column(whole, "loss")[0] - 1
    assert column(whole, "saturated") == [0] * 10
    run_ranks(1, train, text, parts, FP8, "run.stop_at_step=4")
    assert same_weights(run_ranks(1, train, text, parts, FP8)[0][0], expected)

    assert export(whole, tmp_path / "export")["dtype"] == "bf16"
    for source in (whole, tmp_path / "export"):
        loaded = load_pretrained(str(source), device="cpu").model
        assert same_weights(dict(loaded.named_parameters()), expected)

    [(_, said)] = run_ranks(1, train, text, parts, "train.precision=bf16", "train.steps=11")
    assert "train.precision was fp8 and is now bf16" in said
    run_ranks(1, train, text, parts, FP8, "train.steps=12")
    assert column(parts, "saturated")[9:] == [0, None, 0]
    with pytest.raises(RunError, match=r"train\.precision was fp8 and is now fp32"):
        run_ranks(1, train, text, parts, "train.steps=13")


def train_with_no_headroom(text, run):
    context.TOP = 1e6
    return train(text, run, FP8, "train.steps=1")


def test_saturated_gradients_are_logged(text, tmp_path):
    said = run_ranks(2, train_with_no_headroom, text, tmp_path)[0][1]
    [count] = column(tmp_path, "saturated")
    assert count > 0
    assert f"Step 1: {count} gradient values were too large for FP8" in said
