"""Computes a block's residual branches in FP8 training. The parameters and evaluation stay in the model's dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.fp8.context import Context
from ...kernels.fp8.gated_unit import add_gated_unit
from ...kernels.fp8.output import add_gated_output, add_output
from ...kernels.fp8.projection import norm_project
from ...kernels.short_conv.reference import Conv
from ..architecture import Architecture
from ..component import Component
from ..layout import Layout
from .residual import Branch, Residual
from .sublayer import Sublayer, is_fused


class Fp8Residual(Residual):
    """Runs a block's fused layers through an `Fp8Sublayer`. Any other layer stays in the model's dtype.

    Args:
        is_last: whether this is the last block, whose output gradient sets the scale of all FP8 gradients.
        compiler: compiles a function. It gets the mixer, and the feed-forward layer if that gains from it.
    """

    def __init__(
        self, block: Any, architecture: Architecture, context: Context, is_last: bool, compiler: Callable | None = None
    ) -> None:
        self._block = block
        self._context = context
        self._is_last = is_last
        # A CUDA graph cannot capture reading the RNG state, and a layer that can be replayed is not random.
        self.preserve_rng_state = not (block.mixer.can_replay(architecture) and block.mlp.can_replay(architecture))
        self._mix = block.mixer.mix_fused if is_fused(block.mixer) else Residual().add
        self._feed_forward = block.mlp.forward_fused if is_fused(block.mlp) else Residual().add
        if compiler and block.mixer.gains_from_compiling(architecture):
            self._mix = compiler(self._mix)
        if compiler and block.mlp.gains_from_compiling(architecture):
            self._feed_forward = compiler(self._feed_forward)

    def add(
        self, branch: Branch, x: Tensor, layout: Layout, tail: Tensor | None, want_state: bool, *arguments: Any
    ) -> tuple[Tensor, Any, Tensor | None]:
        is_mixer = branch.layer is self._block.mixer
        function: Any = self._mix if is_mixer else self._feed_forward
        if is_fused(branch.layer):
            conv, tail = (None, None) if branch.conv is None else branch.conv.prepare(x, layout, tail, want_state)
            sublayer = Fp8Sublayer(x, branch.norm, self._context, conv, recompute_glu=self._block.recompute == "mlp")
            x, second = function(sublayer, layout, *arguments)
            sublayer.check_returned(x, branch.layer)
        else:
            x, second, tail = function(branch, x, layout, tail, want_state, *arguments)
        return self._context.measuring(x) if self._is_last and not is_mixer else x, second, tail

    def recomputing(self, layer: Component, level: str, function: Callable, *arguments: Any) -> Any:
        """Recomputes only an unfused feed-forward layer. The fused GLU recomputes its own first matmul."""
        if level == "mlp" and layer is self._block.mlp and not is_fused(layer):
            return self.saving_inputs(function, *arguments)
        return function(*arguments)


class Fp8Sublayer(Sublayer):
    """Takes the residual stream x before its norm. Its outputs include the residual sum."""

    can_apply_silu = True

    def __init__(self, x: Tensor, norm: nn.RMSNorm, context: Context, conv: Conv | None, recompute_glu: bool) -> None:
        super().__init__(x)
        self._norm = norm
        self._conv = conv
        self._context = context
        self._recompute_glu = recompute_glu

    @torch.compiler.disable
    def project(self, *layers: nn.Linear, silu: bool = False) -> list[Tensor]:
        weights = [_with_norm_weight(layer, self._norm) for layer in layers]
        self._x, results = norm_project(
            self._x, weights, eps=_eps(self._norm), silu=silu, context=self._context, conv=self._conv
        )
        return results

    @torch.compiler.disable
    def output(self, y: Tensor, layer: nn.Linear) -> Tensor:
        self._sum = add_output(self._x, y, _weight(layer), context=self._context)
        return self._sum

    @torch.compiler.disable
    def gated_output(self, y: Tensor, gate: Tensor, norm: nn.RMSNorm, layer: nn.Linear) -> Tensor:
        weight = _with_norm_weight(layer, norm)
        self._sum = add_gated_output(self._x, y, gate, weight, eps=_eps(norm), context=self._context)
        return self._sum

    @torch.compiler.disable
    def glu(self, up: nn.Linear, down: nn.Linear, silu: bool, backend: str = "auto") -> Tensor:
        self._sum = add_gated_unit(
            self._x,
            up=_with_norm_weight(up, self._norm),
            down=_weight(down),
            eps=_eps(self._norm),
            silu=silu,
            recompute=self._recompute_glu,
            context=self._context,
            conv=self._conv,
        )
        return self._sum


def _with_norm_weight(layer: nn.Linear, norm: nn.RMSNorm) -> Tensor:
    """Folds a norm's weight into the layer after it, so that the normalised values stay within their known bound."""
    return _weight(layer) if norm.weight is None else _weight(layer) * norm.weight


def _weight(layer: nn.Linear) -> Tensor:
    if layer.bias is not None:
        raise ValueError("An FP8 matmul takes no bias. Make the layer with bias=False, and add your bias after it.")
    return layer.weight


def _eps(norm: nn.RMSNorm) -> float:
    return torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
