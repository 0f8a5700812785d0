"""Chooses the precision, and refuses one that the GPU or the model's shapes do not support."""

import torch

from ...common.errors import ConfigError
from ...kernels.fp8.matrix import WIDTH_MULTIPLE
from ...model.architecture import Architecture
from ..hardware import device_name, has_fp8
from ..world import World


def choose_precision(asked: str, model: Architecture, world: World) -> str:
    if asked == "auto":
        asked = "bf16" if world.on_gpu else "fp32"
    if asked == "fp8":
        _check_fp8(model, world)
    if world.on_gpu and asked != "fp32" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise ConfigError("This GPU has no bf16 arithmetic. Set train.precision=fp32.")
    return asked


def misfit_widths(model: Architecture) -> list[str]:
    """Lists the keys whose values keep a model from training in FP8."""
    keys = ("hidden_size", "intermediate_size", "softmax_head_size", "state_value_size")
    return [key for key in keys if (getattr(model, key) or 0) % WIDTH_MULTIPLE]


def _check_fp8(model: Architecture, world: World) -> None:
    if world.on_gpu and not has_fp8(world.device):
        raise ConfigError(
            f"The {device_name(world.device)} has no FP8 arithmetic, which needs an NVIDIA GPU from Ada or Hopper on. "
            "Set train.precision=bf16."
        )
    for key in misfit_widths(model):
        raise ConfigError(
            f"train.precision=fp8 needs a model.{key} that is a multiple of {WIDTH_MULTIPLE}, "
            f"not {getattr(model, key)}. Change it, or set train.precision=bf16."
        )
