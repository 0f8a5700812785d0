"""Launches the Triton kernels of the gated delta rule.

The forward pass first prepares the chunks, with `chunks_kernel`, `prepare_kernel` and `check_kernel`. It then sweeps
through time, with `fold_kernel`, `carry_kernel` and `sweep_kernel`. The backward pass runs that sweep against time, and
then `gradient_kernel` and `join_parts_kernel`.

`passes.py` says what each method does.
"""

from typing import Any

from torch import Tensor

from ..backend import addressable, dot_precision, on_device_of
from ..gpu import SMALLEST_TILE, tile_count
from ..lightning.settings import fold_horizon
from .gradient_triton import gradient_kernel, join_parts_kernel
from .passes import Call, Gradients
from .prepare_triton import check_kernel, chunks_kernel, prepare_kernel
from .settings import Kept, settings_for, span_length
from .sweep_triton import carry_kernel, fold_kernel, sweep_kernel

BLOCK = 1024  # A program of an elementwise kernel takes this many values.
JOINED_TOKENS = 16  # A program of `join_parts_kernel` takes this many tokens.
CARRY_SLICE = 64  # `carry_kernel` holds this many rows of a transition at once.


class TritonPasses:
    """Implements `Passes` with the Triton kernels. `kept` holds the buffers that the two passes share.

    Unless they are restored from a forward pass that has run, `prepare_chunks` must come first.
    """

    def __init__(self, call: Call, kept: Kept, is_restored: bool) -> None:
        self._call = call._replace(
            q=addressable(call.q),
            k=addressable(call.k),
            v=addressable(call.v),
            log_decay=addressable(call.log_decay) if call.is_per_channel else call.log_decay.contiguous(),
            beta=call.beta.contiguous(),
            cu_seqlens=call.cu_seqlens.contiguous(),
        )
        self._kept = kept
        self._has_transitions = is_restored
        self._settings = settings_for(call.k, call.v)
        self._total = len(call.v)
        self._documents = len(call.cu_seqlens) - 1
        self._span = span_length(call.k, call.v, self._documents)
        self._spans = tile_count(self._total, self._span)

    def prepare_chunks(self) -> None:
        """Computes everything in the chunks that needs no state."""
        call, kept = self._call, self._kept
        slots, H, _, C = kept.gates.shape
        sizes = {"total": self._total, "documents": self._documents, "C": C, "BLOCK": BLOCK}
        longest = call.beta.new_empty(slots, H)
        with on_device_of(call.q):
            chunks_kernel[(tile_count(slots, BLOCK),)](CU=call.cu_seqlens, CHUNKS=kept.chunks, **sizes)
            log_decay = self._prepare(longest)
            check_kernel[(tile_count(max(self._total, slots) * H, BLOCK),)](
                LOG_DECAY=log_decay, BETAS=call.beta, LONGEST=longest, CU=call.cu_seqlens, H=H, **sizes
            )

    def forward(self, initial: Tensor | None, want_final: bool) -> tuple[Tensor, Tensor | None]:
        v, kept = self._call.v, self._kept
        o = v.new_empty(v.shape)
        U, states = (kept.U, kept.states) if kept.states.numel() else (None, None)
        return o, self._sweep(v, initial, reverse=False, want_final=want_final, o=o, U=U, states=states)

    def kept(self) -> list[Tensor]:
        return list(self._kept)

    def backward(self, initial: Tensor | None, do: Tensor, d_final: Tensor | None, want_initial: bool) -> Gradients:
        call, kept = self._call, self._kept
        do = addressable(do)
        dR = kept.U.new_empty(kept.U.shape)
        d_states = kept.states.new_empty(kept.states.shape)
        d_initial = self._sweep(do, d_final, reverse=True, want_final=want_initial, U=dR, states=d_states)
        shared = self._chunk_arguments() | {
            "V": None if call.weighted else call.v, "v_token": call.v.stride(0), "v_head": call.v.stride(1),
            "DO": do, "do_token": do.stride(0), "do_head": do.stride(1),
            "U": kept.U, "DR": dR, "STATES": kept.states, "D_STATES": d_states, "CHUNKS": kept.chunks,
            "D_V": dR.to(do.dtype) if call.weighted else do.new_empty(do.shape), "DV": do.shape[2],
        }  # fmt: skip
        with on_device_of(do):
            return self._gradients(shared, d_initial)

    def final_states(self, v: Tensor, initial: Tensor | None) -> Tensor:
        final = self._sweep(addressable(v), initial, reverse=False, want_final=True)
        assert final is not None
        return final

    def initial_gradients(self, do: Tensor) -> Tensor:
        d_initial = self._sweep(addressable(do), None, reverse=True, want_final=True)
        assert d_initial is not None
        return d_initial

    def _prepare(self, longest: Tensor) -> Tensor:
        """Fills the gates, W, P and `longest`. Returns the log decays `[N, H]` that `check_kernel` is to check."""
        call, kept = self._call, self._kept
        prepare_kernel[(longest.numel(),)](
            **self._chunk_arguments(), LOG_DECAY=call.log_decay, BETAS=call.beta, CHUNKS=kept.chunks,
            W=kept.W, LONGEST=longest, scale=call.scale, NORMALIZE=call.normalize, num_warps=4, num_stages=1,
            maxnreg=self._settings.prepare_registers,
        )  # fmt: skip
        return call.log_decay

    def _gradients(self, shared: dict[str, Any], d_initial: Tensor | None) -> Gradients:
        """Computes the gradients from what both sweeps have stored, which is among the `shared` arguments."""
        call, setting = self._call, self._settings.gradient
        total, H, V = call.v.shape
        tiles = tile_count(V, setting.value_tile)
        dq, dk = (call.q.new_empty(total, H * tiles, call.k.shape[2]) for _ in range(2))
        d_log_decay, d_beta = (call.beta.new_empty(total, H, tiles) for _ in range(2))
        gradient_kernel[(len(self._kept.chunks) * H * tiles,)](
            **shared, D_Q=dq, D_K=dk, D_LOG_DECAY=d_log_decay, D_BETA=d_beta,
            SLICE=setting.key_tile, BV=setting.value_tile, STAGES=setting.stages, num_warps=setting.warps,
        )  # fmt: skip
        dq = self._join_parts(call.q, dq)
        dk = self._join_parts(call.k, dk)
        d_log_decay, d_beta = (x.sum(2) if tiles > 1 else x.view(total, H) for x in (d_log_decay, d_beta))
        return Gradients(dq, dk, shared["D_V"], d_log_decay, d_beta, d_initial)

    def _sweep(
        self,
        x: Tensor,
        start: Tensor | None,
        *,
        reverse: bool,
        want_final: bool,
        o: Tensor | None = None,
        U: Tensor | None = None,
        states: Tensor | None = None,
    ) -> Tensor | None:
        """Takes each document's state from `start` through all tokens, and returns what leaves it if that is wanted.

        x is v, or do in the reverse sweep. Each of o, U and `states` that is given is filled by `sweep_kernel`.
        """
        call, kept, setting = self._call, self._kept, self._settings.sweep
        _, H, V = x.shape
        K = call.k.shape[2]
        start = None if start is None else start.contiguous()
        final = None
        if want_final:  # No kernel writes the state of an empty document, which keeps its initial one.
            final = call.beta.new_zeros(self._documents, H, K, V) if start is None else start.clone()
        carry = call.beta.new_empty(len(kept.crossed), H, K, V)
        shared = self._sweep_arguments() | {
            "X": x, "x_token": x.stride(0), "x_head": x.stride(1),
            "W": kept.W, "CU": call.cu_seqlens, "INITIAL": start, "CARRY": carry, "REVERSE": reverse,
            "WEIGHTED": call.weighted and not reverse,
            "total": self._total, "span": self._span, "documents": self._documents,
            "DV": V, "BV": setting.value_tile, "STAGES": setting.stages, "num_warps": setting.warps,
        }  # fmt: skip
        tiles = tile_count(V, setting.value_tile)
        with on_device_of(x):
            self._fill_carry(carry, shared, tiles)
            sweep_kernel[(self._spans * H * tiles,)](**shared, O=o, U=U, STATES=states, FINAL=final)
        return final

    def _fill_carry(self, carry: Tensor, shared: dict[str, Any], tiles: int) -> None:
        """Computes the state that enters each span. A call's first sweep also stores the spans' transitions."""
        kept, setting = self._kept, self._settings.sweep
        _, H, K, V = carry.shape
        if not self._has_transitions:
            tiles += tile_count(K, setting.value_tile)
        fold_kernel[(self._spans * H * tiles,)](
            **shared, TRANSITIONS=None if self._has_transitions else kept.transitions, CROSSED=kept.crossed,
            HORIZON=fold_horizon(self._call.k.dtype),
        )  # fmt: skip
        self._has_transitions = True
        carry_kernel[(H, tile_count(V, SMALLEST_TILE))](
            CARRY=carry, TRANSITIONS=kept.transitions, CROSSED=kept.crossed, spans=self._spans,
            H=H, DK=K, DV=V, BK=setting.key_tile, BV=SMALLEST_TILE, SLICE=min(setting.key_tile, CARRY_SLICE),
            REVERSE=shared["REVERSE"], PRECISION=shared["PRECISION"],
        )  # fmt: skip

    def _join_parts(self, x: Tensor, parts: Tensor) -> Tensor:
        """Returns the gradient of q or k, from what `gradient_kernel` wrote for it."""
        total, G, K = x.shape
        if parts.shape == x.shape and not self._call.normalize:
            return parts
        dx = x.new_empty(x.shape)
        join_parts_kernel[(tile_count(total, JOINED_TOKENS) * G,)](
            X=x, x_token=x.stride(0), x_head=x.stride(1), D_PARTS=parts, D_X=dx, total=total,
            G=G, PARTS=parts.shape[1] // G, DK=K, BK=self._settings.sweep.key_tile, BT=JOINED_TOKENS,
            NORMALIZE=self._call.normalize,
        )  # fmt: skip
        return dx

    def _sweep_arguments(self) -> dict[str, Any]:
        """Returns the arguments from which a sweep reads the queries, the keys and the decays."""
        return self._chunk_arguments() | {"WRITING": None, "DECAYS": None}

    def _chunk_arguments(self) -> dict[str, Any]:
        """Returns the arguments that are common to the kernels which multiply a chunk's tiles."""
        q, k = self._call.q, self._call.k
        return {
            "Q": q, "q_token": q.stride(0), "q_head": q.stride(1),
            "K": k, "k_token": k.stride(0), "k_head": k.stride(1),
            "GATES": self._kept.gates, "P": self._kept.P,
            "H": self._call.v.shape[1], "G": k.shape[1], "DK": k.shape[2],
            "BK": self._settings.sweep.key_tile, "C": self._settings.chunk, "PRECISION": dot_precision(k.dtype),
        }  # fmt: skip
