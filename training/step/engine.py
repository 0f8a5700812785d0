"""Builds a model for training, and takes its optimizer steps."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from ...configs.schema import Config, recompute_levels
from ...data.sampling.stream import Batch
from ...model.configuration import TnlConfig
from ...model.decoding.generation import CACHE
from ...model.mixer import State
from ..hardware import DTYPES, GIB, configure_allocator, take_peak_memory_gib
from ..objectives.registry import find_objective
from ..world import World
from ..zero import Replicas, Zero, build_model
from .compiling import Compiler
from .counts import LayerCounts
from .flops import FlopsByLength
from .fusing import use_fp8, use_fused
from .graph import GraphedPasses
from .passes import LossWeights, Passes


class StepResult(NamedTuple):
    loss: float  # the mean over all ranks
    grad_norm: float  # before clipping
    skipped: bool  # the gradient was not finite, and nothing changed


class Engine:
    """Combines the model, its objective and its sharded optimizer, from a config that `plan.resolve` has resolved.

    Args:
        weights: the initial weights, by default random ones.
    """

    def __init__(self, config: Config, world: World, weights: Mapping[str, Tensor] | None = None) -> None:
        train = config.train
        self.config = config
        self.world = world
        self.mesh = world.mesh(config.parallel.sequence)
        self.dtype = DTYPES[train.precision]
        self._packed = config.data.reset_documents

        configure_allocator(world.device, train.memory_limit_gib)
        torch.manual_seed(config.run.seed)
        replicas = Replicas.if_any(world, config.parallel)
        model_config = TnlConfig(**asdict(config.model))
        self.model = build_model(model_config, world, config.parallel, replicas, weights)
        self.model.set_recompute(recompute_levels(train.recompute, config.model.num_hidden_layers))
        # As a submodule, the objective has its weights trained, sharded and saved with the model's.
        self.objective = self.model.objective = find_objective(config.objective.kind)(config)
        self.objective.place(world.device, self.dtype)
        self.objective.attach(self.model)
        self.norms: dict[str, tuple[float, float]] | None = None
        self.saturated: int | None = None  # how many gradient values overflowed FP8 in the last step, on all ranks
        self.metrics: dict[str, float] = {}  # what the objective and the layers reported in the last step
        self._fp8 = None
        self.before_passes: Callable[[], None] = lambda: None  # `RankTimer` sets these two hooks to time a step.
        self.after_passes: Callable[[], None] = lambda: None
        if train.fused or train.precision == "fp8":
            Compiler.prepare(self.model, train, self._packed)
        elif train.compile:
            Compiler.compile(self.model, train, self._packed)
        if train.fused:  # An FP8 run validates on these.
            use_fused(self.model, self.dtype, compile_layers=bool(train.compile))
        if train.precision == "fp8":
            self._fp8 = use_fp8(self.model, self.dtype, compile_layers=bool(train.compile))

        self.zero = Zero(self.model, train, config.optimizer, config.parallel, world, replicas)
        self.objective.connect(world, self.zero.sharing_group)
        self._passes = Passes(self.zero, self.mesh, packed=self._packed, segment_len=train.segment_len)
        self._graph = GraphedPasses(self._passes, self.zero, world.device, self._packed) if train.cuda_graph else None
        self._counts = LayerCounts(self.model, world)
        self._flops = FlopsByLength(self.model)

    def step(self, batches: Sequence[Batch], lr: float, masked: bool = False, with_norms: bool = False) -> StepResult:
        """Takes one optimizer step on this rank's micro-batches. The GPU may still be running it on return.

        Args:
            masked: whether micro-batches may have different numbers of targets. All ranks must pass the same value.
            with_norms: whether to store the norm of each weight and of its gradient in `self.norms`.
        """
        loss = self.accumulate(batches, ends_step=True, masked=masked).to("cpu", non_blocking=True)
        saturated = self._take_saturated().to("cpu", non_blocking=True) if self._fp8 else None
        names, sums = self._passes.take_metrics()
        sums = None if sums is None else self.world.sum(sums).to("cpu", non_blocking=True)
        self._counts.gather(self._passes.take_counts())
        with record_function("update"):  # Reading the gradients' norm also waits for those copies.
            grad_norm, self.norms = self.zero.update_with_norms(lr) if with_norms else (self.zero.update(lr), None)
        self.saturated = None if saturated is None else int(saturated)
        self.metrics = {} if sums is None else dict(zip(names, (sums / self.mesh.data_ranks).tolist()))
        skipped = not math.isfinite(grad_norm)
        self.metrics |= self._counts.end_step(skipped)
        return StepResult(loss.item(), grad_norm, skipped)

    def accumulate(self, batches: Sequence[Batch], ends_step: bool = False, masked: bool = False) -> Tensor:
        """Runs the forward and backward passes, and returns the mean loss of all ranks' targets.

        With `ends_step`, the last pass also reduces the gradients between ranks, so no pass may follow it before the
        optimizer step. Unless `masked`, the CPU never waits for the GPU here.
        """
        self.before_passes()
        self._passes.marks_padding = masked and bool(self.config.model.experts)
        weights = self._target_weights(batches) if masked else [1 / len(batches)] * len(batches)
        total = torch.zeros((), device=self.world.device)
        forward_and_backward = self._graph.backward if self._graph else self._passes.backward
        for number, (batch, weight) in enumerate(zip(batches, weights), start=1):
            with record_function(f"micro-batch {number}"):
                loss_weights = LossWeights(targets=weight, tokens=1 / len(batches))
                total += forward_and_backward(batch, loss_weights, is_last=ends_step and number == len(batches))
        self.after_passes()
        self.zero.wait_for_gradients()  # Collectives of two process groups must not be in flight at once.
        return self.world.sum(total) / self.mesh.data_ranks

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Disables gradients and `torch.compile`, since evaluation is too short to repay a compilation."""
        with torch.no_grad(), self.zero.evaluating(), torch.compiler.set_stance("force_eager"):
            yield

    def evaluate(self, batches: Sequence[Batch]) -> float:
        """Returns the mean cross-entropy of all ranks' targets. Every rank must pass equally many batches."""
        sums = torch.zeros(2, dtype=torch.float64, device=self.world.device)  # the summed loss, and the target count
        with self.evaluating():
            for batch in batches:
                for loss, columns in self._passes.losses(batch):
                    count = int((batch.labels[:, columns.start : columns.stop] >= 0).sum())
                    sums[0] += loss.double() * count
                    sums[1] += count
        total, counted = self.world.sum(sums).tolist()
        return total / counted

    def accuracy(self, batches: Sequence[Batch]) -> float:
        """Returns the fraction of all ranks' targets that the model predicts. Each row counts as one document."""
        device = self.world.device
        counts = torch.zeros(2, dtype=torch.int64, device=device)  # the correct predictions, and all targets
        with self.evaluating():
            for batch in batches:
                labels = batch.labels.to(device)
                columns = (labels >= 0).any(0).nonzero()[:, 0]
                logits = self.zero.forward(batch.input_ids.to(device), logits_to_keep=columns, use_cache=False).logits
                counts[0] += (logits.argmax(-1) == labels[:, columns]).sum()
                counts[1] += (labels >= 0).sum()
        hits, targets = self.world.sum(counts).tolist()
        return hits / targets

    def token_losses(self, batch: Batch) -> Tensor:
        """Returns the loss at each input `[rows, seq_len]`, and NaN in the columns that another rank handles."""
        with self.evaluating():
            return self._passes.token_losses(batch)

    def last_states(self, document: Tensor) -> list[State | None]:
        """Returns each block's recurrent state after the token ids of one document."""
        with self.evaluating():
            output = self.zero.forward(document[None].to(self.world.device), use_cache=True, logits_to_keep=1)
        return output[CACHE].states

    def flops_per_token(self, batches: Sequence[Batch]) -> float:
        """Returns the model FLOPs of the average token in these batches."""
        if self._packed:
            return self._flops.per_token(np.concatenate([batch.cu_seqlens.diff().numpy() for batch in batches]))
        return self._flops.per_token(np.array([batches[0].input_ids.shape[1]]))

    def take_peak_memory_gib(self) -> float:
        """Returns the peak memory since the last call, including what a replayed CUDA graph holds."""
        peak = take_peak_memory_gib(self.world.device)
        if self._graph is None:
            return peak
        return max(peak, (torch.cuda.memory_allocated(self.world.device) + self._graph.bytes) / GIB)

    def close(self) -> None:
        if self._graph:
            self._graph.close()
        self.zero.close()

    def _target_weights(self, batches: Sequence[Batch]) -> list[float]:
        """Weights each micro-batch by its targets, so that every target of the step counts the same on every rank."""
        counts = [int((batch.labels >= 0).sum()) for batch in batches]
        of_all_ranks = int(self.world.sum(torch.tensor(sum(counts), device=self.world.device)))
        return [count * self.world.size / max(1, of_all_ranks) for count in counts]

    def _take_saturated(self) -> Tensor:
        assert self._fp8 is not None
        count = self.world.sum(self._fp8.saturated.clone())
        self._fp8.saturated.zero_()
        return count
