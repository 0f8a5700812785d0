"""Loads each rank's micro-batches for a training step."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ...configs.schema import Train
from ...data.sampling.stream import Batch, Stream
from ..schedule import sequence_length
from ..world import MeshPosition
from .order import NO_OFFSET, DataOffset


class Loader:
    """Splits a step's tokens contiguously between the data ranks, and prefetches the next step's in a thread."""

    def __init__(self, rows: Stream, train: Train, mesh: MeshPosition, offset: DataOffset = NO_OFFSET) -> None:
        self.tokens_per_step = train.batch_size * train.seq_len
        self._rows = rows
        self._offset = offset
        self._train = train
        self._mesh = mesh
        self._thread = ThreadPoolExecutor(1)
        self._prefetched: dict[tuple[int, int], Future[list[Batch]]] = {}

    def batches(self, step: int, position: int) -> list[Batch]:
        """Returns this rank's micro-batches for the step that follows `position` tokens of training."""
        ready = self._prefetched.get((step, position))
        batches = ready.result() if ready else self._read(step, position)
        following = (step + 1, position + self.tokens_per_step)
        self._prefetched = {following: self._thread.submit(self._read, *following)}
        return batches

    def row_starts(self, step: int, position: int) -> range:
        """Returns the stream position of each row that this rank trains on in a step."""
        per_rank = self.tokens_per_step // self._mesh.data_ranks
        first = self._offset.position(position) + self._mesh.data_rank * per_rank
        return range(first, first + per_rank, sequence_length(step, self._train))

    def _read(self, step: int, position: int) -> list[Batch]:
        seq_len = sequence_length(step, self._train)
        rows = self._micro_batch_rows(seq_len)
        starts = self.row_starts(step, position)[::rows]
        return [pin(self._rows.batch(start, rows, seq_len), self._mesh.device) for start in starts]

    def _micro_batch_rows(self, seq_len: int) -> int:
        """Returns the micro-batch size, which grows during a length warmup as far as the same memory allows."""
        train = self._train
        shorter_by = train.seq_len // seq_len
        held = train.segment_len or train.seq_len  # Activations exist for this many tokens of a row at once.
        divisors = [n for n in range(1, shorter_by + 1) if shorter_by % n == 0]
        return (train.micro_batch_size or 1) * max(n for n in divisors if n * min(seq_len, held) <= held)


def pin(batch: Batch, device: torch.device) -> Batch:
    """Moves a batch that is bound for a GPU to pinned memory, so that its copy is asynchronous."""
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):
        return Batch(*(x.pin_memory() for x in batch))
