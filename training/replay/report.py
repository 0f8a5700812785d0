"""Formats what `tnl batch` prints."""

from collections.abc import Iterator
from pathlib import Path

import torch

from ...artifacts.checkpoint.reading import find_checkpoint, steps_with_weights
from ...common.errors import RunError
from ..huggingface.conversion import DTYPES, checkpoint_model, weights_dtype
from ..huggingface.pretrained import find_device, place_model
from ..huggingface.tokenizer import run_tokenizer
from . import BatchOptions
from .past_step import PastStep


def describe_step(run: Path, options: BatchOptions) -> Iterator[str]:
    """Yields a heading and two lines for each passage. After a replay, the passages with the most loss come first."""
    past = PastStep(run, options.step)
    rows = past.rows
    logged = past.metrics["loss"]
    shape = f"{len(rows):,} x {rows[0].labels.shape[1]:,} tokens"
    yield f"Step {options.step:,}: {shape}, with a loss of {'nan' if logged is None else f'{logged:.4f}'}"

    passages = [passage for row in range(len(rows)) for passage in past.passages(row)]
    targets = torch.cat([row.labels >= 0 for row in rows])
    losses = None
    if options.replay:
        weights_step, losses = _replay(run, past, options)
        whose = "which gave that loss" if weights_step == options.step - 1 else "the nearest that were kept before it"
        yield f"Replayed on the weights of step {weights_step:,}, {whose}: {losses.sum() / targets.sum():.4f}"
        passages.sort(key=lambda passage: -float(losses[passage.row, passage.columns].sum()))

    tokenizer = run_tokenizer(run)
    for row, columns, source, document in passages:
        facts = [f"row {row}", source, *([] if document is None else [f"document {document}"])]
        facts.append(f"{columns.stop - columns.start:,} tokens")
        if losses is not None and (count := targets[row, columns].sum()):
            facts.append(f"loss {losses[row, columns].sum() / count:.3f}")
        text = tokenizer.decode(rows[row].input_ids[0, columns])
        is_cut = 0 < options.characters < len(text)
        yield f"\n{', '.join(facts)}\n  {text[: options.characters or None]!r}{'...' if is_cut else ''}"


def _replay(run: Path, past: PastStep, options: BatchOptions) -> tuple[int, torch.Tensor]:
    """Returns the step of the last weights that were kept before this one, and each token's loss on them."""
    earlier = [step for step in steps_with_weights(run) if step < options.step]
    if not earlier:
        raise RunError(
            f"{run} has kept no weights from before step {options.step}. Leave out replay, or train again with "
            f"checkpoint.keep_steps=[{max(1, options.step - 1)}]."
        )
    dtype = DTYPES[weights_dtype(past.config.train.precision)]
    model = place_model(checkpoint_model(find_checkpoint(run, earlier[-1]), dtype), find_device(options.device))
    return earlier[-1], torch.stack([past.losses(model, row) for row in past.rows])
