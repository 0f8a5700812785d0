"""Mamba's selective scan (arXiv 2312.00752): each channel has N states, which decay at rates of their own."""

from typing import Any

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import DTYPES, check_tensor, check_values, document_bounds
from .derivatives import define_op
from .recurrence.chunks import Chunks, most_chunks
from .selective.chunked import CHUNK
from .selective.chunked import backward as torch_backward
from .selective.chunked import forward as torch_forward

MAX_STATES = 256  # N, for Triton
CHUNKS = {"torch": CHUNK, "triton": 128}  # tokens between the states that the backward pass gets


def selective_scan(
    u: Tensor,
    step: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Computes `h_t = exp(step_t A) h_{t-1} + step_t u_t B_t` and `y_t = h_t . C_t` in each channel, computed in fp32.

    Gradients flow to every tensor, from the outputs and the final states.

    Args:
        u, step: `[rows, T, d]`.
        A: `[d, N]`, finite. The state decays where `step A` is negative.
        B, C: `[rows, T, N]`.
        initial_state: `[documents, d, N]`. Zero if absent.
        cu_seqlens, backend: as for `lightning_attention`.

    Returns:
        The outputs `[rows, T, d]`, and the final states `[documents, d, N]` in fp32.
    """
    if u.ndim != 3 or A.ndim != 2 or 0 in A.shape or any(x.dtype not in DTYPES for x in (u, step, A, B, C)):
        raise ValueError(
            f"u must be floats [rows, T, d] and A [d, N], but they are {list(u.shape)} and {list(A.shape)}"
        )
    (rows, T, d), N = u.shape, A.shape[1]
    cu_seqlens = document_bounds(u, cu_seqlens)
    shapes = {"step": (rows, T, d), "A": (d, N), "B": (rows, T, N), "C": (rows, T, N)}
    for (name, shape), x in zip(shapes.items(), (step, A, B, C)):
        check_tensor(name, x, shapes=[shape], device=u.device)
    backend = resolve_backend(backend, u.device, u.dtype)
    if backend == "triton" and N > MAX_STATES:
        raise ValueError(f"Triton takes N up to {MAX_STATES}, not {N}. Use backend='torch'.")
    wide = torch.promote_types(u.dtype, torch.float32)
    if initial_state is not None:
        check_tensor("initial_state", initial_state, shapes=[(cu_seqlens.shape[0] - 1, d, N)], device=u.device)
        initial_state = initial_state.to(wide)
    u, step, B, C = (x.flatten(0, 1) for x in (u, step, B, C))
    y, final, _ = _forward(u, step, A.to(wide), B, C, initial_state, cu_seqlens, backend)
    return y.view(rows, T, d), final


def _empty_results(
    u: Tensor, step: Tensor, A: Tensor, B: Any, C: Any, initial: Any, bounds: Tensor, backend: str
) -> tuple:
    documents = bounds.shape[0] - 1
    chunks = most_chunks(u.shape[0], documents, CHUNKS[backend])
    return u.new_empty(u.shape), A.new_empty(documents, *A.shape), A.new_empty(chunks, *A.shape)


@define_op("selective_scan", fake=_empty_results)
def _forward(
    u: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, initial: Tensor | None, cu_seqlens: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, the final states, and the state that enters each chunk."""
    check_values(None, cu_seqlens, total=len(u))
    u, step, A, B, C = (x.contiguous() for x in (u, step, A, B, C))
    initial = None if initial is None else initial.contiguous()
    chunks = Chunks.of(cu_seqlens, len(u), CHUNKS[backend])
    if backend == "triton":
        from .selective.scan_triton import forward

        return forward(u, step, A, B, C, initial, chunks)
    with torch.autocast(u.device.type, enabled=False):
        return torch_forward(u, step, A, B, C, initial, chunks)


def _empty_gradients(u: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, bounds: Tensor, *_: Any) -> list[Tensor]:
    return [*(x.new_empty(x.shape) for x in (u, step, A, B, C)), A.new_empty(bounds.shape[0] - 1, *A.shape)]


@define_op("selective_scan_backward", fake=_empty_gradients)
def _gradients(
    u: Tensor,
    step: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    cu_seqlens: Tensor,
    entering: Tensor,
    dy: Tensor,
    d_final: Tensor | None,
    backend: str,
) -> list[Tensor]:
    u, step, A, B, C, dy = (x.contiguous() for x in (u, step, A, B, C, dy))
    d_final = None if d_final is None else d_final.contiguous()
    chunks = Chunks.of(cu_seqlens, len(u), CHUNKS[backend])
    if backend == "triton":
        from .selective.scan_triton import backward

        return backward(u, step, A, B, C, entering, chunks, dy, d_final)
    with torch.autocast(u.device.type, enabled=False):
        return torch_backward(u, step, A, B, C, entering, chunks, dy, d_final)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, initial, cu_seqlens, ctx.backend = inputs
    ctx.has_initial = initial is not None
    ctx.save_for_backward(*tensors, cu_seqlens, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dy: Tensor | None, d_final: Tensor | None, _: None) -> tuple:
    tensors = ctx.saved_tensors
    dy = torch.zeros_like(tensors[0]) if dy is None else dy
    *gradients, d_initial = _gradients(*tensors, dy, d_final, ctx.backend)
    return *gradients, d_initial if ctx.has_initial else None, None, None


_forward.register_autograd(_backward, setup_context=_save)
