"""Small models, and comparisons of what they compute."""

import functools
from dataclasses import asdict

import torch
from torch import Tensor, nn

from ..configs.load import compose
from ..model.architecture import Architecture
from ..model.configuration import TnlConfig
from ..model.modeling import TnlForCausalLM

VOCABULARY = 384
SHAPE = [
    "model.num_hidden_layers=2",
    "model.hidden_size=64",
    "model.num_attention_heads=2",
    "model.intermediate_size=96",
    f"model.vocab_size={VOCABULARY}",
]


def small_model(*overrides: str, device: torch.device | str = "cpu") -> TnlForCausalLM:
    """Builds a model of two layers, with every weight moved far enough from its initial value that mistakes show."""
    model = TnlForCausalLM(TnlConfig(**asdict(_architecture(overrides))))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.to(device).eval()


@functools.cache  # composing takes longer than many a test
def _architecture(overrides: tuple[str, ...]) -> Architecture:
    return compose([*SHAPE, *overrides]).model


def error(actual: Tensor, expected: Tensor) -> float:
    """Returns the relative norm of the difference. NaN compares as false with every bound."""
    actual, expected = (x.detach().double().cpu() for x in (actual, expected))
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def worst_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    assert actual.keys() == expected.keys()
    return torch.tensor([error(actual[name], expected[name]) for name in expected]).max().item()  # NaN if any is


def gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """Returns the gradient of each parameter, by its name. Each must have one."""
    parameters = dict(model.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values()))))
