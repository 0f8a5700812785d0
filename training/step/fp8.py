"""Makes a model train through the FP8 sublayers. Its parameters stay as they are, and so does its evaluation."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...kernels.backend import resolve_backend
from ...kernels.fp8.context import Context
from ...kernels.fp8.gated_unit import add_gated_unit
from ...kernels.fp8.loss import head_loss
from ...kernels.fp8.output import add_gated_output, add_output
from ...kernels.fp8.projection import norm_project
from ...kernels.short_conv.reference import Conv
from ...model.block import Block, StateParts
from ...model.layout import Layout
from ...model.mixer import Mixer, State
from ...model.modeling import TnlForCausalLM
from ...model.parts.short_conv import ShortConv
from ...model.parts.sublayer import FusedMixer, Sublayer
from .compiling import inductor_for_flat_weights


def use_fp8(model: TnlForCausalLM, dtype: torch.dtype, compile_mixers: bool = False) -> Context:
    """Reroutes the blocks and the loss of a model that is on its device, and will run in `dtype`."""
    context = Context(resolve_backend(model.config.backend, model.device, dtype), model.device)
    for block in model.model.layers:
        is_last = block is model.model.layers[-1]
        block.forward = _Fp8Block(block, context, is_last=is_last, compile_mixer=compile_mixers)
    plain_loss = model.head_loss

    def loss(x: Tensor, targets: Tensor) -> Tensor:
        if not model.training:
            return plain_loss(x, targets)
        return head_loss(x, model.lm_head.weight, targets, context=context, z_loss=model.z_loss)

    model.head_loss = loss  # type: ignore[method-assign]
    return context


def is_fused(mixer: Mixer) -> bool:
    """Whether a mixer's own products run in FP8. Those of any other stay in bf16."""
    return type(mixer).mix is FusedMixer.mix and type(mixer).forward is Mixer.forward


class _Fp8Block:
    """`Block.forward` in FP8. The sublayers are fused, so `elementwise` recomputes no more than `none`."""

    def __init__(self, block: Block, context: Context, is_last: bool, compile_mixer: bool) -> None:
        self._block = block
        self._context = context
        self._is_last = is_last
        mix: Any = block.mixer.mix_fused if is_fused(block.mixer) else block.mix
        if compile_mixer:  # what lies between the fused products
            mix = torch.compile(mix, dynamic=True, backend=inductor_for_flat_weights)
        self._mix = mix

    def __call__(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        block = self._block
        if not block.training:
            return Block.forward(block, x, layout, state, want_state)
        if block.recompute == "full" and torch.is_grad_enabled():
            x, state = checkpoint(
                self._both, x, layout, state, want_state, use_reentrant=False, preserve_rng_state=False
            )
        else:
            x, state = self._both(x, layout, state, want_state)
        return self._context.measuring(x) if self._is_last else x, state

    def _both(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        block = self._block
        old = block.parts_of(state)
        if is_fused(block.mixer):
            conv, mixer_tail = _prepare(block.mixer_conv, x, layout, old.mixer_tail, want_state)
            sublayer = Fp8Sublayer(x, block.mixer_norm, self._context, conv)
            x, mixer_state = self._mix(sublayer, layout, old.mixer, want_state)
        else:  # in bf16
            x, mixer_state, mixer_tail = self._mix(x, layout, old.mixer, old.mixer_tail, want_state)
        conv, mlp_tail = _prepare(block.mlp_conv, x, layout, old.mlp_tail, want_state)
        x = add_gated_unit(
            x,
            up=_with_norm_weight(block.mlp.up, block.mlp_norm),
            down=block.mlp.down.weight,
            eps=_eps(block.mlp_norm),
            silu=block.mlp.silu,
            recompute=block.recompute == "mlp",
            context=self._context,
            conv=conv,
        )
        return x, StateParts(mixer_state, mixer_tail, mlp_tail).joined()


def _prepare(
    conv: ShortConv | None, x: Tensor, layout: Layout, tail: Tensor | None, want_state: bool
) -> tuple[Conv | None, Tensor | None]:
    """`ShortConv.prepare`, for a sublayer that may have no convolution."""
    return (None, None) if conv is None else conv.prepare(x, layout, tail, want_state)


class Fp8Sublayer(Sublayer):
    """It starts from the residual stream x, before its norm, and its outputs are that stream after the sum."""

    can_apply_silu = True

    def __init__(self, x: Tensor, norm: nn.RMSNorm, context: Context, conv: Conv | None = None) -> None:
        super().__init__(x)
        self._norm = norm
        self._conv = conv
        self._context = context

    @torch.compiler.disable
    def project(self, *layers: nn.Linear, silu: bool = False) -> list[Tensor]:
        weights = [_with_norm_weight(layer, self._norm) for layer in layers]
        self._x, results = norm_project(
            self._x, weights, eps=_eps(self._norm), silu=silu, context=self._context, conv=self._conv
        )
        return results

    @torch.compiler.disable
    def output(self, y: Tensor, layer: nn.Linear) -> Tensor:
        return add_output(self._x, y, _weight(layer), context=self._context)

    @torch.compiler.disable
    def gated_output(self, y: Tensor, gate: Tensor, norm: nn.RMSNorm, layer: nn.Linear) -> Tensor:
        return add_gated_output(self._x, y, gate, _with_norm_weight(layer, norm), eps=_eps(norm), context=self._context)


def _with_norm_weight(layer: nn.Linear, norm: nn.RMSNorm) -> Tensor:
    """A layer's weight, times that of the norm before it, which keeps the normalised values within their bound."""
    return _weight(layer) if norm.weight is None else _weight(layer) * norm.weight


def _weight(layer: nn.Linear) -> Tensor:
    if layer.bias is not None:
        raise ValueError("An FP8 product takes no bias. Make the layer with bias=False, and add yours after it.")
    return layer.weight


def _eps(norm: nn.RMSNorm) -> float:
    return torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
