"""Computes a block's residual branches on the fused sublayers, in the model's dtype or in FP8."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.backend import resolve_backend
from ...kernels.experts.sublayer import add_mixture
from ...kernels.short_conv.op import norm_conv
from ...kernels.short_conv.reference import Conv
from ...kernels.sublayers.context import Context
from ...kernels.sublayers.followers import Attention, Rotation
from ...kernels.sublayers.gated_unit import add_gated_unit
from ...kernels.sublayers.matrix import WIDTH_MULTIPLE
from ...kernels.sublayers.output import add_gated_output, add_output
from ...kernels.sublayers.projection import norm_project
from ..architecture import Architecture
from ..component import Component
from ..layout import Layout
from .residual import Branch, Residual
from .sublayer import Sublayer, is_fused

TUNED_GENERATION = 9  # The fused matmuls are tuned for Hopper, which has this compute capability.


def misfit_widths(architecture: Architecture) -> list[str]:
    """Lists the keys whose values keep a model from running on the fused sublayers."""
    keys = (
        "hidden_size",
        "intermediate_size",
        "expert_size",
        "softmax_head_size",
        "state_value_size",
        "mla_value_size",
    )
    return [key for key in keys if (getattr(architecture, key) or 0) % WIDTH_MULTIPLE]


def gains_from_fusing(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether the fused sublayers are the fastest way to run a model in its own dtype."""
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device)[0] == TUNED_GENERATION
        and resolve_backend(architecture.backend, device, dtype) == "triton"
        and not misfit_widths(architecture)
    )


def fuse_blocks(model: Any, context: Context, compiler: Callable | None = None) -> None:
    """Makes a `TnlForCausalLM` run on the fused sublayers. An FP8 context serves training mode alone."""
    for block in model.model.layers:
        residual = FusedResidual(block, model.config.architecture, context, block is model.model.layers[-1], compiler)
        setattr(block, "fp8" if context.is_fp8 else "fused", residual)


class FusedResidual(Residual):
    """Runs a block's fused layers through a `FusedSublayer`. Any other layer runs as it is, in the model's dtype.

    Args:
        is_last: whether this is the last block, whose output gradient sets the scale of all FP8 gradients.
        compiler: compiles a function. It gets each layer that gains from it.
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
            sublayer = FusedSublayer(x, branch.norm, self._context, conv, recompute_glu=self._block.recompute == "mlp")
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


class FusedSublayer(Sublayer):
    """Takes the residual stream x before its norm. Its outputs include the residual sum.

    Outside FP8, a linear layer that the kernels cannot take, such as one with a bias, is called as it is.
    """

    can_apply_silu = True

    def __init__(self, x: Tensor, norm: nn.RMSNorm, context: Context, conv: Conv | None, recompute_glu: bool) -> None:
        super().__init__(x)
        self._norm = norm
        self._conv = conv
        self._context = context
        self._recompute_glu = recompute_glu

    @torch.compiler.disable
    def project(self, *layers: nn.Linear, silu: bool = False) -> list[Tensor]:
        if not self._can_fuse(*layers):
            first, *others = self._unfused().project(*layers)
            return [F.silu(first) if silu else first, *others]
        return self._project(layers, silu=silu)

    def can_join(self, *layers: nn.Linear) -> bool:
        return self._can_fuse(*layers) and layers[0].out_features % WIDTH_MULTIPLE == 0

    @torch.compiler.disable
    def project_and_attend(self, *layers: nn.Linear, log_decay: Tensor, cu_seqlens: Tensor) -> list[Tensor]:
        return self._project(layers, silu=True, follower=Attention(log_decay, cu_seqlens))

    @torch.compiler.disable
    def project_and_rotate(self, *layers: nn.Linear, waves: Tensor) -> list[Tensor]:
        return self._project(layers, silu=False, follower=Rotation(waves))

    @torch.compiler.disable
    def output(self, y: Tensor, layer: nn.Linear) -> Tensor:
        if self._can_fuse(layer):
            self._sum = add_output(self._x, y, layer.weight, context=self._context)
        else:
            self._sum = self._x + layer(y)
        return self._sum

    @torch.compiler.disable
    def gated_output(self, y: Tensor, gate: Tensor, norm: nn.RMSNorm | None, layer: nn.Linear) -> Tensor:
        return self._add_gated(y, gate, None, norm, layer)

    @torch.compiler.disable
    def low_rank_gated_output(
        self, y: Tensor, gate: Tensor, gate_up: nn.Linear, norm: nn.RMSNorm, layer: nn.Linear
    ) -> Tensor:
        if _is_bare(gate_up):
            return self._add_gated(y, gate, gate_up.weight, norm, layer)
        return self._add_gated(y, gate_up(gate), None, norm, layer)

    @torch.compiler.disable
    def glu(self, up: nn.Linear, down: nn.Linear, silu: bool, backend: str = "auto") -> Tensor:
        if self._can_fuse(up, down):
            self._sum = add_gated_unit(
                self._x, up.weight, down.weight, silu=silu, recompute=self._recompute_glu, **self._input()
            )
        else:
            self._sum = self._x + self._unfused().glu(up, down, silu, backend)
        return self._sum

    @torch.compiler.disable
    def experts(self, mixture: Any) -> tuple[Tensor, Any]:
        self._sum, routing = add_mixture(self._x, mixture, recompute=self._recompute_glu, **self._input())
        return self._sum, routing

    def _project(self, layers: tuple[nn.Linear, ...], **options: Any) -> list[Tensor]:
        self._x, results = norm_project(self._x, [layer.weight for layer in layers], **options, **self._input())
        return results

    def _add_gated(
        self, y: Tensor, gate: Tensor, gate_up: Tensor | None, norm: nn.RMSNorm | None, layer: nn.Linear
    ) -> Tensor:
        y, gate = y.to(self._x.dtype), gate.to(self._x.dtype)  # A recurrence may return fp32.
        if not self._can_fuse(layer):
            opening = (gate if gate_up is None else gate @ gate_up.T).sigmoid()
            return self.output((y if norm is None else norm(y)) * opening, layer)
        gain, eps = (None, None) if norm is None else (norm.weight, _eps(norm))
        self._sum = add_gated_output(
            self._x, y, gate, layer.weight, gate_up=gate_up, gain=gain, eps=eps, context=self._context
        )
        return self._sum

    def _input(self) -> dict[str, Any]:
        """Describes the norm and the convolution before the first matmul, as the kernels take them."""
        return {"gain": self._norm.weight, "eps": _eps(self._norm), "conv": self._conv, "context": self._context}

    def _unfused(self) -> Sublayer:
        if self._conv is None:
            return Sublayer(self._norm(self._x))
        convolved = norm_conv(self._x, self._conv, _eps(self._norm), self._context.backend)
        return Sublayer(convolved if self._norm.weight is None else convolved * self._norm.weight)

    def _can_fuse(self, *layers: nn.Linear) -> bool:
        if not self._context.is_fp8:
            return all(_is_bare(layer) and layer.in_features % WIDTH_MULTIPLE == 0 for layer in layers)
        if any(layer.bias is not None for layer in layers):
            raise ValueError("An FP8 matmul takes no bias. Make the layer with bias=False, and add your bias after it.")
        return True


def _is_bare(layer: nn.Module) -> bool:
    """Returns whether a layer is one matmul with its weight, without a bias or an adapter."""
    return type(layer) is nn.Linear and layer.bias is None


def _eps(norm: nn.RMSNorm) -> float:
    return torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
