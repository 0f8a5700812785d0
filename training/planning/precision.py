"""Chooses the precision and whether to fuse, and refuses what the GPU or the model's shapes do not support."""

from dataclasses import replace

import torch

from ...common.errors import ConfigError
from ...configs.schema import Parallel, Train
from ...kernels.sublayers.matrix import WIDTH_MULTIPLE
from ...model.architecture import Architecture
from ...model.parts.fused import gains_from_fusing, misfit_widths
from ...model.registry import find_mixer
from ..hardware import DTYPES, device_name, has_fp8
from ..world import World
from ..zero import can_compile


def choose_precision(asked: str, model: Architecture, world: World) -> str:
    if asked == "auto":
        asked = "bf16" if world.on_gpu else "fp32"
    if asked == "fp8":
        _check_fp8(model, world)
    if world.on_gpu and asked != "fp32" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise ConfigError("This GPU has no bf16 arithmetic. Set train.precision=fp32.")
    return asked


def choose_fused(train: Train, model: Architecture, parallel: Parallel, world: World) -> bool:
    """Decides whether the passes in the model's dtype run on the fused sublayers. `train.precision` is resolved."""
    asked, precision = train.fused, train.precision
    if asked is None:
        is_faster = gains_from_fusing(model, world.device, DTYPES[precision])
        return is_faster and not prefers_whole_blocks(train, model, parallel)
    if asked and precision == "fp32" and world.on_gpu:
        raise ConfigError("On a GPU, train.fused=true needs train.precision=bf16 or fp8. Set train.fused=null.")
    if asked:
        _check_widths(model, "train.fused=true", otherwise="train.fused=null")
    return asked


def prefers_whole_blocks(train: Train, model: Architecture, parallel: Parallel) -> bool:
    """Returns whether to compile whole blocks instead of fusing them, which suits a model whose mixers need compiling.

    Fused blocks have no selective checkpointing of elementwise operations. To fit such mixers in memory, they must
    recompute matmuls too, which usually costs more than fusing gains.
    """
    if train.precision == "fp8" or model.experts or train.compile is False or not can_compile(parallel):
        return False
    typical = replace(model, learn_lrpe=False)  # Learned frequencies need compiling, but only few layers have any.
    compiled = sum(find_mixer(name).gains_from_compiling(typical) for name in model.layer_mixers)
    return 2 * compiled > model.num_hidden_layers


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
