"""Switches a model that is in training to the fused sublayers, in its own dtype or in FP8."""

from functools import partial

import torch

from ...kernels.backend import resolve_backend
from ...kernels.sublayers.context import Context, Fp8Context
from ...kernels.sublayers.loss import head_loss
from ...model.modeling import TnlForCausalLM
from ...model.parts.fused import fuse_blocks
from .compiling import inductor_for_flat_weights


def use_fused(model: TnlForCausalLM, dtype: torch.dtype, compile_layers: bool = False) -> None:
    """Makes the blocks and the loss run on the fused sublayers. The model is on its device, and will be in `dtype`."""
    _fuse(model, Context(resolve_backend(model.config.backend, model.device, dtype)), compile_layers)


def use_fp8(model: TnlForCausalLM, dtype: torch.dtype, compile_layers: bool = False) -> Fp8Context:
    """Makes the blocks and the loss train in FP8. The model is on its device, and its weights will be in `dtype`."""
    context = Fp8Context(resolve_backend(model.config.backend, model.device, dtype), model.device)
    _fuse(model, context, compile_layers)
    return context


def _fuse(model: TnlForCausalLM, context: Context, compile_layers: bool) -> None:
    compiler = partial(torch.compile, dynamic=True, backend=inductor_for_flat_weights) if compile_layers else None
    fuse_blocks(model, context, compiler)
    model.fused_head_loss = partial(head_loss, context=context)
