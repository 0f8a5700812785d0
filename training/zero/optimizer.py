"""AdamW or Muon: which weights each one takes, and with which settings."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.sharding import Sharding
from ...configs.schema import Optimizer
from ...model.mixer import OptimizerRole
from ...model.modeling import TnlForCausalLM
from ...model.parameters import stacked_rows
from ..sharded.matrices import Matrix, SharedMatrices
from ..sharded.muon import Muon
from .partitions import Partition


class Role(NamedTuple):
    """What the weights of one group share."""

    decayed: bool
    muon_inputs: int = 0  # the columns of its matrices. 0: AdamW takes it
    lr_ratio: float = 1.0


class Groups:
    """The optimizer and its parameter groups.

    Each group has its weights in the model's order, so that a backward pass finishes it from its end.
    """

    def __init__(self, model: TnlForCausalLM, settings: Optimizer) -> None:
        self._settings = settings
        shapes = _with_whole_shapes(model)
        declared = shapes.optimizer_roles()
        stacks = {} if settings.split_matrices is False else stacked_rows(shapes)
        embeddings = {shapes.model.embed_tokens.weight, shapes.lm_head.weight}
        members: dict[Role, list[Tensor]] = {}
        self._matrix_shapes: dict[Tensor, list[tuple[int, int]]] = {}  # of the weights that Muon takes
        for weight, twin in zip(model.parameters(), shapes.parameters(), strict=True):
            role = _role(twin, declared[twin], is_embedding=twin in embeddings, settings=settings)
            members.setdefault(role, []).append(weight)
            if role.muon_inputs:
                self._matrix_shapes[weight] = [(rows, twin.shape[1]) for rows in stacks.get(twin, [len(twin)])]
        self._roles = sorted(members, reverse=True)  # Checkpoints before format 4 rely on this order.
        self.members = [members[role] for role in self._roles]
        self.optimizer = self._make_optimizer([{"params": list(weights)} for weights in self.members])
        self.set(0.0)

    def set(self, lr: float) -> None:
        """Gives every group the config's settings at this rate."""
        settings = self._settings
        for role, group in zip(self._roles, self.optimizer.param_groups, strict=True):
            decay = settings.weight_decay if role.decayed else 0.0
            group.update(lr=lr * role.lr_ratio, weight_decay=decay, betas=tuple(settings.betas), eps=settings.eps)
            if settings.kind == "muon":
                group.update(muon=role.muon_inputs > 0, momentum=settings.momentum)

    def find_matrices(self, partitions: list[Partition] | None) -> None:
        """Tells Muon where its matrices lie, once DeepSpeed has partitioned the groups. Stage 0 has no `partitions`."""
        if not isinstance(self.optimizer, Muon):
            return
        for first, weights, sharding, ranks in partitions or self._whole_groups():
            if weights[0] in self._matrix_shapes:
                self.optimizer.describe(first, SharedMatrices(self._matrices(weights), sharding, ranks))

    def _whole_groups(self) -> list[Partition]:
        """Describes each group at stage 0, where its first tensor stands for all of them."""
        return [
            Partition(group["params"][0], weights, Sharding([weight.numel() for weight in weights], ranks=1), None)
            for group, weights in zip(self.optimizer.param_groups, self.members)
        ]

    def _make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return Muon(groups) if self._settings.kind == "muon" else torch.optim.AdamW(groups, fused=True)

    def _matrices(self, weights: list[Tensor]) -> list[Matrix]:
        matrices = []
        for index, weight in enumerate(weights):
            shapes = self._matrix_shapes[weight]
            starts = accumulate((rows * columns for rows, columns in shapes), initial=0)
            matrices += [Matrix(index, start, *shape) for start, shape in zip(starts, shapes)]
        return matrices


def _role(weight: Tensor, declared: OptimizerRole, is_embedding: bool, settings: Optimizer) -> Role:
    if declared is OptimizerRole.MATRIX:
        return Role(decayed=True, muon_inputs=weight.shape[1] if settings.kind == "muon" else 0)
    lr_ratio = settings.embedding_lr_ratio if is_embedding else settings.vector_lr_ratio
    return Role(decayed=declared is OptimizerRole.DECAYED, lr_ratio=lr_ratio)


def _with_whole_shapes(model: TnlForCausalLM) -> TnlForCausalLM:
    """The model or, if it was built sharded and so has empty parameters, a twin that takes no memory."""
    if not any(hasattr(weight, "ds_shape") for weight in model.parameters()):
        return model
    with torch.device("meta"):
        return TnlForCausalLM(model.config)
