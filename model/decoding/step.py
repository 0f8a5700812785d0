"""One token of each sequence through the model, in place and in few launches. The host reads no tensor's values."""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.backend import resolve_backend
from ...kernels.dense.few_rows import Rows
from ..block import Block, StateParts
from ..layout import Layout
from ..mixer import State
from ..parts.short_conv import ShortConv
from ..parts.sublayer import FusedMixer, Sublayer
from .slots import Slots


def advance(model: Any, ids: Tensor, slots: Slots) -> Tensor:
    """Moves the slots of a `TnlForCausalLM` on by the tokens `[B]`, and returns the logits of the next, `[B, V]`."""
    body, backend = model.model, model.config.backend
    rows = torch.arange(len(ids) + 1, dtype=torch.int32, device=ids.device)
    places = (rows[:-1], torch.zeros_like(rows[:-1]))
    layout = body.prepare(Layout(rows, slots.positions, longest=1, equal=True, places=places, in_slots=True))
    x = body.embed_tokens(ids)
    if model.config.scale_embedding:
        x = x * model.config.hidden_size**0.5
    for block, state in zip(body.layers, slots.states):
        x = _advance_block(block, x, layout, state, backend)
    slots.positions.add_(1)
    return StepSublayer(x, _normed(x, body.norm), backend).project(model.lm_head)[0]


def _advance_block(block: Block, x: Tensor, layout: Layout, state: State, backend: str) -> Tensor:
    """As `Block.forward`. It may overwrite x."""
    old = block.parts_of(state)
    own = old.mixer or ()
    rows, mixer_tail = _input_of(x, block.mixer_norm, block.mixer_conv, layout, old.mixer_tail)
    if isinstance(block.mixer, FusedMixer) and block.mixer.steps_through_sublayer():
        x, following = block.mixer.step_fused(StepSublayer(x, rows, backend), layout, own)
    else:
        mixed, following = block.mixer(rows.computed(), layout, own, want_state=True)
        x = x + mixed

    rows, mlp_tail = _input_of(x, block.mlp_norm, block.mlp_conv, layout, old.mlp_tail)
    feed_forward = StepSublayer(x, rows, backend)
    gate, values = feed_forward.project(block.mlp.up)[0].chunk(2, -1)
    x = feed_forward.add(Rows(values, gate=gate, activation="silu" if block.mlp.silu else "none"), block.mlp.down)

    for slot, new in zip(state, StateParts(following, mixer_tail, mlp_tail).joined() or (), strict=True):
        if new is not slot:
            slot.copy_(new)
    return x


def _input_of(
    x: Tensor, norm: nn.RMSNorm, conv: ShortConv | None, layout: Layout, tail: Tensor | None
) -> tuple[Rows, Tensor | None]:
    """A sublayer's input, and its convolution's next tail."""
    if conv is None:
        return _normed(x, norm), None
    convolved, tail = conv(x, norm.weight, layout, tail, want_state=True)
    return Rows(convolved), tail


def _normed(x: Tensor, norm: nn.RMSNorm) -> Rows:
    return Rows(x, eps=torch.finfo(x.dtype).eps if norm.eps is None else norm.eps, weight=norm.weight)


class StepSublayer(Sublayer):
    """Fuses each product with the norm or the gate before it. Its outputs include the residual sum."""

    def __init__(self, residual: Tensor, rows: Rows, backend: str) -> None:
        self._residual = residual
        self._rows = rows
        self._backend = backend

    def project(self, *layers: nn.Linear, silu: bool = False) -> list[Tensor]:
        if self._fuses(*layers):
            from ...kernels.dense.few_rows_triton import products

            return products(self._rows, [layer.weight for layer in layers])
        x = self._rows.computed()
        return [layer(x) for layer in layers]

    def output(self, y: Tensor, layer: nn.Linear) -> Tensor:
        return self.add(Rows(y), layer)

    def gated_output(self, y: Tensor, gate: Tensor, norm: nn.RMSNorm, layer: nn.Linear) -> Tensor:
        return self.add(_normed(y, norm)._replace(gate=gate, activation="sigmoid"), layer)

    def add(self, rows: Rows, layer: nn.Linear) -> Tensor:
        """`residual + layer(rows)`. It may overwrite the residual."""
        if self._fuses(layer):
            from ...kernels.dense.few_rows_triton import add_product

            add_product(rows, layer.weight, total=self._residual)
            return self._residual
        return self._residual + layer(rows.computed().to(self._residual.dtype))

    def _fuses(self, *layers: nn.Linear) -> bool:
        """The kernels read the weights themselves, which an adapter would not expect. A compiler fuses on its own."""
        x = self._residual
        return (
            not torch.compiler.is_compiling()
            and resolve_backend(self._backend, x.device, x.dtype) == "triton"
            and all(
                type(layer) is nn.Linear and layer.bias is None and layer.weight.is_contiguous() for layer in layers
            )
        )
