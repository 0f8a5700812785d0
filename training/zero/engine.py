"""Wraps a model and its optimizer in DeepSpeed's engine."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from ...configs.schema import Optimizer, Parallel, Train
from ...model.modeling import TnlForCausalLM
from ..hardware import DTYPES
from ..world import World
from .accumulation import GradientAccumulator
from .building import cast_shards
from .experts import connect_experts, share_of
from .groups import Groups
from .library import start_deepspeed
from .limits import accumulates_locally, has_plain_optimizer
from .norms import squared_norms
from .partitions import sharded_partitions, whole_partitions
from .regathering import keep_no_views_of_weights, running_as_forward
from .replicas import Replicas
from .settings import deepspeed_settings
from .state import State


class Zero:
    """Runs a model's passes and optimizer steps under ZeRO. All ranks call each method together.

    The model must come from `build_model`, with the same `replicas`.
    """

    def __init__(
        self,
        model: TnlForCausalLM,
        train: Train,
        optimizer: Optimizer,
        parallel: Parallel,
        world: World,
        replicas: Replicas | None = None,
    ) -> None:
        self.model = model
        self._settings = optimizer
        self._stage = parallel.zero_stage
        self._plain = has_plain_optimizer(self._stage, train.precision)
        self._library = start_deepspeed(world.device)
        self._groups = Groups(model, optimizer)
        self.optimizer = self._groups.optimizer
        self._exchanges_tokens = parallel.experts > 1
        connect_experts(model, self._library, self._stage)
        if self._stage == 3:
            cast_shards(model, DTYPES[train.precision])
            for block in model.model.layers:
                keep_no_views_of_weights(block)

        mesh = world.mesh(parallel.sequence)
        has_mesh = mesh.sequence_ranks > 1 and not replicas
        is_local = accumulates_locally(self._stage, train.precision)
        # If DeepSpeed flattened the weights under autograd, their gradients would be tied to the default CUDA stream,
        # and no CUDA graph could capture them.
        with redirect_stdout(io.StringIO()), torch.set_grad_enabled(not is_local):
            self.deepspeed, *_ = self._library.initialize(
                model=model,
                optimizer=self.optimizer,
                config=deepspeed_settings(train, optimizer, parallel, world.on_gpu),
                mpu=replicas.as_model_parallel_unit() if replicas else None,
                mesh_param=(mesh.data_ranks, mesh.sequence_ranks) if has_mesh else None,
                dist_init_required=False,
            )
        sharded = sharded_partitions(self.deepspeed) if self._stage else None
        self._partitions = sharded or whole_partitions(self.optimizer, self._groups.members)
        self._groups.locate_matrices(sharded)
        is_first_copy = replicas.is_first if replicas else self._stage > 0 or world.is_main
        self.state = State(self.deepspeed, self._groups, self._partitions, world, is_first_copy)
        self.optimizer.state.clear()  # ZeRO-0 in bf16 has taken a step without gradients, which must not count.

        communication_dtype = DTYPES["fp32" if train.precision == "fp32" else parallel.gradient_precision]
        self._accumulator = None
        self._reducer = None  # It reduces the gradients that tnl, and not DeepSpeed, sends between ranks.
        if is_local:
            self._accumulator = GradientAccumulator(self.deepspeed, mesh.data_ranks, communication_dtype)
            self._reducer = self._accumulator.reducer
        if replicas:
            self._reducer = replicas.join(self.deepspeed, communication_dtype)

    @property
    def sequence_group(self) -> ProcessGroup:
        """The ranks that share this one's sequences. Gradients are summed over them, and averaged over the others."""
        return self.deepspeed.seq_parallel_group

    @property
    def sharing_group(self) -> ProcessGroup:
        """The ranks that shard the optimizer's state, or all at stage 0. ZeRO's own collectives use this group."""
        of_all = next(partition for partition in self._partitions if share_of(partition.weights[0]) is None)
        return of_all.ranks or dist.distributed_c10d._get_default_group()

    def forward_as(self, function: Callable[[], Any]) -> Any:
        """Runs a function in place of the model's forward pass. It must call blocks through `call_as_forward`."""
        with record_function("forward"), running_as_forward(self.model, function):
            return self.deepspeed()

    def forward(self, input_ids: Tensor, **options: Any) -> Any:
        """Runs the model, and returns its output."""
        with record_function("forward"):
            return self.deepspeed(input_ids, **options)

    def backward(self, loss: Tensor) -> None:
        """Accumulates the gradients of `loss`. It must not be the model's own output, which DeepSpeed would rescale."""
        with record_function("backward"):
            self.deepspeed.backward(loss)
        if self._reducer:
            self._reducer.end_pass()

    def reduce_during_backward(self) -> None:
        """Marks the next backward pass as the step's last, so that it reduces each bucket as soon as that is ready."""
        if self._reducer and not self._exchanges_tokens:  # Two groups' collectives must not be in flight at once.
            self._reducer.begin_last_pass()

    def reduce_during_replay(self) -> None:
        """Queues the bucket reductions behind a CUDA graph of the step's last pass, which has just been launched."""
        if self._reducer:
            self._reducer.follow_replay()

    def reduce_now(self) -> None:
        """Reduces all buckets after a last pass that reduced none, so that every rank issues the same collectives."""
        if self._reducer:
            self._reducer.launch_remaining()

    def wait_for_gradients(self) -> None:
        """Orders all later work after the reductions of the gradient buckets that are in flight."""
        if self._reducer:
            self._reducer.wait()

    def update(self, lr: float) -> float:
        """Reduces and clips the gradients, steps the optimizer, and returns the gradients' norm.

        If the norm is not finite, the step was skipped. On return, the GPU has finished the work that was queued before
        this call, but may still be running the optimizer.
        """
        with self._groups.stepping(lr):
            if self._plain:
                return self._update_plain_optimizer()
            self.deepspeed.step()
        if not self.deepspeed.was_step_applied():
            return math.inf
        return self._accumulator.norm if self._accumulator else float(self.deepspeed.get_global_grad_norm())

    def update_with_norms(self, lr: float) -> tuple[float, dict[str, tuple[float, float]]]:
        """Calls `update`, and also returns each weight's norm before the step and its gradient's norm, by name."""
        with squared_norms(self.optimizer, self._partitions) as squares:
            norm = self.update(lr)
        weights, gradients = torch.stack(list(squares.values())).double().sqrt().T
        gradients = gradients * (norm / gradients.norm().clamp(min=1e-30))  # This undoes the clipping.
        norms = dict(zip(squares, zip(weights.tolist(), gradients.tolist())))
        return norm, {name: norms[weight] for name, weight in self.model.named_parameters() if weight in norms}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.deepspeed.eval()
        yield
        self.deepspeed.train()

    def close(self) -> None:
        if self._accumulator:
            self._accumulator.close()
        self.deepspeed.destroy()
        groups = self._library.utils.groups
        groups.mesh_device = groups.mpu = None  # Otherwise the next engine would inherit them.

    def _update_plain_optimizer(self) -> float:
        """Steps at stage 0 in fp32, where DeepSpeed neither clips nor skips a non-finite step, so a hook does both."""
        norm = math.inf
        groups = self.optimizer.param_groups
        members = [group["params"] for group in groups]

        def clip_or_skip(*_: Any) -> None:
            nonlocal norm
            norm = float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._settings.clip or math.inf))
            if not math.isfinite(norm):
                self.optimizer.zero_grad()
                for group in groups:  # An optimizer may also step a weight that has no gradient.
                    group["params"] = []

        with self.optimizer.register_step_pre_hook(clip_or_skip):
            self.deepspeed.step()
        for group, weights in zip(groups, members):
            group["params"] = weights
        return norm
