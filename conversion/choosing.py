"""Measures how much each layer loses by becoming linear, so that those which lose most can stay softmax."""

import torch
from torch import Tensor

from ..kernels.dense.kl_divergence import linear_kl_divergence
from ..model.layout import Layout
from ..training.sharded.frozen import FrozenModel

REPEATED = 8  # The last 1/8 of each row repeats an earlier part of it.


def with_repeats(rows: Tensor) -> Tensor:
    """Makes the end of each row `[B, T]` a copy of its second eighth.

    Only retrieval from far back predicts that copy. Plain text seldom needs it, and so would underrate its layers.
    """
    length, size = rows.shape[1], rows.shape[1] // REPEATED
    return torch.cat([rows[:, : length - size], rows[:, size : 2 * size]], 1)


@torch.no_grad()
def layer_effects(teacher: FrozenModel, aligned: FrozenModel, rows: Tensor, backend: str = "auto") -> list[float]:
    """Returns for each layer the KL from the teacher to the teacher with only that layer's aligned mixer in it.

    All these variants advance together, so each block's weights are needed once.
    """
    layout = Layout.of_rows(len(rows), rows.shape[1], offsets=None, device=rows.device)
    teacher_layout, aligned_layout = teacher.prepare(layout), aligned.prepare(layout)
    x = teacher.embed(rows)
    variants: list[Tensor] = []
    for block, linear in zip(teacher.blocks(), aligned.blocks(), strict=True):
        for layer, variant in enumerate(variants):
            variants[layer], *_ = block(variant, teacher_layout, None, want_state=False)
        variants.append(block.after_mixer(x + linear.mixer_output(x, aligned_layout), teacher_layout))
        x, *_ = block(x, teacher_layout, None, want_state=False)
    head, x, targets = teacher.head(), teacher.norm(x), rows.flatten()
    return [float(linear_kl_divergence(teacher.norm(y), head, x, head, targets, backend=backend).kl) for y in variants]


def most_affected(effects: list[float], count: int) -> list[int]:
    """Returns the layers with the largest effects, in their order."""
    return sorted(sorted(range(len(effects)), key=lambda layer: -effects[layer])[:count])
