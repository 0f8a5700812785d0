"""What tests in several folders share."""

from dataclasses import asdict

import pytest
import torch

from tnl.configs.load import compose
from tnl.model.configuration import TnlConfig
from tnl.model.modeling import TnlForCausalLM

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")  # without a GPU, Triton runs in its interpreter
BOUND = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
PATHS = [
    pytest.param("torch", torch.float32, id="torch-fp32"),
    pytest.param("triton", torch.float32, id="triton-fp32"),
    pytest.param("triton", torch.bfloat16, id="triton-bf16", marks=pytest.mark.gpu),
]


def error(actual, expected):
    """The relative norm of the difference. NaN compares as false with every bound."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def surrounded_by_nan(*shape, dtype=torch.float32):
    """Random `[B, T, H, D]` values inside NaN-filled storage, so that any stray read shows."""
    B, T, H, D = shape
    storage = torch.full((B * T + 2, H + 1, D + 16), torch.nan, dtype=dtype, device=DEVICE)
    view = storage[1:-1, :H, :D].unflatten(0, (B, T))
    return view.copy_(torch.randn(shape))


def bounds(*lengths):
    return torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()


def small_model(*overrides, device="cpu"):
    """Two layers, with every weight moved far enough from its start that mistakes show."""
    config = compose(["model.num_hidden_layers=2", "model.hidden_size=64", "model.num_attention_heads=2",
                      "model.intermediate_size=96", "model.vocab_size=384", *overrides])  # fmt: skip
    model = TnlForCausalLM(TnlConfig(**asdict(config.model)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.to(device).eval()


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters())
    return dict(zip(names, torch.autograd.grad(loss, parameters)))


def worst_error(actual, expected):
    assert actual.keys() == expected.keys()
    return torch.tensor([error(actual[name], expected[name]) for name in expected]).max().item()
