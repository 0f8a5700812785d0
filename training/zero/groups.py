"""Sorts a model's weights into the optimizer's parameter groups."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.errors import RunError
from ...common.sharding import Sharding
from ...configs import schema
from ...model.mixer import OptimizerRole
from ...model.modeling import TnlForCausalLM
from ...model.parameters import stacked_rows
from ..optimizers.matrices import Matrix, ShardedMatrices
from ..optimizers.registry import find_optimizer
from ..parametrisation import Scaling, scalings
from .experts import share_of
from .partitions import Partition


class GroupKey(NamedTuple):
    """What the weights of one parameter group have in common."""

    has_weight_decay: bool
    matrix_columns: int = 0  # This is 0 unless the optimizer separates matrices and the group holds some.
    lr_ratio: float = 1.0
    is_expert_share: bool = False  # With `parallel.experts`, only some ranks hold these weights.
    lr_factor: float = 1.0  # The parametrisation sets these two. Unlike `lr_ratio`, this leaves the decay per step.
    eps_factor: float = 1.0


class Groups:
    """The optimizer and its parameter groups.

    Each group lists its weights in the model's order, so a backward pass completes their gradients from last to first.
    """

    def __init__(self, model: TnlForCausalLM, settings: schema.Optimizer) -> None:
        self._weight_decay = settings.weight_decay
        optimizer_class = find_optimizer(settings.kind)
        shapes = _with_whole_shapes(model)
        roles = shapes.optimizer_roles()
        stacks = {} if settings.split_matrices is False else stacked_rows(shapes)
        embeddings = {shapes.model.embed_tokens.weight, shapes.lm_head.weight}
        embeddings |= {table.weight for table in shapes.model.value_embeddings()}
        members: dict[GroupKey, list[Tensor]] = {}
        self._matrix_shapes: dict[Tensor, list[tuple[int, int]]] = {}
        factors = scalings(model.config.architecture)
        for (name, weight), twin in zip(model.named_parameters(), shapes.parameters(), strict=True):
            if roles[twin] is not OptimizerRole.MATRIX:
                lr_ratio = settings.embedding_lr_ratio if twin in embeddings else settings.vector_lr_ratio
                key = GroupKey(roles[twin] is OptimizerRole.DECAYED, lr_ratio=lr_ratio)
            elif optimizer_class.separates_matrices:
                key = GroupKey(has_weight_decay=True, matrix_columns=twin.shape[-1])
                of_one = [(rows, twin.shape[-1]) for rows in stacks.get(twin, [twin.shape[-2]])]
                self._matrix_shapes[weight] = of_one * math.prod(getattr(weight, "ds_shape", weight.shape)[:-2])
            else:
                key = GroupKey(has_weight_decay=True)
            scaling = factors.get(name, Scaling())
            if key.matrix_columns and optimizer_class.orthogonalises:
                key = key._replace(lr_factor=scaling.muon_lr)
            else:
                key = key._replace(lr_factor=scaling.adamw_lr, eps_factor=scaling.eps)
            members.setdefault(key._replace(is_expert_share=bool(share_of(weight))), []).append(weight)
        keys = sorted(members, reverse=True)
        self.with_frozen = [members[key] for key in keys]  # Checkpoints before format 4 rely on this order.
        self._keys = [key for key in keys if any(weight.requires_grad for weight in members[key])]
        self.members = [[weight for weight in members[key] if weight.requires_grad] for key in self._keys]
        groups = [{"params": list(x), "eps_factor": key.eps_factor} for key, x in zip(self._keys, self.members)]
        self.optimizer = optimizer_class(groups, settings)
        self.optimizer.backend = model.config.backend
        for key, weights, group in zip(self._keys, self.members, self.optimizer.param_groups):
            if key.is_expert_share:  # DeepSpeed finds the ranks that shard the group by this name.
                group.update(moe=True, name=vars(weights[0])["group_name"])
        self.set_learning_rate(0.0)

    def set_learning_rate(self, lr: float) -> None:
        for key, group in zip(self._keys, self.optimizer.param_groups, strict=True):
            decay = self._weight_decay / key.lr_factor if key.has_weight_decay else 0.0
            group.update(lr=lr * key.lr_ratio * key.lr_factor, weight_decay=decay, is_matrices=key.matrix_columns > 0)

    @contextmanager
    def stepping(self, lr: float) -> Iterator[None]:
        """Surrounds an optimizer step, and refuses one that counts in a place that checkpoints do not store."""
        self.set_learning_rate(lr)
        holders = [vars(self.optimizer), *self.optimizer.param_groups]
        numbers = [(holder, key, x) for holder in holders for key, x in holder.items() if type(x) in (int, float)]
        yield
        if changed := [key for holder, key, x in numbers if holder.get(key) != x and key not in ("lr", "weight_decay")]:
            raise RunError(
                f"The optimizer's step changes {changed[0]!r} in a group or an attribute, which a resume would reset. "
                "Keep that value in self.state[tensor]."
            )

    def locate_matrices(self, partitions: list[Partition] | None) -> None:
        """Tells the optimizer where the matrices lie in DeepSpeed's `partitions`, of which stage 0 has none."""
        for first, weights, sharding, ranks in partitions or self._whole_groups():
            if weights[0] in self._matrix_shapes:
                self.optimizer.matrices[first] = ShardedMatrices(self._matrices(weights), sharding, ranks)

    def _whole_groups(self) -> list[Partition]:
        """Describes each group at stage 0, where its first tensor stands for all of them."""
        return [
            Partition(group["params"][0], weights, Sharding([weight.numel() for weight in weights], ranks=1), None)
            for group, weights in zip(self.optimizer.param_groups, self.members)
        ]

    def _matrices(self, weights: list[Tensor]) -> list[Matrix]:
        matrices = []
        for index, weight in enumerate(weights):
            shapes = self._matrix_shapes[weight]
            starts = accumulate((rows * columns for rows, columns in shapes), initial=0)
            matrices += [Matrix(index, start, *shape) for start, shape in zip(starts, shapes)]
        return matrices


def _with_whole_shapes(model: TnlForCausalLM) -> TnlForCausalLM:
    """Returns the model or, if it was built sharded and so has empty parameters, a twin on the meta device."""
    if not any(hasattr(weight, "ds_shape") for weight in model.parameters()):
        return model
    with torch.device("meta"):
        twin = TnlForCausalLM(model.config)
    twin.objective = model.objective  # The objective is built whole.
    return twin
