"""Captures a micro-batch's forward and backward pass as a CUDA graph, which the CPU launches with one call."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.sampling.stream import Batch
from ...kernels.gpu import next_power_of_2
from ..zero import Zero
from .passes import LossWeights, Passes

MIN_CU_SEQLENS = 32  # A graph's `cu_seqlens` is padded to at least this length.


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch  # The graph reads its batch and its loss weights from these static tensors.
    weights: LossWeights
    loss: Tensor  # The graph writes its loss here.


class GraphedPasses:
    """Captures `Passes.backward` once and replays it. A replay launches the same kernels and is bit-identical.

    There is one graph at a time. It is captured again when the batch changes shape, or has more documents than the
    graph's `cu_seqlens` can hold. A batch with fewer is padded with empty documents.
    """

    def __init__(self, passes: Passes, zero: Zero, device: torch.device, packed: bool) -> None:
        self._passes = passes
        self._zero = zero
        self._device = device
        self._packed = packed
        self._capture: _Capture | None = None
        self.bytes = 0  # the peak memory of a replay, which PyTorch's counters do not see

    def backward(self, batch: Batch, weights: LossWeights, is_last: bool = False) -> Tensor:
        """Does the work of `Passes.backward`. The next call overwrites the loss that it returns."""
        if not self._packed:
            batch = batch._replace(cu_seqlens=batch.cu_seqlens[:1])  # Unpacked rows do not use it.
        capture = self._capture
        if capture is None or not _fits(batch, capture):
            del capture
            loss = self._run_and_capture(batch, weights)
            if is_last:
                self._zero.reduce_now()
            return loss
        _copy(batch, capture.inputs)
        for captured, weight in zip(capture.weights, weights):
            captured.fill_(weight)
        capture.graph.replay()
        if is_last:
            self._zero.reduce_during_replay()
        return capture.loss

    def close(self) -> None:
        self._capture = None

    def _run_and_capture(self, batch: Batch, weights: LossWeights) -> Tensor:
        """Runs the batch eagerly, which compiles its kernels, and then captures the graph, which executes nothing.

        Any replay may be a step's last pass, so the graph is captured as one. The eager pass reduces no gradients.
        """
        self.close()
        torch.cuda.empty_cache()  # This frees the old graph's memory.
        room = max(MIN_CU_SEQLENS, next_power_of_2(2 * len(batch.cu_seqlens)))  # Spare room makes recapturing rare.
        shaped = batch._replace(cu_seqlens=batch.cu_seqlens.new_empty(room))
        inputs = Batch(*(torch.empty_like(x, device=self._device) for x in shaped))
        _copy(batch, inputs)
        factors = LossWeights(*(torch.full((), weight, device=self._device) for weight in weights))
        loss = self._passes.backward(inputs, factors)

        graph = torch.cuda.CUDAGraph()
        torch.cuda.reset_peak_memory_stats(self._device)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # the loader's thread pins memory meanwhile
            captured_loss = self._passes.backward(inputs, factors, is_last=True)
        self.bytes = torch.cuda.max_memory_allocated(self._device) - torch.cuda.memory_allocated(self._device)
        self._capture = _Capture(graph, inputs, factors, captured_loss)
        return loss


def _fits(batch: Batch, capture: _Capture) -> bool:
    same_rows = batch.input_ids.shape == capture.inputs.input_ids.shape
    return same_rows and len(batch.cu_seqlens) <= len(capture.inputs.cu_seqlens)


def _copy(batch: Batch, inputs: Batch) -> None:
    """Copies a batch to the graph's inputs without making the CPU wait."""
    room = len(inputs.cu_seqlens) - len(batch.cu_seqlens)
    bounds = F.pad(batch.cu_seqlens, (0, room), value=batch.input_ids.numel()).pin_memory()
    for source, target in zip(batch._replace(cu_seqlens=bounds), inputs):
        target.copy_(source, non_blocking=True)
