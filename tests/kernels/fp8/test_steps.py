"""Each Triton step gives what `reference.py` defines, on sizes that fill no tile and on some that fill several."""

import numpy as np
import pytest
import torch
from helpers import DEVICE, GPU, error

from tnl.kernels.fp8 import launcher, reference
from tnl.kernels.fp8.matrix import E4M3, E5M2, Fp8, empty
from tnl.kernels.short_conv.reference import Conv
from tnl.training.hardware import has_fp8

pytestmark = pytest.mark.skipif(GPU and not has_fp8(DEVICE), reason="needs a GPU with FP8")
WIDE = torch.bfloat16 if GPU else torch.float32
SIZES = [(1, 32, 32), (133, 64, 288), *([(4099, 1024, 2816)] if GPU else [])]  # tokens, width, hidden width
# A value near the middle of two FP8 neighbours may fall either way.
BOUND = {E4M3: 0.012, E5M2: 0.024, torch.uint8: 0.004, torch.bfloat16: 0.004, torch.float32: 1e-3 if GPU else 1e-5}


@pytest.fixture(autouse=True)
def true_rounding(monkeypatch):
    """Triton's interpreter loses the carry when it rounds to FP8, and does not saturate. A GPU rounds like this."""
    dtypes = {"fp8e4nv": E4M3, "fp8e5": E5M2, "fp16": torch.float16, "fp32": torch.float32}

    def convert(values, source, target, _):
        x = torch.from_numpy(np.array(values, ndmin=1)).view(dtypes[source.name]).float()
        largest = torch.finfo(dtypes[target.name]).max
        return x.clamp(-largest, largest).to(dtypes[target.name]).contiguous().view(torch.uint8).numpy()

    if not GPU:
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)


def random(*shape):
    return torch.randn(shape, device=DEVICE).to(WIDE)


def scale(value):
    return torch.tensor(value, device=DEVICE)


def rounded(M, K, dtype=E4M3, size=1.0):
    out = empty((M, K), dtype, scale(size / 30))
    reference.cast(random(M, K) * size, out)
    return out


def room(M, K, dtype, size, **layouts):
    """Filled with NaN, so that a value that is not written shows."""
    out = empty((M, K), dtype, scale(size), **layouts)
    for layout in (x for x in out[:2] if x is not None):
        layout.view(torch.uint8).fill_(0x7F)
    return out


def assert_same(step):
    """`step(steps)` returns tensors and FP8 matrices."""

    def results(steps):
        found = [x for result in step(steps) for x in (result[:2] if isinstance(result, Fp8) else [result])]
        return [x for x in found if x is not None]

    for actual, expected in zip(results(launcher), results(reference), strict=True):
        assert actual.dtype == expected.dtype
        assert error(actual.float(), expected.float()) < BOUND[expected.dtype]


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
            again = room(N, F, E4M3, 0.01, rows=False)
            steps.transpose(weight.rows, again.columns)
            assert torch.equal(again.columns.float(), weight.columns.float())
            scaled = steps.rescale(x.clone(memory_format=torch.contiguous_format), row_factors=rows)
            return gradient, plain, weight, other, steps.rescale(scaled, column_factors=columns)

        assert_same(step)

    @pytest.mark.parametrize("gated", [False, True])
    def test_norms(self, N, d, F, gated):
        x, dy, gate, n = random(N, F) * 3, random(N, F), random(N, 2 * F)[:, F:], rounded(N, F)

        def step(steps):
            out = room(N, F, E4M3, F**0.5 / 448, columns=False)
            inverse_rms = steps.normalise(x, gate if gated else None, 1e-6, out)
            if gated:
                return out, inverse_rms, *steps.gated_norm_backward(dy, x, gate, inverse_rms)
            return out, inverse_rms, steps.norm_backward(dy, n, inverse_rms, x)

        assert_same(step)

    def test_the_norm_with_a_convolution(self, N, d, F):
        N = N if GPU else min(N, 35)  # the interpreter takes each token in turn
        x, dy, n = random(N, d) * 3, random(N, d), rounded(N, d)
        tokens = torch.arange(N, dtype=torch.int32, device=DEVICE)
        taps = torch.rand(4, d, device=DEVICE) / 4
        conv = Conv(taps, random(N // 10 + 1, 3, d), cu_seqlens=None, documents=tokens // 10, places=tokens % 10)

        def step(steps):
            unmixed, out = (room(N, d, E4M3, d**0.5 / 448, columns=False) for _ in range(2))
            inverse_rms = steps.normalise_conv(x, conv, 1e-6, unmixed, out)
            return unmixed, out, inverse_rms, *steps.norm_conv_backward(dy, n, inverse_rms, conv, x)

        assert_same(step)

    def test_products(self, N, d, F):
        a, b, residual = rounded(N, d), rounded(F, d, size=d**-0.5), random(N, F)
        dz = rounded(N, F, E5M2)
        assert_same(
            lambda steps: [
                steps.add_matmul(a, b, residual),
                *steps.silu_matmul(a, b, WIDE),
                steps.matmul(dz, b.T, WIDE),
                steps.matmul(dz.T, a.T, torch.float32, long_sum=True),
            ]
        )

    @pytest.mark.parametrize("silu", [False, True])
    def test_the_gated_unit(self, N, d, F, silu):
        n, up, down = rounded(N, d), rounded(2 * F, d, size=d**-0.5), rounded(d, F, size=d**-0.5)
        dy, kept = rounded(N, d, E5M2), rounded(N, 2 * F)
        lengths = torch.rand(F, device=DEVICE) * 2 if silu else None

        def step(steps):
            factors, hidden = room(N, 2 * F, E4M3, 0.02, columns=False), room(N, F, E4M3, 0.1, columns=False)
            steps.glu_matmul(n, up, lengths, factors, hidden)
            gradient, saturated = room(N, 2 * F, E5M2, 0.25), torch.zeros((), dtype=torch.int64, device=DEVICE)
            steps.glu_backward_matmul(dy, down.T, lengths, kept, gradient, saturated)
            assert saturated == 0
            return factors, hidden, gradient

        assert_same(step)

    @pytest.mark.parametrize("z_loss", [0.0, 0.01])
    def test_the_softmax(self, N, d, F, z_loss):
        logits, targets = random(N, 16 * F)[:500] * 2, torch.randint(F, (N,), device=DEVICE)[:500]
        logits = logits if GPU else logits[:, :F].contiguous()
        targets[1::3] = -100
        vocabulary = logits.shape[1] - 3

        def step(steps):
            out = room(*logits.shape, E5M2, 2.0**-15)
            return steps.softmax_gradient(logits, vocabulary, targets.clamp(max=vocabulary - 1), -100, out, z_loss), out

        assert_same(step)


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
    steps.glu_backward_matmul(dy, down, None, factors, room(5, 128, E5M2, 1e-12), saturated)
    assert saturated == (factors.rows.float() != 0).sum()
