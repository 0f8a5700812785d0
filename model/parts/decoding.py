"""Computes a block's residual branches in decoding, where the time per token is mostly kernel launch overhead."""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.backend import resolve_backend
from ...kernels.dense.few_rows import Rows
from ..layout import Layout
from ..mixer import Mixer
from .residual import Branch, Residual
from .sublayer import FusedMixer, Sublayer, is_fused


class DecodingResidual(Residual):
    """Runs each fused layer through a `DecodingSublayer`. It may overwrite the residual stream."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def add(
        self, branch: Branch, x: Tensor, layout: Layout, tail: Tensor | None, want_state: bool, *arguments: Any
    ) -> tuple[Tensor, Any, Tensor | None]:
        norm, conv, layer = branch
        if isinstance(layer, Mixer):
            arguments = (arguments[0] or (), want_state)  # a mixer decodes from a state, even if that has no tensors
        if not is_fused(layer, decoding=True):
            return super().add(branch, x, layout, tail, want_state, *arguments)
        if conv is None:
            rows = normed_rows(x, norm)
        else:
            convolved, tail = conv(x, norm.weight, layout, tail, want_state)
            rows = Rows(convolved)
        sublayer = DecodingSublayer(x, rows, self._backend)
        if isinstance(layer, FusedMixer):
            x, second = layer.step_fused(sublayer, layout, arguments[0])
        else:
            x, second = layer.forward_fused(sublayer, layout)
        sublayer.check_returned(x, layer)
        return x, second, tail


def normed_rows(x: Tensor, norm: nn.RMSNorm) -> Rows:
    """Describes `norm(x)` without computing it."""
    return Rows(x, eps=torch.finfo(x.dtype).eps if norm.eps is None else norm.eps, weight=norm.weight)


class DecodingSublayer(Sublayer):
    """Fuses each matmul with the norm or the gate before it. Its outputs include the residual sum."""

    def __init__(self, residual: Tensor, rows: Rows, backend: str) -> None:
        self._residual = residual
        self._rows = rows
        self._backend = backend

    def project(self, *layers: nn.Linear, silu: bool = False) -> list[Tensor]:
        return self._apply(self._rows, *layers)

    def output(self, y: Tensor, layer: nn.Linear) -> Tensor:
        return self._add(Rows(y), layer)

    def gated_output(self, y: Tensor, gate: Tensor, norm: nn.RMSNorm | None, layer: nn.Linear) -> Tensor:
        rows = Rows(y) if norm is None else normed_rows(y, norm)
        return self._add(rows._replace(gate=gate, activation="sigmoid"), layer)

    def low_rank_gated_output(
        self, y: Tensor, gate: Tensor, gate_up: nn.Linear, norm: nn.RMSNorm, layer: nn.Linear
    ) -> Tensor:
        return self.gated_output(y, self._apply(Rows(gate), gate_up)[0], norm, layer)

    def glu(self, up: nn.Linear, down: nn.Linear, silu: bool, backend: str = "auto") -> Tensor:
        gate, values = self.project(up)[0].chunk(2, -1)
        return self._add(Rows(values, gate=gate, activation="silu" if silu else "none"), down)

    def experts(self, mixture: Any) -> tuple[Tensor, Any]:
        self._sum = mixture.step(self._rows.computed(), self._residual)
        return self._sum, None

    def _apply(self, rows: Rows, *layers: nn.Linear) -> list[Tensor]:
        if self._can_fuse(*layers):
            from ...kernels.dense.few_rows_triton import matmuls

            return matmuls(rows, [layer.weight for layer in layers])
        x = rows.computed()
        return [layer(x) for layer in layers]

    def _add(self, rows: Rows, layer: nn.Linear) -> Tensor:
        """Computes `residual + layer(rows)`, in place if it can."""
        if self._can_fuse(layer):
            from ...kernels.dense.few_rows_triton import add_matmul

            add_matmul(rows, layer.weight, total=self._residual)
            self._sum = self._residual
        else:
            self._sum = self._residual + layer(rows.computed().to(self._residual.dtype))
        return self._sum

    def _can_fuse(self, *layers: nn.Linear) -> bool:
        """Says whether our kernels may run. They would bypass an adapter, and a compiler fuses on its own."""
        x = self._residual
        return (
            not torch.compiler.is_compiling()
            and resolve_backend(self._backend, x.device, x.dtype) == "triton"
            and all(
                type(layer) is nn.Linear and layer.bias is None and layer.weight.is_contiguous() for layer in layers
            )
        )
