"""Metrics that help to explain a loss spike: per-layer norms, the largest recurrent state and per-source losses.

They come from separate, uncompiled forward passes, so they do not change the training steps.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...data.sampling.stream import Batch
from ..feeding.dataset import TrainingDataset
from ..step.engine import Engine

STATE_TOKENS = 4096  # The recurrent state is inspected after at most this many tokens of a document.

Metrics = dict[str, Any]


def batch_diagnostics(engine: Engine, dataset: TrainingDataset, batch: Batch, row_starts: Sequence[int]) -> Metrics:
    """Measures one micro-batch per rank before its step. `row_starts` holds its rows' stream positions."""
    with _residual_squares(engine) as squares:
        losses = engine.token_losses(batch)
    *sums, count = engine.world.sum(squares).tolist()
    metrics: Metrics = {"activation_rms": {str(layer): math.sqrt(total / count) for layer, total in enumerate(sums)}}
    metrics["largest_state"] = _largest_states(engine, batch)
    if engine.config.data.sources:
        metrics |= _loss_by_source(engine, dataset, batch, row_starts, losses.cpu())
    return metrics


def norms_by_layer(norms: dict[str, tuple[float, float]]) -> Metrics:
    """Combines each parameter's (weight norm, gradient norm), given by name, into per-layer metrics."""
    layers: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for name, pair in norms.items():
        parts = name.removeprefix("model.").split(".")
        layers[parts[1] if parts[0] == "layers" else parts[0]].append(pair)
    return {
        "layer_weight_norm": {layer: math.hypot(*(weight for weight, _ in pairs)) for layer, pairs in layers.items()},
        "layer_grad_norm": {layer: math.hypot(*(grad for _, grad in pairs)) for layer, pairs in layers.items()},
    }


@contextmanager
def _residual_squares(engine: Engine) -> Iterator[Tensor]:
    """Yields a tensor that accumulates each block's sum of squared outputs. Its last entry counts the elements."""
    blocks = engine.model.model.layers
    squares = torch.zeros(len(blocks) + 1, dtype=torch.float64, device=engine.world.device)

    def accumulate(layer: int, _block: Any, _inputs: Any, output: tuple[Tensor, Any]) -> None:
        squares[layer] += torch.linalg.vector_norm(output[0], dtype=torch.float32).double().square()
        squares[-1] += output[0].numel() if layer == 0 else 0

    with ExitStack() as hooks:
        for layer, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(partial(accumulate, layer)))
        yield squares


def _largest_states(engine: Engine, batch: Batch) -> dict[str, float]:
    """Returns the largest absolute value in each mixer's state at the end of this rank's longest document."""
    config = engine.config
    seq_len = batch.input_ids.shape[1]
    edges = batch.cu_seqlens if config.data.reset_documents else torch.tensor([0, seq_len])
    longest = int(edges.diff().argmax())
    most = min(STATE_TOKENS, config.train.segment_len or seq_len)
    document = batch.input_ids.flatten()[edges[longest] : edges[longest + 1]][:most]
    largest = {}
    for layer, (block, state) in enumerate(zip(engine.model.model.layers, engine.last_states(document))):
        if values := [x.abs().max() for x in block.parts_of(state).mixer or () if x.is_floating_point() and x.numel()]:
            largest[str(layer)] = float(max(values))
    return largest


def _loss_by_source(
    engine: Engine, dataset: TrainingDataset, batch: Batch, row_starts: Sequence[int], losses: Tensor
) -> Metrics:
    names = dataset.source_names
    sources = torch.zeros_like(batch.labels)  # This gets the source index of each input token.
    for row, start in zip(sources, row_starts):
        column = 0
        for piece in dataset.row_pieces(start, len(row)):
            row[column : column + piece.end - piece.start] = names.index(piece.source)
            column += piece.end - piece.start
    counted = (batch.labels >= 0) & ~losses.isnan()
    sums = torch.zeros(2, len(names), dtype=torch.float64)  # The rows sum the losses and count the targets.
    sums[0].index_add_(0, sources[counted], losses.double()[counted])
    sums[1] = sources[counted].bincount(minlength=len(names))
    totals, counts = engine.world.sum(sums.to(engine.world.device)).tolist()
    return {f"loss/{name}": total / count for name, total, count in zip(names, totals, counts) if count}
