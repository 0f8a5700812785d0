"""Launches the Triton kernels of Lightning Attention-2. Tensors are `[N, H, D]`, with all tokens on one axis.

The forward pass is one *sweep*, a chunked scan of `o_t = q_t S_t` and `S_t = a S_{t-1} + k_t^T v_t`. If a is fixed,
each gradient is the same sweep with other tensors in the three roles:

    result   time       as q   as k   as v   the state
    o        forward    q      k      v      S
    dq       forward    do     v      k      S^T
    dv       backward   k      q      do     dS
    dk       backward   v      do     q      dS^T

With `silu`, q, k and v have yet to pass through SiLU: the kernels apply it as they read, and its derivative as they
write a gradient. That needs a fixed decay. If keys and values have one size, dk and dv share a launch.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..backend import addressable, dot_precision, on_device_of
from ..gpu import gpu_of, tile_count
from ..overlap_triton import can_overlap, overlapped
from .decay_gradient_triton import chunk_backward_kernel, ticks_kernel
from .settings import Setting, chunk_settings, fold_horizon, fold_setting, span_count, span_length, sweep_setting
from .sweep_triton import carry_kernel, check_kernel, fold_kernel, pair_kernel, sweep_kernel

BLOCK = 1024  # values in a program of the elementwise kernels
CARRY_BLOCK = 1024  # values of a state in a program of `carry_kernel`


class _Operand(NamedTuple):
    """A tensor that a kernel reads, and whether the kernel passes it through SiLU."""

    tensor: Tensor
    silu: bool


class _Result(NamedTuple):
    """A tensor that a sweep fills, and what it does to the values on their way."""

    tensor: Tensor
    derivative: Tensor | None = None  # multiplies by SiLU's derivative, given as stored bytes or as SiLU's input
    scale: Tensor | None = None  # divides by this scalar

    @property
    def layout(self) -> dict[str, int]:
        """Returns the strides as the kernels take them. The derivative has the result's stride between heads."""
        derivative_token = 0 if self.derivative is None else self.derivative.stride(0)
        return {"o_token": self.tensor.stride(0), "o_head": self.tensor.stride(1), "derivative_token": derivative_token}


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    want_final: bool,
    silu: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the outputs, the final states if wanted, and the carried states, which the backward pass reuses."""
    Q, K, V = (_Operand(addressable(x), silu) for x in (q, k, v))
    o = v.new_empty(v.shape)
    with on_device_of(q):
        _check_values(log_decay, cu_seqlens, total=q.shape[0])
        decay = _kernel_decay(log_decay)
        forward_time = _Direction(decay, cu_seqlens, scale, initial=initial, carry=_new_carry(k, v), reverse=False)
        forward_time.fill_carry(k=K, v=V)
        forward_time.sweep(q=Q, k=K, v=V, out=_Result(o))
        final = forward_time.final_states(k=K, v=V) if want_final else None
    return o, final, forward_time.carry


def backward(
    inputs: tuple[Tensor, Tensor, Tensor],
    gradients: tuple[Tensor, Tensor, Tensor],
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    carry: Tensor,
    do: Tensor,
    d_final: Tensor | None,
    silu: bool,
    slopes: tuple[Tensor, Tensor, Tensor] | None = None,
    gradient_scale: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """Fills the gradients of q, k and v. Returns those of a decay per token and of initial states, if there are any.

    With `silu`, each input must have the strides of its gradient. With a fixed decay, the gradients can instead be
    multiplied by `slopes`, SiLU's derivatives as stored bytes, and divided by the `gradient_scale` of FP8.
    """
    q, k, v = inputs
    derivatives = inputs if silu else slopes or (None, None, None)
    dq, dk, dv = (_Result(dx, derivative, gradient_scale) for dx, derivative in zip(gradients, derivatives))
    Q, K, V = (_Operand(addressable(x), silu) for x in inputs)
    dO = _Operand(addressable(do), silu=False)
    with on_device_of(q):
        decay = _kernel_decay(log_decay)
        # S runs forward in time from the states that the forward pass saved, and dS runs backward from `d_final`.
        forward_time = _Direction(decay, cu_seqlens, scale, initial=initial, carry=carry, reverse=False)
        backward_time = _Direction(decay, cu_seqlens, scale, initial=d_final, carry=_new_carry(k, v), reverse=True)
        keep = backward_time.fold_spans(k=Q, v=dO)
        if forward_time.per_token:
            backward_time.scan_spans(keep)
            d_log_decay = _backward_by_chunks(forward_time, backward_time, Q=Q, K=K, V=V, dO=dO, gradients=gradients)
        else:  # the three sweeps of the table at the top of this file
            # The fold has long work only for the heads that decay slowly, and this sweep fills the rest of the GPU.
            forward_time.sweep(q=dO, k=V, v=K, out=dq, transposed=True, beside_fold=True)
            backward_time.scan_spans(keep)
            if k.shape == v.shape:
                backward_time.sweep_pair(Q=Q, K=K, V=V, dO=dO, dk=dk, dv=dv)
            else:
                backward_time.sweep(q=K, k=Q, v=dO, out=dv)
                backward_time.sweep(q=V, k=dO, v=Q, out=dk, transposed=True)
            d_log_decay = None
        d_initial = None if initial is None else backward_time.final_states(k=Q, v=dO)
    return d_log_decay, d_initial


def own_states(
    k: Tensor, v: Tensor, log_decay: Tensor, cu_seqlens: Tensor, scale: float, reverse: bool, silu: bool
) -> Tensor:
    """Returns each document's final state, starting from zero. With `reverse`, pass q and do to get its first dS."""
    K = _Operand(addressable(k), silu)
    V = _Operand(addressable(v), silu and not reverse)  # do never passes through SiLU
    with on_device_of(k):
        decay = _kernel_decay(log_decay)
        direction = _Direction(decay, cu_seqlens, scale, initial=None, carry=_new_carry(k, v), reverse=reverse)
        direction.fill_carry(k=K, v=V)
        return direction.final_states(k=K, v=V)


@dataclass
class _Direction:
    """Launches the kernels for one direction of time. The state is S going forward, and its gradient dS in reverse."""

    decay: Tensor  # from `_kernel_decay`
    cu_seqlens: Tensor
    scale: float
    initial: Tensor | None  # the state that each document starts from, or None for zero
    carry: Tensor  # the state that enters each span. `fill_carry` computes it, and the other methods read it.
    reverse: bool

    @property
    def per_token(self) -> bool:
        return self.decay.ndim == 2

    @property
    def documents(self) -> int:
        return self.cu_seqlens.shape[0] - 1

    @property
    def spans(self) -> int:
        return self.carry.shape[0]

    def fill_carry(self, *, k: _Operand, v: _Operand) -> None:
        """Computes the state that enters each span: first each span's local state, and then a scan over those."""
        self.scan_spans(self.fold_spans(k=k, v=v))

    def fold_spans(self, *, k: _Operand, v: _Operand) -> Tensor:
        """Puts each span's local state into the carry, and returns each span's total decay."""
        keep = self.carry.new_empty(self.carry.shape[:2])
        self._launch_fold("carry", k=k, v=v, states=self.spans, keep=keep)
        return keep

    def scan_spans(self, keep: Tensor) -> None:
        spans, H, K, V = self.carry.shape
        carry_kernel[(H, tile_count(K * V, CARRY_BLOCK))](
            CARRY=self.carry, KEEP=keep, spans=spans, H=H, SIZE=K * V, BLOCK=CARRY_BLOCK, REVERSE=self.reverse
        )

    def final_states(self, *, k: _Operand, v: _Operand) -> Tensor:
        """Returns the state that leaves each document."""
        final = self.carry.new_empty(self.documents, *self.carry.shape[1:])
        self._launch_fold("final", k=k, v=v, states=self.documents, final=final)
        return final

    def sweep(
        self,
        *,
        q: _Operand,
        k: _Operand,
        v: _Operand,
        out: _Result,
        transposed: bool = False,
        beside_fold: bool = False,
    ) -> None:
        """Fills `out` with `q_t S_t`.

        Args:
            transposed: k and v have changed places since `fill_carry`, so the state is the transpose of the carry.
            beside_fold: the last launch was a fold whose results this sweep does not read, so both may run at once.
        """
        setting = _setting(k, v, transposed)
        self._launch_sweep("outputs", setting, q=q, k=k, v=v, out=out, transposed=transposed, beside_fold=beside_fold)

    def sweep_pair(self, *, Q: _Operand, K: _Operand, V: _Operand, dO: _Operand, dk: _Result, dv: _Result) -> None:
        """Fills dk and dv, which have the same shape and strides, in one launch."""
        q, k, v, do = Q.tensor, K.tensor, V.tensor, dO.tensor
        total, H, D = k.shape
        setting = _setting(K, V, transposed=False)
        span = span_length(total, self.spans)
        pair_kernel[(2 * tile_count(total, span) * H * tile_count(D, setting.value_tile),)](
            Q=q, q_token=q.stride(0), q_head=q.stride(1),
            K=k, k_token=k.stride(0), k_head=k.stride(1),
            V=v, v_token=v.stride(0), v_head=v.stride(1),
            DO=do, do_token=do.stride(0), do_head=do.stride(1), SILU=K.silu,
            D_K=dk.tensor, D_V=dv.tensor, K_DERIVATIVE=dk.derivative, V_DERIVATIVE=dv.derivative,
            O_SCALE=dk.scale, **dk.layout,
            DECAY=self.decay, scale=self.scale, INITIAL=self.initial, CARRY=self.carry,
            CU=self.cu_seqlens, documents=self.documents, total=total, span=span,
            H=H, D=D, BK=setting.key_tile, BV=setting.value_tile, C=setting.chunk,
            PRECISION=dot_precision(k.dtype), STAGES=setting.stages, num_warps=setting.warps,
        )  # fmt: skip

    def store_chunk_states(self, setting: Setting, *, k: _Operand, v: _Operand, states: Tensor, chunks: Tensor) -> None:
        """Fills `states` with the transposed state that enters each chunk, and `chunks` with the chunks' bounds."""
        # This mode touches neither q nor the output, so k and v stand in for them.
        self._launch_sweep("states", setting, q=k, k=k, v=v, out=_Result(v.tensor), states=states, chunks=chunks)

    def _launch_sweep(
        self,
        mode: Literal["outputs", "states"],
        setting: Setting,
        *,
        q: _Operand,
        k: _Operand,
        v: _Operand,
        out: _Result,
        transposed: bool = False,
        beside_fold: bool = False,
        states: Tensor | None = None,
        chunks: Tensor | None = None,
    ) -> None:
        total, H, K = k.tensor.shape
        V = v.tensor.shape[2]
        span = span_length(total, self.spans)
        sweep_kernel[(tile_count(total, span) * H * tile_count(V, setting.value_tile),)](
            MODE=mode, REVERSE=self.reverse,
            Q=q.tensor, q_token=q.tensor.stride(0), q_head=q.tensor.stride(1), SILU_Q=q.silu,
            K=k.tensor, k_token=k.tensor.stride(0), k_head=k.tensor.stride(1), SILU_K=k.silu,
            V=v.tensor, v_token=v.tensor.stride(0), v_head=v.tensor.stride(1), SILU_V=v.silu,
            O=out.tensor, DERIVATIVE=out.derivative, O_SCALE=out.scale, **out.layout,
            STATES=states, CHUNKS=chunks,
            DECAY=self.decay, PER_TOKEN=self.per_token, scale=self.scale,
            INITIAL=self.initial, CARRY=self.carry, TRANSPOSED=transposed,
            CU=self.cu_seqlens, documents=self.documents, total=total, span=span,
            H=H, DK=K, DV=V, BK=setting.key_tile, BV=setting.value_tile, C=setting.chunk,
            PRECISION=dot_precision(k.tensor.dtype), STAGES=setting.stages, num_warps=setting.warps,
            **overlapped(beside_fold),
        )  # fmt: skip

    def _launch_fold(
        self,
        mode: Literal["carry", "final"],
        *,
        k: _Operand,
        v: _Operand,
        states: int,
        keep: Tensor | None = None,
        final: Tensor | None = None,
    ) -> None:
        total, H, K = k.tensor.shape
        V = v.tensor.shape[2]
        dtype = k.tensor.dtype
        setting = fold_setting(K, V, dtype, silu=k.silu or v.silu)
        fold_kernel[(states * H * tile_count(K, setting.key_tile) * tile_count(V, setting.value_tile),)](
            MODE=mode, REVERSE=self.reverse,
            K=k.tensor, k_token=k.tensor.stride(0), k_head=k.tensor.stride(1), SILU_K=k.silu,
            V=v.tensor, v_token=v.tensor.stride(0), v_head=v.tensor.stride(1), SILU_V=v.silu,
            DECAY=self.decay, PER_TOKEN=self.per_token, HORIZON=fold_horizon(dtype), scale=self.scale,
            INITIAL=self.initial, CARRY=self.carry, KEEP=keep, FINAL=final,
            CU=self.cu_seqlens, documents=self.documents, total=total, span=span_length(total, self.spans),
            H=H, DK=K, DV=V, BK=setting.key_tile, BV=setting.value_tile, C=setting.chunk,
            PRECISION=dot_precision(dtype), STAGES=setting.stages, num_warps=setting.warps, OVERLAP=can_overlap(),
        )  # fmt: skip


def _backward_by_chunks(
    forward_time: _Direction,
    backward_time: _Direction,
    *,
    Q: _Operand,
    K: _Operand,
    V: _Operand,
    dO: _Operand,
    gradients: tuple[Tensor, Tensor, Tensor],
) -> Tensor:
    """Fills the gradients of q, k and v under a per-token decay, and returns the decay's gradient.

    The decay's gradient needs both S and dS of each chunk, so a sweep in each direction first stores them.
    """
    q, k, v, do = Q.tensor, K.tensor, V.tensor, dO.tensor
    dq, dk, dv = gradients
    total, H, key_size = k.shape
    value_size = v.shape[2]
    storing, gradient = chunk_settings(key_size, value_size, q.dtype)

    # Each document and each span can end in a partial chunk. Slots that no chunk takes keep empty bounds.
    slots = total // gradient.chunk + forward_time.documents + forward_time.spans + 1
    chunks = forward_time.cu_seqlens.new_zeros(slots, 2)
    state_dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
    states, d_states = q.new_empty((2, slots, H, value_size, key_size), dtype=state_dtype).unbind()
    forward_time.store_chunk_states(storing, k=K, v=V, states=states, chunks=chunks)
    backward_time.store_chunk_states(storing, k=Q, v=dO, states=d_states, chunks=chunks)

    parts = tile_count(value_size, gradient.value_tile)
    dq_parts, dk_parts = (dq, dk) if parts == 1 else q.new_empty((2, total, H, parts, key_size), dtype=torch.float32)
    decay_parts = q.new_empty((total, H, parts), dtype=torch.float32)
    chunk_backward_kernel[(slots * H * parts,)](
        Q=q, q_token=q.stride(0), q_head=q.stride(1),
        K=k, k_token=k.stride(0), k_head=k.stride(1),
        V=v, v_token=v.stride(0), v_head=v.stride(1),
        DO=do, do_token=do.stride(0), do_head=do.stride(1),
        STATES=states, D_STATES=d_states, CHUNKS=chunks,
        CLOCK=forward_time.decay, scale=forward_time.scale, total=total,
        D_Q=dq_parts, D_K=dk_parts, D_V=dv, D_LOG_DECAY=decay_parts,
        H=H, DK=key_size, DV=value_size, BK=gradient.key_tile, BV=gradient.value_tile, C=gradient.chunk,
        PRECISION=dot_precision(q.dtype), STAGES=gradient.stages, num_warps=gradient.warps,
    )  # fmt: skip
    if parts == 1:
        return decay_parts.view(total, H)
    dq.copy_(dq_parts.sum(2))
    dk.copy_(dk_parts.sum(2))
    return decay_parts.sum(2)


def _setting(k: _Operand, v: _Operand, transposed: bool) -> Setting:
    shared_bytes = gpu_of(k.tensor.device).shared_bytes
    return sweep_setting(k.tensor.shape[2], v.tensor.shape[2], k.tensor.dtype, shared_bytes, transposed)


def _check_values(log_decay: Tensor, cu_seqlens: Tensor, total: int) -> None:
    decays = log_decay.numel()
    documents = cu_seqlens.shape[0] - 1
    check_kernel[(tile_count(max(decays, documents), BLOCK),)](
        LOG_DECAY=log_decay, CU=cu_seqlens, decays=decays, total=total, documents=documents, BLOCK=BLOCK
    )


def _kernel_decay(log_decay: Tensor) -> Tensor:
    """Returns a per-head decay unchanged, and a per-token one as a *clock*: its fixed-point cumsum `[H, total + 1]`."""
    if log_decay.ndim == 1:
        return log_decay
    total, H = log_decay.shape
    ticks = log_decay.new_empty((H, total + 1), dtype=torch.int64)
    ticks_kernel[(tile_count(total + 1, BLOCK), H)](LOG_DECAY=log_decay, TICKS=ticks, total=total, H=H, BLOCK=BLOCK)
    return ticks.flatten().cumsum(0).view(H, total + 1)  # only differences count, so one sum serves all heads


def _new_carry(k: Tensor, v: Tensor) -> Tensor:
    """Allocates the state that enters each span."""
    _, H, K = k.shape
    V = v.shape[2]
    return k.new_empty((span_count(H, k.device), H, K, V), dtype=torch.float32)
