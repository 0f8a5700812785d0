"""Launches the Triton kernels of the delta rule with a decay for each key channel (KDA).

It shares the sweeps and the saved buffers with `launcher.py`. Both passes begin with `operands_kernel`. Then
`scores_kernel` replaces `prepare_kernel`, and `channel_gradient_kernel` replaces `gradient_kernel`.
"""

from typing import Any

import torch
from torch import Tensor

from ..backend import on_device_of
from ..gpu import tile_count
from .channel_blocks_triton import marks_of
from .channel_gradient_triton import channel_gradient_kernel
from .channel_prepare_triton import operands_kernel, scores_kernel
from .forget_gate_triton import gate_arguments
from .launcher import TritonPasses
from .passes import Call, Gradients
from .settings import Kept


class TritonChannelPasses(TritonPasses):
    """Implements `Passes` with the Triton kernels, for a call whose decays are `[N, H, K]`."""

    def __init__(self, call: Call, kept: Kept, is_restored: bool) -> None:
        super().__init__(call, kept, is_restored)
        call, (slots, H, _, C) = self._call, kept.gates.shape
        g, key_tile = call.log_decay, self._settings.channel_gradient.key_tile
        K = g.shape[2]
        self._reading, self._erasing, self._writing = (kept.W.new_empty(g.shape) for _ in range(3))
        self._decays = call.beta.new_empty(slots, H, 2, K)
        self._levels = kept.chunks.new_empty(slots, H, tile_count(K, key_tile))
        self._of_decays = gate_arguments(call.gate) | {
            "LOG_DECAY": g, "g_token": g.stride(0), "g_head": g.stride(1), "CHUNKS": kept.chunks, "SLICE": key_tile,
            "MARKS": marks_of(C, kept.W.dtype, g.device), "LEVELS": self._levels,
            "STEPS": call.beta.new_empty(slots, H, C, K),  # Only blocks of one token fill all C rows.
        }  # fmt: skip
        if is_restored:
            with on_device_of(g):
                self._fill_operands()

    def _fill_operands(self) -> None:
        call = self._call
        operands_kernel[(self._levels.numel(),)](
            **_without(self._chunk_arguments(), "GATES", "P"), **self._of_decays, BETAS=call.beta,
            READING=self._reading, ERASING=self._erasing, WRITING=self._writing, DECAYS=self._decays,
            scale=call.scale, NORMALIZE=call.normalize, num_warps=4, maxnreg=self._settings.operand_registers,
        )  # fmt: skip

    def _prepare(self, longest: Tensor) -> Tensor:
        call = self._call
        self._fill_operands()
        slowest = torch.zeros_like(call.beta)  # Bad `cu_seqlens` may leave tokens out, and must get the blame.
        scores_kernel[(longest.numel(),)](
            **_without(self._chunk_arguments(), "BK"), **self._of_decays, BETAS=call.beta, W=self._kept.W,
            LONGEST=longest, SLOWEST=slowest, scale=call.scale, NORMALIZE=call.normalize, num_warps=4,
            maxnreg=self._settings.prepare_registers,
        )  # fmt: skip
        return slowest

    def _sweep_arguments(self) -> dict[str, Any]:
        _, H, K = self._reading.shape
        return self._chunk_arguments() | {
            "Q": self._reading, "q_token": H * K, "q_head": K, "K": self._erasing, "k_token": H * K, "k_head": K,
            "G": H, "WRITING": self._writing, "DECAYS": self._decays,
        }  # fmt: skip

    def _gradients(self, shared: dict[str, Any], d_initial: Tensor | None) -> Gradients:
        call, kept, setting = self._call, self._kept, self._settings.channel_gradient
        total, H, K = call.log_decay.shape
        del self._reading, self._erasing, self._writing  # The gradients take their memory.
        dq, dk, d_log_decay = (x.new_empty(total, H, K) for x in (call.q, call.k, call.log_decay))
        d_beta = call.beta.new_empty(total, H, self._levels.shape[2])
        d_gate = None if call.gate is None else call.beta.new_zeros(len(kept.chunks), H, 2, K)
        channel_gradient_kernel[(self._levels.numel(),)](
            **_without(shared, "P", "BK") | self._of_decays, DECAYS=self._decays,
            D_Q=dq, D_K=dk, D_LOG_DECAY=d_log_decay, D_BETA=d_beta, D_GATE=d_gate,
            BV=setting.value_tile, STAGES=setting.stages, num_warps=setting.warps,
        )  # fmt: skip
        dq, dk = self._join_parts(call.q, dq), self._join_parts(call.k, dk)
        gradients = Gradients(dq, dk, shared["D_V"], d_log_decay, d_beta.sum(2), d_initial)
        if d_gate is None:
            return gradients
        d_bias, d_log_rate = d_gate.sum(0).unbind(1)
        return gradients._replace(log_rate=d_log_rate.sum(1), bias=d_bias.contiguous())


def _without(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: x for name, x in arguments.items() if name not in names}
