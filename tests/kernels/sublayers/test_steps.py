"""Each Triton step gives what `reference.py` defines, on sizes that fill no tile and on some that fill several."""

import pytest
import torch
from helpers import DEVICE, GPU, bounds, error

from tnl.kernels.lightning import passes
from tnl.kernels.short_conv.reference import Conv
from tnl.kernels.sublayers import launcher, reference
from tnl.kernels.sublayers.context import Context, Fp8Context
from tnl.kernels.sublayers.loss import head_loss
from tnl.kernels.sublayers.matrix import E4M3, E5M2, LEAST_SCALE, Matrix, empty
from tnl.training.hardware import has_fp8

pytestmark = pytest.mark.skipif(GPU and not has_fp8(DEVICE), reason="needs a GPU with FP8")
WIDE = torch.bfloat16 if GPU else torch.float32
SIZES = [(1, 32, 32), (133, 64, 288), *([(4099, 1024, 2816)] if GPU else [])]  # tokens, width, hidden width
# A value near the middle of two FP8 neighbours may fall either way.
BOUND = {E4M3: 0.012, E5M2: 0.024, torch.uint8: 0.004, torch.bfloat16: 0.004, torch.float32: 1e-3 if GPU else 1e-5}


def random(*shape):
    return torch.randn(shape, device=DEVICE).to(WIDE)


def scale(value):
    return torch.tensor(value, device=DEVICE)


def rounded(M, K, dtype=E4M3, size=1.0, fp8=True):
    if not fp8:
        return Matrix(random(M, K) * size)
    out = empty((M, K), dtype, scale(size / 30))
    reference.cast(random(M, K) * size, out)
    return out


def room(M, K, dtype, size, fp8=True, **layouts):
    """Returns a matrix that is filled with NaN, so that a value that is not written shows."""
    if not fp8:
        return Matrix(torch.full((M, K), torch.nan, dtype=WIDE, device=DEVICE))
    out = empty((M, K), dtype, scale(size), **layouts)
    for layout in (x for x in out[:2] if x is not None):
        layout.view(torch.uint8).fill_(0x7F)
    return out


def counter(fp8=True):
    return torch.zeros((), dtype=torch.int64, device=DEVICE) if fp8 else None


def assert_same(step, factor=1):
    """`step(steps)` returns tensors, matrices and None."""

    def results(steps):
        found = [x for result in step(steps) for x in (result[:2] if isinstance(result, Matrix) else [result])]
        return [x for x in found if x is not None]

    for actual, expected in zip(results(launcher), results(reference), strict=True):
        assert actual.dtype == expected.dtype
        assert error(actual.float(), expected.float()) < factor * BOUND[expected.dtype]


BOTH_PRECISIONS = pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "unscaled"])


@pytest.mark.parametrize(("N", "d", "F"), SIZES)
class TestSteps:
    def test_casts(self, N, d, F):
        x, slope = random(N, 2 * F)[:, F:], torch.randint(5, 245, (N, F), dtype=torch.uint8, device=DEVICE)
        saturated = torch.zeros((), dtype=torch.int64, device=DEVICE)
        rows, columns = torch.rand(N, device=DEVICE), torch.rand(F, device=DEVICE)

        def step(steps):
            gradient, weight = room(N, 2 * F, E5M2, 0.5), room(N, F, E4M3, 0.01)
            steps.cast(x, gradient.of_columns(0, F), slope=slope, saturated=saturated)
            steps.cast(x, gradient.of_columns(F, 2 * F), saturated=saturated)
            plain, other = room(N, F, E4M3, 0.01), room(N, F, E4M3, 0.01)
            steps.cast(x, plain)
            steps.cast(x, weight, row_factors=rows)
            steps.cast(x, other, column_factors=columns)
            again = room(N, F, E4M3, 0.01)._replace(rows=weight.rows)
            steps.transpose(again)
            unrounded = room(N, 2 * F, E5M2, 1, fp8=False)
            for start in (0, F):
                steps.cast(x, unrounded.of_columns(start, start + F), slope=None if start else slope)
            assert torch.equal(again.columns.float(), weight.columns.float())
            scaled = steps.rescale(x.clone(memory_format=torch.contiguous_format), row_factors=rows)
            return gradient, unrounded, plain, weight, other, steps.rescale(scaled, column_factors=columns)

        assert_same(step)

    @BOTH_PRECISIONS
    @pytest.mark.parametrize("is_wide", [False, True])
    def test_the_norm(self, N, d, F, fp8, is_wide):
        N, d = (N if GPU else min(N, 3), 2048 + F) if is_wide else (N, d)
        x, dy, given = random(N, d) * 3, random(N, d), rounded(N, d, fp8=fp8)

        def step(steps):
            out = room(N, d, E4M3, d**0.5 / 448, fp8, columns=False)
            inverse_rms = steps.normalise(x, 1e-6, out)
            copy = room(N, d, E5M2, 0.5) if fp8 else None
            return out, inverse_rms, steps.norm_backward(dy, given, inverse_rms, x, copy, counter(fp8)), copy

        assert_same(step)

    @BOTH_PRECISIONS
    @pytest.mark.parametrize(("rank", "eps"), [(None, None), (None, 1e-6), (5, 1e-6), (128, 1e-6), (160, 1e-6)])
    def test_the_gated_norm(self, N, d, F, fp8, rank, eps):
        F = min(F, 1024 if GPU else 96)
        x, dy, gate = random(N, F) * 3, random(N, F), random(N, 2 * (rank or F))[:, rank or F :]
        up = rank and random(F, rank) * rank**-0.5

        def step(steps):
            out, again = (room(N, F, E4M3, 32 / 448, fp8, **{layout: False}) for layout in ("columns", "rows"))
            inverse_rms = steps.gated_norm(x, gate, up, eps, out)
            return out, inverse_rms, *steps.gated_norm_backward(dy, x, gate, up, inverse_rms, again), again

        assert_same(step)

    @BOTH_PRECISIONS
    def test_the_norm_with_a_convolution(self, N, d, F, fp8):
        N = N if GPU else min(N, 23)  # the interpreter takes each token in turn
        x, dy, n = random(N, d) * 3, random(N, d), rounded(N, d, fp8=fp8)
        tokens = torch.arange(N, dtype=torch.int32, device=DEVICE)
        taps = torch.rand(4, d, device=DEVICE) / 4
        conv = Conv(taps, random(N // 10 + 1, 3, d), cu_seqlens=None, documents=tokens // 10, places=tokens % 10)

        def step(steps):
            unmixed, out = (room(N, d, E4M3, d**0.5 / 448, fp8, columns=False) for _ in range(2))
            unmixed, copy = (unmixed.rows, room(N, d, E5M2, 0.5)) if fp8 else (None, None)
            inverse_rms = steps.normalise_conv(x, conv, 1e-6, unmixed, out)
            gradients = steps.norm_conv_backward(dy, n, inverse_rms, conv, x, copy, counter(fp8))
            return unmixed, out, inverse_rms, *gradients, copy

        assert_same(step)

    @BOTH_PRECISIONS
    def test_matmuls(self, N, d, F, fp8):
        a, b, residual = rounded(N, d, fp8=fp8), rounded(F, d, size=d**-0.5, fp8=fp8), random(N, F)
        dz = rounded(N, F, E5M2, fp8=fp8)
        assert_same(
            lambda steps: [
                steps.add_matmul(a, b, residual),
                *steps.silu_matmul(a, b, WIDE, want_slope=True),
                steps.matmul(dz, b.T, WIDE),
                steps.matmul(dz.T, a.T, torch.float32 if fp8 else WIDE, long_sum=True),
            ]
        )

    @BOTH_PRECISIONS
    @pytest.mark.parametrize("silu", [False, True])
    def test_the_gated_unit(self, N, d, F, silu, fp8):
        up, down = (rounded(*shape, size=d**-0.5, fp8=fp8) for shape in ((2 * F, d), (d, F)))
        n, dy, kept = rounded(N, d, fp8=fp8), rounded(N, d, E5M2, fp8=fp8), rounded(N, 2 * F, fp8=fp8)
        lengths = torch.rand(2 * F, device=DEVICE) * 2 if fp8 else None

        def step(steps):
            factors = room(N, 2 * F, E4M3, 1 / 30, fp8, columns=False)  # They have the scale of n.
            hidden, again = (room(N, F, E4M3, 0.1, fp8, **{layout: False}) for layout in ("columns", "rows"))
            steps.glu_matmul(n, up, silu, lengths, factors, hidden)
            gradient, saturated = room(N, 2 * F, E5M2, 0.25, fp8), counter(fp8)
            steps.glu_backward_matmul(dy, down.T, silu, lengths, kept, again, gradient, saturated)
            assert not saturated
            return factors, hidden, again, gradient

        assert_same(step)

    @BOTH_PRECISIONS
    def test_the_attentions_gradient(self, N, d, F, fp8):
        H = 8 if d > 64 else 2
        N = N if GPU else min(N, 70)
        qkv, do = random(N, 3 * H, d // H) / 3, random(N, H, d // H)
        slope = torch.randint(5, 245, (N, 3 * d), dtype=torch.uint8, device=DEVICE)
        shared = (-torch.rand(H, device=DEVICE) / 10, bounds(N // 3, N - N // 3))
        _, _, carry = passes.forward([qkv], shared[0], None, shared[1], 1.0, False, "triton", False)

        def step(steps):
            out = room(N, 3 * d + 32, E5M2, 0.5, fp8).of_columns(0, 3 * d)
            steps.attention_backward(qkv, *shared, carry, do, slope, out, counter(fp8))
            return [out]

        # The kernels round their scores to bf16, which tips more of the roundings to FP8.
        assert_same(step, factor=2 if GPU else 1)

    @BOTH_PRECISIONS
    def test_the_rotations_gradient(self, N, d, F, fp8):
        N = N if GPU else min(N, 5)
        dq, dk, waves = random(N, 2, d // 2), random(N, 2, d // 2), torch.randn(N, 2, d // 4, device=DEVICE)

        def step(steps):
            out = room(N, 3 * d, E5M2, 0.5, fp8).of_columns(0, 2 * d)
            steps.rotation_backward(dq, dk, waves, out, counter(fp8))
            return [out]

        assert_same(step)

    @pytest.mark.parametrize(("z_loss", "padding"), [(0.0, 0), (0.01, 19)])
    def test_the_softmax(self, N, d, F, z_loss, padding):
        N, ids = min(N, 500), 16 * F if GPU else F
        x, w = rounded(N, d), rounded(ids, d, size=2 * d**-0.5)
        targets = torch.randint(ids - padding, (N,), device=DEVICE)
        targets[1::3] = -100

        def step(steps):
            out = room(N, ids, E5M2, 2.0**-15)
            return steps.softmax_gradient(x, w, WIDE, ids - padding, targets, -100, out, z_loss), out

        assert_same(step)

    @pytest.mark.parametrize(("z_loss", "padding"), [(0.0, 0), (0.01, 19)])
    def test_the_factored_softmax(self, N, d, F, z_loss, padding):
        N, ids = min(N, 500 if GPU else 20), 16 * F if GPU else F
        x, w = random(N, d), random(ids, d) * 2 * d**-0.5
        targets = torch.randint(ids - padding, (N,), device=DEVICE)
        targets[1::3] = -100
        assert_same(lambda steps: factored_softmax(steps, x, w, ids - padding, targets, z_loss))

    def test_the_measured_scale(self, N, d, F):
        x = random(N, 2 * F)[:, F:]
        x[-1, -1] = -77
        assert_same(lambda steps: [steps.measured_scale(x)])


def factored_softmax(steps, x, w, vocabulary, targets, z_loss=0.0):
    rows, factors, losses = steps.factored_softmax_gradient(x, w, vocabulary, targets, -100, z_loss)
    return (rows * factors[:, None]).to(WIDE), losses


def test_the_factored_softmax_is_exact_for_a_loss_of_any_size():
    """The targets' logits lie from 0 to 1,000 below the largest, on both sides of where exponentials would overflow."""
    gaps = torch.tensor([0, 1, 50, 100, 118, 122, 150, 1000, 1000], device=DEVICE)
    x, w = random(len(gaps), 32), random(64, 32) / 4
    x[:, 0], w[:, 0], w[7, 0] = gaps, 0, -1
    targets = torch.tensor([7] * 8 + [-100], device=DEVICE)
    gradient, losses = factored_softmax(launcher, x, w, 60, targets)
    logits = (x.double() @ w.double().T).requires_grad_()
    expected = torch.nn.functional.cross_entropy(logits[:, :60], targets, reduction="none")
    expected.sum().backward()
    assert torch.allclose(losses.double(), expected, rtol=1e-5, atol=1e-4)
    assert torch.allclose(gradient.double(), logits.grad, rtol=0.01 if GPU else 1e-4, atol=1e-6)


@BOTH_PRECISIONS
@pytest.mark.parametrize("rows", [0, 3])
def test_without_targets_the_loss_and_its_gradients_are_zero(fp8, rows):
    x, w = random(rows, 32).requires_grad_(), (100 * random(40, 32)).requires_grad_()
    context = Fp8Context("triton", DEVICE) if fp8 else Context("triton")
    loss = head_loss(x, w, torch.full((rows,), -100, device=DEVICE), context=context, z_loss=0.01)
    assert not any(y.any() for y in (loss, *torch.autograd.grad(loss, (x, w))))


@pytest.mark.parametrize("steps", [reference, launcher])
def test_the_scale_of_zeros_is_positive_and_that_of_nan_is_nan(steps):
    x = torch.zeros(300, 32, device=DEVICE, dtype=WIDE)
    assert steps.measured_scale(x) == LEAST_SCALE
    x[0, 0], x[-1, -1] = -torch.nan, torch.inf
    assert steps.measured_scale(x).isnan()


def test_a_weight_that_outgrows_the_cache_gives_the_same_product_in_groups_of_rows(monkeypatch):
    """Five rows of tiles make a group of three and one of two."""
    a, b, residual = rounded(4 * 128 + 5, 32), rounded(800, 32), random(4 * 128 + 5, 800)
    expected = launcher.add_matmul(a, b, residual)
    monkeypatch.setattr(launcher, "CACHED_BYTES", 2 * 3 * 128 * 32)
    assert b.rows.nbytes > launcher.CACHED_BYTES
    assert torch.equal(launcher.add_matmul(a, b, residual), expected)


@pytest.mark.parametrize("steps", [reference, launcher])
def test_a_value_past_the_range_is_cut_down_and_counted_and_nan_stays(steps):
    x = torch.zeros(3, 32, device=DEVICE, dtype=WIDE)
    x[0, :4] = torch.tensor([1e5, -torch.inf, 57344, torch.nan])
    out, saturated = room(3, 32, E5M2, 1.0), torch.zeros((), dtype=torch.int64, device=DEVICE)
    steps.cast(x, out, saturated=saturated)
    assert out.rows[0, :3].float().tolist() == [57344, -57344, 57344]
    assert out.rows[0, 3].float().isnan()
    assert saturated == 2


@pytest.mark.parametrize("steps", [reference, launcher])
def test_the_gated_units_gradients_are_counted_too(steps):
    saturated = torch.zeros((), dtype=torch.int64, device=DEVICE)
    dy, down, factors = rounded(5, 32, E5M2), rounded(64, 32), rounded(5, 128)
    hidden = room(5, 64, E4M3, 1.0, rows=False)
    steps.glu_backward_matmul(dy, down, False, None, factors, hidden, room(5, 128, E5M2, 1e-12), saturated)
    assert saturated == (factors.rows.float() != 0).sum()


@pytest.mark.parametrize("steps", [reference, launcher])
def test_the_gradients_that_a_norm_rounds_are_counted_too(steps, d=32):
    d_residual, saturated = torch.zeros(3, d, device=DEVICE, dtype=WIDE), counter()
    d_residual[1, :3] = torch.tensor([1e5, -1e6, 4e4])
    inverse_rms = torch.ones(3, device=DEVICE)
    steps.norm_backward(d_residual * 0, rounded(3, d), inverse_rms, d_residual, room(3, d, E5M2, 1.0), saturated)
    assert saturated == 2
