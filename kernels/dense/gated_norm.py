"""The RMS norm and the gate on a recurrence's outputs, as an op that saves only its inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op, refuse_differentiated_backward
from ..handover import Slot, attach_peaks, take_slot


def gated_norm(
    o: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    backend: str = "auto",
    *,
    gate_first: bool = False,
    sigmoid: bool = False,
    shortcut: Tensor | None = None,
) -> Tensor:
    """Computes `weight * norm(o) * silu(gate)` as Gated DeltaNet does, or `weight * norm(o * silu(gate))` as Mamba-2.

    The result has the gate's dtype.

    Args:
        o, gate: `[N, width]`.
        weight: `[size]`. Each run of `size` channels is normalised on its own.
        gate_first: whether the gate comes before the norm.
        sigmoid: whether the gate passes a sigmoid instead of SiLU, as in KDA.
        shortcut: `[N, width]` in the dtype of o, to which it is added first.
    """
    y, peaks = _forward(
        o, shortcut, gate, weight, eps, gate_first, sigmoid, resolve_backend(backend, o.device, o.dtype)
    )
    attach_peaks(y, peaks)
    return y


def _empty_results(o: Tensor, shortcut: Tensor | None, gate: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    total, width = gate.shape
    return gate.new_empty(total, width), gate.new_empty(total, width // len(weight))


@define_op("gated_norm", fake=_empty_results)
def _forward(
    o: Tensor,
    shortcut: Tensor | None,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    gate_first: bool,
    sigmoid: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Returns the result, and its largest magnitude in each run of channels."""
    y, peaks = _empty_results(o, shortcut, gate, weight)
    if backend == "triton":
        from .gated_norm_triton import forward

        forward(o, shortcut, gate, weight, eps, gate_first, sigmoid, y, peaks)
        return y, peaks
    o, gate = _in_runs(o, shortcut, weight), _in_runs(gate, None, weight)
    gated = o * (gate.sigmoid() if sigmoid else F.silu(gate))
    result = gated * _inverse_rms(gated if gate_first else o, eps) * weight
    return y.copy_(result.flatten(1)), peaks.copy_(result.abs().amax(2))


def _empty_gradients(
    dy: Tensor, o: Tensor, shortcut: Tensor | None, gate: Tensor, weight: Tensor, *_: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (gate, o, weight)]


@define_op("gated_norm_backward", fake=_empty_gradients)
def _gradients(
    dy: Tensor,
    o: Tensor,
    shortcut: Tensor | None,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    gate_first: bool,
    sigmoid: bool,
    backend: str,
) -> list[Tensor]:
    """Returns the gradients of the gate, o and the weight. That of o is also the shortcut's."""
    if backend == "triton":
        from .gated_norm_triton import backward

        d_gate = gate.new_empty(gate.shape)
        return [d_gate, *backward(dy, o, shortcut, gate, weight, eps, gate_first, sigmoid, Slot(d_gate))]
    results = _empty_gradients(dy, o, shortcut, gate, weight)
    o, gate, dy = _in_runs(o, shortcut, weight), _in_runs(gate, None, weight), _in_runs(dy, None, weight)
    factor = gate.sigmoid() if sigmoid else F.silu(gate)
    gated = o * factor
    x = gated if gate_first else o
    inverse_rms = _inverse_rms(x, eps)
    d_gated = dy * inverse_rms * weight  # This leaves out the norm's own term, which the next line computes.
    through_norm = x * ((d_gated * gated).mean(2, keepdim=True) * inverse_rms.square())
    if gate_first:
        d_gated -= through_norm
    do = d_gated * factor if gate_first else d_gated * factor - through_norm
    d_gate = d_gated * gated * (1 - factor) if sigmoid else torch.ops.aten.silu_backward(d_gated * o, gate)
    gradients = (d_gate, do, (dy * inverse_rms * gated).sum((0, 1)))
    return [result.copy_(gradient.reshape(result.shape)) for result, gradient in zip(results, gradients)]


def _in_runs(x: Tensor, shortcut: Tensor | None, weight: Tensor) -> Tensor:
    """Returns x and its shortcut as `[N, runs, size]`, in fp32 or more."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return (x if shortcut is None else x + shortcut).unflatten(1, (-1, len(weight)))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(2, keepdim=True) + eps).rsqrt()


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]
    ctx.open_slot = take_slot(inputs[2]) if inputs[-1] == "triton" else None
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dy: Tensor | None, _: None) -> tuple:
    if dy is None:
        return (None,) * 8
    o, shortcut, gate, weight = ctx.saved_tensors
    eps, gate_first, sigmoid, backend = ctx.options
    if ctx.open_slot is None:
        d_gate, do, d_weight = _gradients(dy, o, shortcut, gate, weight, eps, gate_first, sigmoid, backend)
    else:
        from .gated_norm_triton import backward

        refuse_differentiated_backward("gated_norm")
        d_gate, (do, d_weight) = (
            None,
            backward(dy, o, shortcut, gate, weight, eps, gate_first, sigmoid, ctx.open_slot()),
        )
    return do, None if shortcut is None else do, d_gate, d_weight, None, None, None, None


_forward.register_autograd(_backward, setup_context=_save)
