"""Runs a micro-batch's forward and backward passes: whole, with sequence parallelism, or one segment at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...data.sampling.stream import Batch
from ...kernels.dense.cross_entropy import token_losses
from ...kernels.lightning.split import Split
from ...kernels.tails import rank_columns
from ...model.decoding.cache import TnlCache
from ...model.mixer import State
from ..objectives.base import Head, MicroBatch
from ..world import MeshPosition
from ..zero import Zero
from .slices import Slice, cut

Carry = list[State]  # each layer's recurrent state for each row, at a boundary between segments


class LossWeights(NamedTuple):
    """The factors on a micro-batch's losses in gradient accumulation. Both are 1 / n for n equal micro-batches."""

    targets: Any  # scales the cross-entropy by the number of targets, and is a float or a scalar tensor
    tokens: Any  # scales the auxiliary loss and the layers' metrics by the number of tokens


class Passes:
    """Runs the passes of micro-batches, and sums their metrics. In a batch, a *column* is a position in the sequence.

    Args:
        packed: whether attention stops at the boundaries between the documents of a row.
        segment_len: a longer row is processed in segments of this length, which bounds the activation memory.
    """

    def __init__(self, zero: Zero, mesh: MeshPosition, packed: bool, segment_len: int | None) -> None:
        self._zero = zero
        self._mesh = mesh
        self._packed = packed
        self._segment_len = segment_len
        self.marks_padding = False  # whether the model is told which tokens only fill up a row
        self._objective_metrics: dict[str, Tensor] = {}  # of the latest forward pass
        self._metric_sums: dict[str, Tensor] = {}  # updated in place, so that a CUDA graph can replay the updates
        self._count_sums: dict[int, Tensor] = {}  # the layers' `Auxiliary.counts`, updated in the same way

    def backward(self, batch: Batch, weights: LossWeights, is_last: bool = False) -> Tensor:
        """Runs the forward and the backward pass, and returns this rank's part of the weighted cross-entropy.

        `is_last` says that the update follows, so each gradient can be sent to the other ranks once it is complete.
        """
        if self._is_segmented(batch):
            return self._backward_in_segments(batch, weights, is_last)
        output, columns = self._forward(batch)
        loss, objective = self._weighted(output, batch, columns, weights)
        if is_last:
            self._zero.reduce_during_backward()
        self._zero.backward(objective)
        return loss

    def take_metrics(self) -> tuple[list[str], Tensor | None]:
        """Returns the names and this rank's weighted sums of the layers' metrics since the last call, if any."""
        if not self._metric_sums:
            return [], None
        sums = torch.stack(list(self._metric_sums.values()))
        torch._foreach_zero_(list(self._metric_sums.values()))
        return list(self._metric_sums), sums

    def take_counts(self) -> dict[int, Tensor]:
        """Returns this rank's sums of each layer's `Auxiliary.counts` since the last call."""
        sums = {layer: x.clone() for layer, x in self._count_sums.items()}
        if sums:
            torch._foreach_zero_(list(self._count_sums.values()))
        return sums

    def losses(self, batch: Batch) -> Iterator[tuple[Tensor, range]]:
        """Yields the mean cross-entropy of each range of columns that this rank handles."""
        if not self._is_segmented(batch):
            output, columns = self._forward(batch)
            yield output.loss, columns
            return
        carry = self._empty_carry(batch)
        for columns in self._segments(batch):
            output, carry = self._segment(self._cut(batch, columns), carry, with_loss=True)
            yield output.loss, columns

    def token_losses(self, batch: Batch) -> Tensor:
        """Returns the loss at each input of this rank's columns, and NaN at the others."""
        model = self._zero.model
        targets: list[Tensor] = []
        parts: list[Tensor] = []

        def note_targets(_model: Any, _arguments: Any, options: dict[str, Any]) -> None:
            targets.append(options["targets"])

        def note_losses(_body: Any, _arguments: Any, output: Any) -> None:  # ZeRO-3 still has the head gathered.
            x = output.last_hidden_state.flatten(0, 1)
            parts.append(token_losses(x, model.lm_head.weight, targets.pop().flatten(), model.config.backend))

        losses = torch.full(batch.labels.shape, torch.nan, device=self._mesh.device)
        with (
            model.register_forward_pre_hook(note_targets, with_kwargs=True),
            model.model.register_forward_hook(note_losses),
        ):
            for _, columns in self.losses(batch):
                losses[:, columns.start : columns.stop] = parts.pop().view(len(losses), -1)
        return losses

    def _forward(self, batch: Batch) -> tuple[Any, range]:
        """Returns the model's output for this rank's columns, which are all of them without sequence parallelism."""
        seq_len = batch.labels.shape[1]
        rank, ranks = self._mesh.sequence_rank, self._mesh.sequence_ranks
        columns = rank_columns(seq_len, rank, ranks)
        if ranks > 1:
            part = self._cut(batch, columns)
            split = Split(self._zero.sequence_group.group_name, part.edges, length=seq_len, before=part.before)
            layout = part.layout._replace(split=split)
            output = self._with_loss(MicroBatch(part.input_ids, part.targets, None, layout), layout=layout)
        else:
            input_ids, targets, cu_seqlens = (x.to(self._mesh.device, non_blocking=True) for x in batch)
            tokens = MicroBatch(input_ids, targets, cu_seqlens if self._packed else None)
            padding = {"is_padding": _padding(targets).flatten()} if self.marks_padding else {}
            output = self._with_loss(tokens, cu_seqlens=tokens.cu_seqlens, **padding)
        return output, columns

    def _with_loss(self, tokens: MicroBatch, **options: Any) -> Any:
        """Returns the model's output. Its loss is the objective's in training, and otherwise the cross-entropy."""
        model: Any = self._zero.model

        def objective_loss(hidden: Tensor) -> Tensor:
            loss, self._objective_metrics = model.objective(hidden, Head(model.lm_head.weight, model.head_loss), tokens)
            return loss

        def held_out_loss(hidden: Tensor) -> Tensor:
            losses = token_losses(hidden, model.lm_head.weight, tokens.targets.flatten(), model.config.backend)
            return losses.sum() / (tokens.targets >= 0).sum().clamp(min=1)

        def run_objective() -> Any:
            loss, self._objective_metrics = model.objective.run(model, tokens)
            return CausalLMOutputWithPast(loss)

        if model.training and model.objective.runs_model:
            return self._zero.forward_as(run_objective)
        loss_of = objective_loss if model.training else held_out_loss
        return self._zero.forward(tokens.input_ids, targets=tokens.targets, loss_of=loss_of, **options)

    def _weighted(self, output: Any, batch: Batch, columns: range, weights: LossWeights) -> tuple[Tensor, Tensor]:
        """Returns the weighted loss to log, and that plus the auxiliary loss to backpropagate. It sums the metrics."""
        by_targets = weights.targets * _fraction_of_targets(batch, columns)
        loss = output.loss * by_targets
        metrics, self._objective_metrics = self._objective_metrics, {}  # They would keep the pass's graph alive.
        self._add_metrics({f"objective/{name}": x for name, x in metrics.items()}, by_targets)
        if "metrics" not in output:
            return loss.detach(), loss
        for layer, counts in (output.counts or {}).items():
            if layer not in self._count_sums:
                self._count_sums[layer] = torch.zeros_like(counts)
            self._count_sums[layer] += counts
        by_tokens = weights.tokens * (len(columns) / batch.labels.shape[1])
        self._add_metrics(
            ({} if output.aux_loss is None else {"aux_loss": output.aux_loss}) | output.metrics, by_tokens
        )
        return loss.detach(), loss if output.aux_loss is None else loss + output.aux_loss * by_tokens

    def _add_metrics(self, metrics: dict[str, Tensor], weight: Any) -> None:
        for name, value in metrics.items():
            if name not in self._metric_sums:
                self._metric_sums[name] = torch.zeros((), device=self._mesh.device)
            self._metric_sums[name] += value.detach().float() * weight

    def _backward_in_segments(self, batch: Batch, weights: LossWeights, is_last: bool) -> Tensor:
        """Computes the state that enters each segment, and then backpropagates through the segments in reverse.

        This is exact: a segment affects later losses only through its final states, which `later_losses` accounts for.
        """
        segments = self._segments(batch)
        carries = [self._empty_carry(batch)]
        with torch.no_grad():
            for columns in segments[:-1]:
                carries.append(self._segment(self._cut(batch, columns), carries[-1], with_loss=False)[1])

        total = torch.zeros((), device=self._mesh.device)
        gradients: list[Tensor | None] = []  # of the states that enter the following segment
        for columns in reversed(segments):
            incoming = [tuple(x.requires_grad_(x.is_floating_point()) for x in state) for state in carries.pop()]
            output, outgoing = self._segment(self._cut(batch, columns), incoming, with_loss=True)
            loss, objective = self._weighted(output, batch, columns, weights)
            del output  # it holds a state for every document of the segment
            if is_last and columns.start == 0:
                self._zero.reduce_during_backward()
            self._zero.backward(objective + later_losses(outgoing, gradients))
            gradients = [x.grad for state in incoming for x in state]
            total += loss
        return total

    def _segment(self, part: Slice, carry: Carry, with_loss: bool) -> tuple[Any, Carry]:
        """Runs one segment from the states that enter it. Returns the model's output and the states that leave."""
        blocks = self._zero.model.model.layers
        cache = TnlCache()
        cache.states = [block.enter_slice(state, part.layout) for block, state in zip(blocks, carry)]
        options = {"layout": part.layout, "past_key_values": cache}
        if with_loss:
            output = self._with_loss(MicroBatch(part.input_ids, part.targets, None), **options)
        else:
            output = self._zero.forward(part.input_ids, logits_to_keep=1, **options)
        return output, [block.leave_slice(state, part.layout) for block, state in zip(blocks, cache.states)]

    def _empty_carry(self, batch: Batch) -> Carry:
        rows = len(batch.labels)
        return [block.empty_state(rows, self._mesh.device) for block in self._zero.model.model.layers]

    def _is_segmented(self, batch: Batch) -> bool:
        return self._segment_len is not None and batch.labels.shape[1] > self._segment_len

    def _segments(self, batch: Batch) -> list[range]:
        seq_len = batch.labels.shape[1]
        size = self._segment_len or seq_len
        return [range(start, min(start + size, seq_len)) for start in range(0, seq_len, size)]

    def _cut(self, batch: Batch, columns: range) -> Slice:
        part = cut(batch, columns.start, columns.stop, self._packed, self._mesh.device)
        if not self.marks_padding:
            return part
        is_padding = _padding(batch.labels)[:, columns.start : columns.stop].flatten()
        return part._replace(
            layout=part.layout._replace(is_padding=is_padding.to(self._mesh.device, non_blocking=True))
        )


def _padding(labels: Tensor) -> Tensor:
    """Marks the tokens after each row's last target."""
    return (labels >= 0).flip(1).cumsum(1).flip(1) == 0


def _fraction_of_targets(batch: Batch, columns: range) -> float:
    if len(columns) == batch.labels.shape[1]:  # in a CUDA graph, the CPU could not read the labels
        return 1.0
    is_target = batch.labels >= 0
    return int(is_target[:, columns.start : columns.stop].sum()) / max(1, int(is_target.sum()))


def later_losses(outgoing: Carry, gradients: list[Any]) -> Tensor | float:
    """Returns `<S_out, dS>` over all layers, whose gradient equals that of the later segments' losses, if any."""
    states = (x for state in outgoing for x in state)
    return sum((x * gradient).sum() for x, gradient in zip(states, gradients) if gradient is not None)
