"""Switches a model's training to FP8."""

from functools import partial

import torch

from ...kernels.backend import resolve_backend
from ...kernels.fp8.context import Context
from ...kernels.fp8.loss import head_loss
from ...model.modeling import TnlForCausalLM
from ...model.parts.fp8 import Fp8Residual
from .compiling import inductor_for_flat_weights


def use_fp8(model: TnlForCausalLM, dtype: torch.dtype, compile_mixers: bool = False) -> Context:
    """Makes the blocks and the loss train in FP8. The model is on its device, and its weights will be in `dtype`."""
    context = Context(resolve_backend(model.config.backend, model.device, dtype), model.device)
    compiler = partial(torch.compile, dynamic=True, backend=inductor_for_flat_weights) if compile_mixers else None
    for block in model.model.layers:
        is_last = block is model.model.layers[-1]
        block.fp8 = Fp8Residual(block, model.config.architecture, context, is_last, compiler)
    model.fp8_head_loss = partial(head_loss, context=context)
    return context
