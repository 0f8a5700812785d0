"""Measures the speed, memory and accuracy of our kernels, beside their peers and the memory floor."""

import importlib.util
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.attention import lightning_attention
from ...kernels.baselines.quadratic import quadratic_attention
from ...kernels.baselines.softmax import softmax_attention
from ...kernels.delta_rule import gated_delta_rule
from ...kernels.gpu import padded
from ...kernels.lightning.settings import Setting, override_sweep
from ...kernels.selective_scan import selective_scan
from ..timing import Passes, clock_ms, forward_and_backward, move_ms, time_passes
from .kda import cudnn_rule, has_cudnn, kda_cases
from .report import FLOOR, Row

log = logging.getLogger(__name__)

OURS = "Lightning Attention-2"
DELTA = "Gated delta rule"
GLA = "Decay per channel"
SELECTIVE = "Selective scan"
PEERS = ("fla-core", "FlashAttention-2", "cuDNN")  # A peer's name starts with one of these. Each refuses some shapes.
FLOOR_TENSORS = 4, 7  # The forward and the backward pass must read or write this many tensors.
# Chunk: value tile, warps and stages. Larger chunks leave shared memory for fewer stages.
CHUNKS = {16: (128, 8, 4), 32: (128, 8, 4), 64: (128, 8, 3), 128: (64, 8, 2), 256: (32, 8, 1)}
ACCURACY_SLOPES = (0.0, 2.0**-9, 2.0**-2)  # The study of accuracy has one head for each slope.
ACCURACY_TOKENS = 512  # Each error is measured over this many tokens, which end at a power of two.

Attend = Callable[..., Tensor]


@dataclass
class Bench:
    """Each public method is a study, which yields rows of `kernels.json`."""

    device: torch.device
    heads: int
    head_size: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    @property
    def log_decay(self) -> Tensor:
        """Returns each head's log decay, with slopes from 2^-2 to 2^-9 as in a middle layer."""
        return -torch.logspace(-2, -9, self.heads, base=2, device=self.device)

    def lengths(self, lengths: list[int]) -> Iterator[Row]:
        """Times every kernel, with as many tokens at each length as the longest has."""
        for length in lengths:
            rows = max(lengths) // length
            yield self._floor(rows, length)
            for name, attend in self._kernels(rows, length).items():
                yield self._measure(name, attend, rows, length)

    def cases(self, shapes: list[tuple[int, int]]) -> Iterator[Row]:
        """Times our kernel's other uses, beside the plain one."""
        for rows, length in shapes:
            g = self.log_decay
            per_token = (g * (0.5 + torch.rand(rows, length, self.heads, device=self.device))).requires_grad_()
            yield self._floor(rows, length)
            for name, attend in self._kernels(rows, length).items():
                if name in (OURS, "fla-core"):
                    yield self._measure(name, attend, rows, length)
            yield self._measure("No decay", _ours(torch.zeros_like(g)), rows, length)
            yield self._measure("Decay per token, with its gradient", _ours(per_token), rows, length, per_token)
            if rows == 1:
                yield self._measure("Packed documents", _ours(g, cu_seqlens=self._packing(length)), rows, length)

    def delta(self, shapes: list[tuple[int, int]]) -> Iterator[Row]:
        """Times the gated delta rule in each of its uses, beside fla-core's and cuDNN's."""
        for rows, length in shapes:
            g = self.log_decay * (0.5 + torch.rand(rows, length, self.heads, device=self.device))
            beta = torch.rand_like(g)
            cases: dict[str, tuple[Attend, Tensor]] = {DELTA: (_delta_rule(), g)}
            if (fla := _fla_delta_rule(self.device)) is not None:
                cases["fla-core"] = fla, g
            if has_cudnn(self.device):
                cases["cuDNN"] = cudnn_rule("gated_delta_net", g), g
            cases["No decay"] = _delta_rule(), torch.zeros_like(g)
            cases["Normalising q and k"] = _delta_rule(normalize_qk=True), g
            if rows == 1:
                cases["Packed documents"] = _delta_rule(cu_seqlens=self._packing(length)), g
            yield self._floor(rows, length)
            for name, (rule, log_decay) in cases.items():
                q, k = (F.normalize(self._random(rows, length), dim=-1) for _ in range(2))
                yield self._time(name, rule, [q, k, self._random(rows, length), log_decay, beta])

    def kda(self, shapes: list[tuple[int, int]]) -> Iterator[Row]:
        """Times the delta rule with a decay per channel, beside fla-core's and cuDNN's."""
        for rows, length in shapes:
            yield self._floor(rows, length)
            for case in kda_cases(partial(self._random, rows, length), with_fla=_has_fla(self.device)):
                yield self._time(*case)

    def gla(self, shapes: list[tuple[int, int]]) -> Iterator[Row]:
        """Times linear attention with a decay per channel, beside fla-core's."""
        kernels: dict[str, Attend] = {GLA: lambda *inputs: lightning_attention(*inputs)[0]}
        if _has_fla(self.device):
            from fla.ops.gla import chunk_gla

            kernels["fla-core"] = lambda *inputs: chunk_gla(*inputs, scale=1.0)[0]
        for rows, length in shapes:
            yield self._floor(rows, length)
            for name, attend in kernels.items():
                q, k, v, logits = (self._random(rows, length) for _ in range(4))
                yield self._time(name, attend, [q, k, v, F.logsigmoid(logits) / 16])

    def mamba(self, shapes: list[tuple[int, int]]) -> Iterator[Row]:
        """Times the selective scan, with the channels of all heads and 16 states in each."""
        A = -torch.arange(1.0, 17, device=self.device).repeat(self.heads * self.head_size, 1)

        def scan(u: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
            return selective_scan(u.flatten(2), step.flatten(2), A, B, C)[0].view(u.shape)

        for rows, length in shapes:
            u, logits = (self._random(rows, length) for _ in range(2))
            B, C = (u.new_empty(rows, length, A.shape[1]).normal_() for _ in range(2))
            yield self._floor(rows, length)
            yield self._time(SELECTIVE, scan, [u, F.softplus(logits - 4), A, B, C])

    def chunks(self, length: int) -> Iterator[Row]:
        """Times our kernel at each chunk size."""
        from triton.runtime.errors import OutOfResources

        for chunk, (tile, warps, stages) in CHUNKS.items():
            size = padded(self.head_size)
            try:
                with override_sweep(Setting(size, min(tile, size), chunk, warps, stages)):
                    yield self._measure(OURS, _ours(self.log_decay), 1, length) | {"chunk": chunk}
            except OutOfResources:
                yield {"kernel": OURS, "chunk": chunk, "failure": "out of shared memory"}

    def accuracy(self, length: int) -> Iterator[Row]:
        """Measures the outputs' error against fp64, along one long sequence."""
        shape = (1, length, len(ACCURACY_SLOPES), self.head_size)
        g = -torch.tensor(ACCURACY_SLOPES, device=self.device)
        qkv = [torch.randn(shape, device=self.device, dtype=self.dtype) for _ in range(3)]
        o = _ours(g)(*qkv)
        positions = [2**n for n in range(ACCURACY_TOKENS.bit_length(), length.bit_length())]
        state = None
        for start, end in pairwise([0, *positions]):
            q, k, v = (x[:, start:end].double() for x in qkv)
            exact, state = lightning_attention(
                q, k, v, g, scale=1.0, initial_state=state, output_final_state=True, backend="torch"
            )
            exact = exact[0, -ACCURACY_TOKENS:]
            errors = (o[0, end - ACCURACY_TOKENS : end] - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2))
            for slope, error in zip(ACCURACY_SLOPES, errors.tolist()):
                yield {"slope": slope, "position": end, "error": error}

    def _kernels(self, rows: int, length: int) -> dict[str, Attend]:
        """Returns our kernel and the peers that run on this device, by name."""
        g = self.log_decay
        bounds = torch.arange(rows + 1, device=self.device) * length

        def softmax(kernel: str) -> Attend:
            def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                q, k, v = (x.flatten(0, 1) for x in (q, k, v))
                return softmax_attention(q, k, v, bounds, length, equal=True, kernel=kernel).unflatten(0, (rows, -1))

            return attend

        kernels = {OURS: _ours(g), "Lightning Attention-1": lambda q, k, v: quadratic_attention(q, k, v, g)}
        if self.device.type != "cuda":
            return kernels | {"Softmax attention": softmax("flash")}
        kernels |= {"FlashAttention-2": softmax("flash"), "cuDNN attention": softmax("cudnn")}
        if _has_fla(self.device):
            from fla.ops.simple_gla import chunk_simple_gla

            kernels["fla-core"] = lambda q, k, v: chunk_simple_gla(q, k, v, g_gamma=g, scale=1.0)[0]
        return kernels

    def _packing(self, total: int) -> Tensor:
        """Draws the bounds of documents whose lengths are log-normal, with a median of 600 and a sigma of 1."""
        lengths = torch.empty(total).log_normal_(math.log(600), 1.0, generator=torch.Generator().manual_seed(0))
        ends = lengths.ceil().long().cumsum(0)
        return torch.tensor([0, *ends[ends < total].tolist(), total], dtype=torch.int32, device=self.device)

    def _random(self, rows: int, length: int) -> Tensor:
        return torch.randn(rows, length, self.heads, self.head_size, device=self.device, dtype=self.dtype)

    def _floor(self, rows: int, length: int) -> Row:
        per_tensor = move_ms(self._random(rows, length))
        forward, backward = (per_tensor * count for count in FLOOR_TENSORS)
        times = {"forward_ms": forward, "backward_ms": backward, "total_ms": forward + backward}
        return {"kernel": FLOOR, "rows": rows, "length": length, **times}

    def _measure(self, name: str, attend: Attend, rows: int, length: int, *learned: Tensor) -> Row:
        """Times an attention on random q, k and v. `learned` also get gradients."""
        return self._time(name, attend, [self._random(rows, length) for _ in range(3)], *learned)

    def _time(self, name: str, attend: Attend, inputs: list[Tensor], *learned: Tensor) -> Row:
        """Times the forward and the backward pass of `attend(*inputs)`."""
        rows, length = inputs[0].shape[:2]
        inputs = [x.detach().requires_grad_() for x in inputs]
        do = self._random(rows, length)
        passes = forward_and_backward(lambda: attend(*inputs), [*inputs, *learned], do)
        row: Row = {"kernel": name, "rows": rows, "length": length}
        try:
            forward, backward, total = time_passes(passes, self.device)
            row |= {
                "forward_ms": forward.median,
                "backward_ms": backward.median,
                "total_ms": total.median,
                "range_ms": (total.least, total.most),
            }
            if self.device.type == "cuda":
                row["clock_ms"] = clock_ms(passes, self.device)
                extra = _extra_gpu_bytes(passes)
                row |= {"extra_gib": extra / 2**30, "extra_tensors": extra / do.nbytes}
        except torch.OutOfMemoryError:
            row["failure"] = "out of memory"
        except Exception as error:  # The peers' errors have no common type.
            if not name.startswith(PEERS):
                raise
            row |= {"failure": "refused", "reason": str(error)}
            with suppress(Exception):  # it may refuse only the backward pass
                forward, _ = time_passes([lambda: attend(*inputs)], self.device)
                row["forward_ms"] = forward.median
        log.info("%-36s %3d x %-7d %s", name, rows, length, row.get("failure") or f"{row['total_ms']:.3f} ms")
        return row


def _extra_gpu_bytes(passes: Passes) -> int:
    """Measures the most memory that the passes hold at once, beyond their inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for run in passes:
        run()
    return torch.cuda.max_memory_allocated() - before


def _ours(log_decay: Tensor, cu_seqlens: Tensor | None = None) -> Attend:
    return lambda q, k, v: lightning_attention(q, k, v, log_decay, cu_seqlens=cu_seqlens)[0]


def _delta_rule(**options: Any) -> Attend:
    return lambda *inputs: gated_delta_rule(*inputs, **options)[0]


def _has_fla(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("fla") is not None


def _fla_delta_rule(device: torch.device) -> Attend | None:
    if not _has_fla(device):
        return None
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return lambda *inputs: chunk_gated_delta_rule(*inputs, scale=1.0)[0]
