"""What tests in several folders share."""

import pytest
import torch

from tnl.testing.models import error, gradients, small_model, worst_error

__all__ = ["error", "gradients", "small_model", "worst_error"]

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")  # without a GPU, Triton runs in its interpreter
BOUND = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
PATHS = [
    pytest.param("torch", torch.float32, id="torch-fp32"),
    pytest.param("triton", torch.float32, id="triton-fp32"),
    pytest.param("triton", torch.bfloat16, id="triton-bf16", marks=pytest.mark.gpu),
]


def compiling_with(backend):
    """`torch.compile` with this backend, whichever its caller asks for."""
    compile_ = torch.compile
    return lambda function, **options: compile_(function, **options | {"backend": backend})


def slow(*values):
    """A case that takes long, and whose code the quicker cases beside it also run."""
    return pytest.param(*values, marks=pytest.mark.slow)


def surrounded_by_nan(*shape, dtype=torch.float32):
    """Random `[B, T, H, D]` values inside NaN-filled storage, so that any stray read shows."""
    B, T, H, D = shape
    storage = torch.full((B * T + 2, H + 1, D + 16), torch.nan, dtype=dtype, device=DEVICE)
    view = storage[1:-1, :H, :D].unflatten(0, (B, T))
    return view.copy_(torch.randn(shape))


def bounds(*lengths):
    return torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
