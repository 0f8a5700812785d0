"""Each convolution equals PyTorch's own, run on each document alone in fp64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import BOUND, DEVICE, GPU, PATHS, bounds, error

from tnl.kernels.short_conv.op import norm_conv
from tnl.kernels.short_conv.reference import Conv
from tnl.kernels.short_conv.silu_conv import silu_conv
from tnl.model.layout import Layout

LENGTHS = [1, 0, 2, 33, 3, 0]  # across a program's span, shorter than the taps, and empty
SHAPES = [(4, 24, False), (3, 16, True), *([(4, 1024, True), (8, 5120, False), (2, 512, True)] if GPU else [])]


def conv_of(taps, earlier, lengths):
    cu_seqlens = bounds(*lengths)
    layout = Layout.of_documents(cu_seqlens, total=sum(lengths), longest=max(lengths), offsets=None)
    return Conv(taps, earlier, cu_seqlens, *layout.token_places())


def plain(x, taps, earlier, lengths):
    K, d = taps.shape
    earlier = x.new_zeros(len(lengths), K - 1, d) if earlier is None else earlier
    documents = (torch.cat([before, own]) for before, own in zip(earlier, x.split(lengths)) if len(own))
    normed = (F.rms_norm(document, [d], eps=1e-6) for document in documents)
    return torch.cat([F.conv1d(n.T, taps.flip(0).T[:, None], groups=d).T for n in normed])


@pytest.mark.parametrize(("K", "d", "goes_on"), SHAPES)
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_outputs_and_gradients(backend, dtype, K, d, goes_on):
    lengths = LENGTHS * (41 if GPU else 1)
    storage = torch.full((sum(lengths) + 2 * K, d), torch.nan, dtype=dtype, device=DEVICE)  # so that a stray read shows
    x, dy = (storage.clone()[K:-K].normal_() for _ in range(2))
    inputs = [x, torch.randn(K, d, device=DEVICE), torch.randn(len(lengths), K - 1, d).to(x)][: 2 + goes_on]
    results = []
    for given, function in [
        (inputs, lambda x, taps, earlier=None: norm_conv(x, conv_of(taps, earlier, lengths), 1e-6, backend)),
        ([x.double() for x in inputs], lambda x, taps, earlier=None: plain(x, taps, earlier, lengths)),
    ]:
        y = function(*(x.requires_grad_() for x in given))
        results.append([y, *torch.autograd.grad(y, given, dy.to(y.dtype))])
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < BOUND[dtype]


def plain_silu(x, taps, bias, earlier, lengths):
    K, d = taps.shape
    earlier = x.new_zeros(len(lengths), K - 1, d) if earlier is None else earlier
    documents = (torch.cat([before, own]) for before, own in zip(earlier, x.split(lengths)) if len(own))
    return F.silu(torch.cat([F.conv1d(own.T, taps.flip(0).T[:, None], bias, groups=d).T for own in documents]))


@pytest.mark.parametrize("kind", ["plain", "delta", "mamba2"])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_outputs_and_gradients_with_silu(nan_in_fresh_memory, backend, dtype, kind):
    """Gated DeltaNet has unit heads and one factor. Mamba-2 has two and a bias, and here continues earlier tokens."""
    lengths, size, widths = (LENGTHS * 41, 96, [192, 2112]) if GPU else (LENGTHS, 6, [12, 18])
    total, d = sum(lengths), sum(widths)
    x = torch.full((total + 8, d), torch.nan, dtype=dtype, device=DEVICE)[4:-4].normal_()
    dy = torch.randn(total, d + widths[-1] * (kind == "mamba2")).to(x)
    inputs = [x, torch.randn(4, d, device=DEVICE)]
    if kind != "plain":
        inputs.append(torch.randn(total, 1 + (kind == "mamba2"), widths[-1] // size, device=DEVICE))
    if kind == "mamba2":
        inputs += [torch.randn(d, device=DEVICE), torch.randn(len(lengths), 3, d).to(x)]

    def ours(x, taps, factors=None, bias=None, earlier=None):
        conv, unit_size = conv_of(taps, earlier, lengths), size if kind == "delta" else None
        return torch.cat(silu_conv(x, conv, bias, widths, backend, unit_size=unit_size, factors=factors), 1)

    def theirs(x, taps, factors=None, bias=None, earlier=None):
        k, v = (y.unflatten(1, (-1, size)) for y in plain_silu(x, taps, bias, earlier, lengths).split(widths, 1))
        if kind == "delta":
            k = k / (k.square().sum(2, keepdim=True) + 1e-6).sqrt()
        values = [v] if factors is None else [v * factor[..., None] for factor in factors.unbind(1)]
        return torch.cat([k, *values], 1).flatten(1)

    results = []
    for given, function in [(inputs, ours), ([x.double() for x in inputs], theirs)]:
        y = function(*(x.requires_grad_() for x in given))
        results.append([y, *torch.autograd.grad(y, given, dy.to(y.dtype))])
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < BOUND[dtype]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_with_silu_a_document_that_is_not_finite_reaches_no_other_in_either_pass(backend):
    x = torch.randn(9, 16, device=DEVICE).index_fill_(0, torch.tensor([3, 4], device=DEVICE), torch.nan)
    [y] = silu_conv(
        x.requires_grad_(), conv_of(torch.randn(4, 16, device=DEVICE), None, [3, 2, 4]), None, [16], backend
    )
    for result in (y, *torch.autograd.grad(y, x, y)):
        assert result.isnan().any(1).tolist() == [token in (3, 4) for token in range(9)]


@pytest.mark.gpu
def test_with_silu_offsets_beyond_32_bits_do_not_wrap():
    rows, length, d = 33, 65_536, 1024
    assert rows * length * d > 2**31
    x, taps = torch.randn(rows * length, d, device=DEVICE, dtype=torch.bfloat16), torch.randn(4, d, device=DEVICE)
    found = []
    for count in (rows, 1):
        tokens = x[-count * length :].detach().requires_grad_()
        [y] = silu_conv(tokens, conv_of(taps, None, [length] * count), None, [d])
        found.append([result[-length:].detach().clone() for result in (y, *torch.autograd.grad(y, tokens, y))])
    assert all(error(a, b) < 1e-3 for a, b in zip(*found))


def test_a_document_that_is_not_finite_reaches_no_other():
    x = torch.randn(9, 16, device=DEVICE).index_fill_(0, torch.tensor([4], device=DEVICE), torch.nan)
    for backend in ("torch", "triton"):
        y = norm_conv(x, conv_of(torch.randn(4, 16, device=DEVICE), None, [3, 2, 4]), 1e-6, backend)
        assert y.isnan().any(1).tolist() == [token == 4 for token in range(9)]
