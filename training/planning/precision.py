"""Chooses the precision and whether to fuse, and refuses what the GPU or the model's shapes do not support."""

import torch

from ...common.errors import ConfigError
from ...kernels.sublayers.matrix import WIDTH_MULTIPLE
from ...model.architecture import Architecture
from ...model.parts.fused import gains_from_fusing, misfit_widths
from ..hardware import DTYPES, device_name, has_fp8
from ..world import World


def choose_precision(asked: str, model: Architecture, world: World) -> str:
    if asked == "auto":
        asked = "bf16" if world.on_gpu else "fp32"
    if asked == "fp8":
        _check_fp8(model, world)
    if world.on_gpu and asked != "fp32" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise ConfigError("This GPU has no bf16 arithmetic. Set train.precision=fp32.")
    return asked


def choose_fused(asked: bool | None, precision: str, model: Architecture, world: World) -> bool:
    """Decides whether the passes in the model's dtype run on the fused sublayers."""
    if asked is None:
        return gains_from_fusing(model, world.device, DTYPES[precision])
    if asked and precision == "fp32" and world.on_gpu:
        raise ConfigError("On a GPU, train.fused=true needs train.precision=bf16 or fp8. Set train.fused=null.")
    if asked:
        _check_widths(model, "train.fused=true", otherwise="train.fused=null")
    return asked


def _check_fp8(model: Architecture, world: World) -> None:
    if world.on_gpu and not has_fp8(world.device):
        raise ConfigError(
            f"The {device_name(world.device)} has no FP8 arithmetic, which needs an NVIDIA GPU from Ada or Hopper on. "
            "Set train.precision=bf16."
        )
    _check_widths(model, "train.precision=fp8", otherwise="train.precision=bf16")


def _check_widths(model: Architecture, setting: str, otherwise: str) -> None:
    for key in misfit_widths(model):
        raise ConfigError(
            f"{setting} needs a model.{key} that is a multiple of {WIDTH_MULTIPLE}, not {getattr(model, key)}. "
            f"Change it, or set {otherwise}."
        )
