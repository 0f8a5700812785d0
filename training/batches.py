"""Which tokens each rank gets."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ..configs.schema import Config, Data
from ..data.cache import open_corpus
from ..data.corpus import Corpus
from ..data.stream import Batch, TokenStream
from ..kernels.cross_entropy import IGNORE
from .world import World


def open_corpora(data: Data, validate: bool) -> tuple[Corpus, Corpus | None]:
    """The training and validation text. Raw text is tokenised on first use."""
    corpus = open_corpus(
        data.path,
        data.tokenizer,
        text_column=data.text_column,
        subset=data.subset,
        split=data.split,
        max_tokens=data.max_tokens,
        validation_fraction=0.0 if data.validation_path else data.validation_fraction,
    )
    if validate and data.validation_path:
        return corpus, open_corpus(data.validation_path, str(corpus.tokenizer_dir), text_column=data.text_column)
    return corpus, corpus.validation if validate else None


class Loader:
    """A step takes the stream's next tokens, and each rank a run of them. The next step's are read meanwhile."""

    def __init__(self, stream: TokenStream, config: Config, world: World) -> None:
        self.stream, self.train, self.world = stream, config.train, world
        self.tokens_per_step = config.train.batch_size * config.train.seq_len
        self._thread = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Batch]]] = {}

    def batches(self, position: int) -> list[Batch]:
        """This rank's micro-batches of the step that starts at `position`."""
        ready = self._ahead.get(position)
        batches = ready.result() if ready else self._read(position)
        following = position + self.tokens_per_step
        self._ahead = {following: self._thread.submit(self._read, following)}
        return batches

    def _read(self, position: int) -> list[Batch]:
        seq_len, micro, rows = self.train.seq_len, self.train.micro_batch_size or 1, self.train.batch_size // self.world.size
        starts = range(self.world.rank * rows, (self.world.rank + 1) * rows, micro)
        return [pinned(self.stream.batch(position + row * seq_len, micro, seq_len), self.world) for row in starts]


def pinned(batch: Batch, world: World) -> Batch:
    """A copy from pinned memory to the GPU does not block the host."""
    if not world.on_gpu:
        return batch
    with torch.cuda.device(world.device):
        return Batch(*(x.pin_memory() for x in batch))


def validation_batches(corpus: Corpus, config: Config, world: World) -> list[Batch]:
    """This rank's share of rows that are evenly spread over the corpus, and the same for any number of ranks."""
    stream, seq_len = TokenStream(corpus, None), min(config.train.seq_len, corpus.num_tokens)
    count = max(1, min(config.validation.tokens, corpus.num_tokens) // seq_len)
    rows = [stream.batch(row * (corpus.num_tokens // count), 1, seq_len) for row in range(count)]
    filler = rows[0]._replace(labels=torch.full_like(rows[0].labels, IGNORE))
    mine = (rows + [filler] * (-count % world.size))[world.rank :: world.size]
    micro = config.train.micro_batch_size or 1
    return [_join(mine[first : first + micro]) for first in range(0, len(mine), micro)]


def _join(rows: list[Batch]) -> Batch:
    seq_len = rows[0].input_ids.shape[1]
    ends = [row.cu_seqlens[1:] + i * seq_len for i, row in enumerate(rows)]
    input_ids, labels, _ = zip(*rows)
    return Batch(torch.cat(input_ids), torch.cat(labels), torch.cat([rows[0].cu_seqlens[:1], *ends]))
