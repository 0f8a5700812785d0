"""Finds the rows that a step of a run trained on, where they came from, and their loss."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from ...artifacts.checkpoint import folder as files
from ...artifacts.run_files import CONFIG, METRICS, TOKENIZER, read_branch, read_metrics
from ...common.errors import RunError
from ...configs.load import from_values
from ...configs.schema import Config, with_defaults
from ...data.sampling.stream import Batch
from ...kernels.dense.cross_entropy import token_losses
from ..feeding.dataset import TrainingDataset, splits_long_conversations
from ..feeding.loader import Loader
from ..feeding.order import NO_OFFSET, DataOffset, new_offset
from ..feeding.text import TokenSource, open_text
from ..start.finding import Start
from ..start.inheriting import with_paths_found
from ..world import MeshPosition


class Passage(NamedTuple):
    """The part of one document that a row holds."""

    row: int
    columns: slice
    source: str
    document: int | None  # the document's number in the source's corpus


class PastStep:
    """A step that the run has taken, read again from the run's text."""

    def __init__(self, run: Path, step: int) -> None:
        self.metrics = _metrics_of(run, step)
        branch_offset = _branch_offset(run, step)
        self.config, saved = _settings_of(run, step)
        fingerprint = saved.corpus if saved else None
        mixture = open_text(self.config.data, validating=False, trained_on=fingerprint).mixture
        if fingerprint not in (None, mixture.fingerprint):
            raise RunError(f"The text of {run} has changed since it trained. Restore it to see that step.")
        offset = branch_offset or (DataOffset(**saved.origin) if saved else _unsaved_offset(run, self.config, mixture))
        self._dataset = TrainingDataset(mixture, self.config, offset, splits_long_conversations(saved))

        train = replace(self.config.train, micro_batch_size=1)
        alone = MeshPosition(data_rank=0, data_ranks=1, sequence_rank=0, sequence_ranks=1, device=torch.device("cpu"))
        loader = Loader(self._dataset.rows, train, alone, offset)
        before = self.metrics["tokens"] - loader.tokens_per_step
        if before != (_metrics_of(run, step - 1)["tokens"] if step > 1 else 0):
            raise RunError(
                f"Step {step} had another batch than the checkpoints that are left, so its rows are unknown."
            )
        self._row_starts = loader.row_starts(step, before)
        self.rows = [self._dataset.rows.batch(start, 1, self._row_starts.step) for start in self._row_starts]

    def passages(self, row: int) -> Iterator[Passage]:
        """Yields a row's passages in order. Padding belongs to none of them."""
        pieces = self._dataset.row_pieces(self._row_starts[row], self._row_starts.step)
        if not pieces:
            yield Passage(row, slice(0, self._row_starts.step), "recall", document=None)
        column = 0
        for source, start, end in pieces:
            if (corpus := self._dataset.corpora.get(source)) is None:  # This is a synthetic fact.
                yield Passage(row, slice(column, column + end - start), source, document=None)
                column += end - start
                continue
            while start < end:
                length = min(corpus.to_boundary(start + 1) + 1 if start + 1 < end else 1, end - start)
                yield Passage(row, slice(column, column + length), source, corpus.document_at(start))
                column += length
                start += length

    @torch.no_grad()
    def losses(self, model: Any, row: Batch) -> torch.Tensor:
        """Returns the loss at each input of a row, which is 0 where it has no target."""
        input_ids, labels, cu_seqlens = (x.to(model.device) for x in row)
        packed = cu_seqlens if self.config.data.reset_documents else None
        hidden = model.model(input_ids, cu_seqlens=packed, use_cache=False).last_hidden_state
        return token_losses(hidden[0], model.lm_head.weight, labels[0]).cpu()


def _metrics_of(run: Path, step: int) -> dict[str, Any]:
    if not (run / METRICS).is_file():
        raise RunError(f"{run} has no {METRICS}. Name a run folder.")
    lines = {line["step"]: line for line in read_metrics(run)}
    if step not in lines:
        raise RunError(f"{run} has logged no step {step}. Its last is {max(lines, default=0)}.")
    return lines[step]


def _branch_offset(run: Path, step: int) -> DataOffset | None:
    branch = read_branch(run)
    if branch and step <= branch.step:
        raise RunError(f"Up to step {branch.step}, this branch's steps are its parent's. Set run={branch.parent}.")
    return DataOffset(**branch.origin) if branch else None


def _unsaved_offset(run: Path, config: Config, mixture: TokenSource) -> DataOffset:
    """Returns the order of a run that has no checkpoint. Releases without `data.shuffle` shuffled only documents."""
    has_key = "shuffle" in yaml.safe_load((run / CONFIG).read_bytes())["data"]
    return new_offset(config, mixture) if has_key else NO_OFFSET


def _settings_of(run: Path, step: int) -> tuple[Config, files.Manifest | None]:
    """Returns the config and the manifest of the first checkpoint from that step on, or else the latest."""
    steps = files.saved_steps(run)
    following = next((saved for saved in steps if saved >= step), None)
    saved = files.read_manifest(files.folder_of(run, following)) if following else files.latest_manifest(run)
    values = saved.config if saved and following else with_defaults(yaml.safe_load((run / CONFIG).read_bytes()))
    config = from_values(with_paths_found(values, Start(run.absolute(), saved)) if saved else values)
    config.data.tokenizer = str((run / TOKENIZER).absolute())  # The run's own copy needs no hub.
    return config, saved
