"""Each rank's micro-batches of a training step."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ...configs.schema import Train
from ...data.sampling.rows import ShuffledRows
from ...data.sampling.stream import Batch, Stream
from ..schedule import sequence_length
from ..world import Place
from .origin import Origin


class Loader:
    """Gives a step the stream's next tokens, and each data rank a run of them. The next step's are read meanwhile."""

    def __init__(
        self,
        stream: Stream,
        train: Train,
        place: Place,
        shuffle_rows: int = 0,
        seed: int = 0,
        origin: Origin | None = None,
    ) -> None:
        self._origin = origin or Origin()
        self.stream = stream
        self.tokens_per_step = train.batch_size * train.seq_len
        self._rows = ShuffledRows(stream, train.seq_len, shuffle_rows, seed) if shuffle_rows else stream
        self._train = train
        self._place = place
        self._thread = ThreadPoolExecutor(1)
        self._ahead: dict[tuple[int, int], Future[list[Batch]]] = {}

    def batches(self, step: int, position: int) -> list[Batch]:
        """This rank's micro-batches of the step that follows `position` tokens of training."""
        ready = self._ahead.get((step, position))
        batches = ready.result() if ready else self._read(step, position)
        following = (step + 1, position + self.tokens_per_step)
        self._ahead = {following: self._thread.submit(self._read, *following)}
        return batches

    def row_starts(self, step: int, position: int) -> range:
        """Where in the stream each row of those micro-batches starts."""
        share = self.tokens_per_step // self._place.data_ranks
        first = self._origin.position(position) + self._place.data_rank * share
        return range(first, first + share, sequence_length(step, self._train))

    def row(self, start: int, seq_len: int) -> Batch:
        """The row at one of those starts."""
        return self._rows.batch(start, 1, seq_len)

    def _read(self, step: int, position: int) -> list[Batch]:
        seq_len = sequence_length(step, self._train)
        rows = self._micro_batch_rows(seq_len)
        starts = self.row_starts(step, position)[::rows]
        return [pin(self._rows.batch(start, rows, seq_len), self._place.device) for start in starts]

    def _micro_batch_rows(self, seq_len: int) -> int:
        """The rows of a micro-batch. In a length warm-up, a full row gives way to as many as take its memory."""
        train = self._train
        shorter_by = train.seq_len // seq_len
        held = train.segment_len or train.seq_len  # the tokens of a full row whose activations exist at once
        divisors = [n for n in range(1, shorter_by + 1) if shorter_by % n == 0]
        return (train.micro_batch_size or 1) * max(n for n in divisors if n * min(seq_len, held) <= held)


def pin(batch: Batch, device: torch.device) -> Batch:
    """Puts a batch for a GPU in pinned memory, from which a copy does not make the host wait."""
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):
        return Batch(*(x.pin_memory() for x in batch))
