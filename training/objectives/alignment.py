"""`objective.kind=alignment`: training new mixers to give the outputs of those that they replace."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...common.errors import ConfigError
from ...common.options import NOT_NEGATIVE, option
from ...configs.schema import Config
from ...kernels.dense.cross_entropy import IGNORE
from ..world import World
from ..zero import call_as_forward
from .base import MicroBatch
from .teacher import TeacherObjective

EPSILON = 1e-8  # This is added to the mean square of the teacher's output, which may be 0.


class Alignment(TeacherObjective):
    """The mean over layers and tokens of `|y - t|^2 / |t|^2`, where t is the output of the teacher's mixer.

    Each of the model's mixers gets the teacher's input and gives y, so the layers learn independently. Only those
    mixers and the norms before them are run and trained, and all other weights are frozen.
    """

    runs_model = True
    can_replay = True

    @dataclass
    class Options(TeacherObjective.Options):
        layers: list[int] | None = option(
            None, "The layers to align. By default those with another mixer than the teacher's", NOT_NEGATIVE
        )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._layers = self._aligned_layers(config)

    def attach(self, model: Any) -> None:
        model.requires_grad_(False)
        for block in (model.model.layers[layer] for layer in self._layers):
            for module in filter(None, (block.mixer_norm, block.mixer_conv, block.mixer)):
                module.requires_grad_(True)

    def run(self, model: Any, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        layout = batch.layout()._replace(input_ids=batch.input_ids.flatten())
        own_layout, teacher_layout = model.model.prepare(layout), self.teacher.prepare(layout)
        is_target = batch.targets.flatten() != IGNORE
        shares = is_target / is_target.sum().clamp(min=1)
        errors = {}
        x = self.teacher.embed(self.teacher_inputs(batch.input_ids, layout))
        for layer, teacher_block in zip(range(max(self._layers) + 1), self.teacher.blocks()):
            with torch.no_grad():
                wanted = teacher_block.mixer_output(x, teacher_layout)
                following = teacher_block.after_mixer(x + wanted, teacher_layout)
            if layer in self._layers:
                block = model.model.layers[layer]
                # ZeRO-3 frees a block's weights when the gradient of its input arrives.
                y = call_as_forward(block, block.mixer_output, x.detach().requires_grad_(), own_layout)
                errors[f"error/{layer}"] = (shares * _relative_errors(y, wanted)).sum()
            x = following
        return torch.stack(list(errors.values())).mean(), errors

    @classmethod
    def check(cls, config: Config, world: World) -> None:
        super().check(config, world)
        teacher = cls._stored(config).architecture
        for key in ("hidden_size", "num_hidden_layers"):
            if getattr(config.model, key) != getattr(teacher, key):
                raise ConfigError(
                    f"Alignment compares layer with layer, so it needs the teacher's model.{key}="
                    f"{getattr(teacher, key)}. objective.kind=distillation takes a teacher of any shape."
                )
        layers = cls._aligned_layers(config)
        if not layers or max(layers) >= teacher.num_hidden_layers:
            raise ConfigError(
                f"There are no such layers to align: {layers}. Give the model other mixers than the teacher's, or "
                f"list layers from 0 to {teacher.num_hidden_layers - 1} in objective.options.layers."
            )
        if config.train.precision == "fp8":
            raise ConfigError("Alignment runs each mixer by itself, which has no FP8 path. Set train.precision=bf16.")

    @classmethod
    def _aligned_layers(cls, config: Config) -> list[int]:
        if (layers := cls._options(config).layers) is not None:
            return sorted(set(layers))
        pairs = zip(config.model.layer_mixers, cls._stored(config).architecture.layer_mixers)
        return [layer for layer, (ours, theirs) in enumerate(pairs) if ours != theirs]


def _relative_errors(y: Tensor, wanted: Tensor) -> Tensor:
    """Returns `|y - wanted|^2 / |wanted|^2` for each token. The backward pass needs only the difference."""
    wide = torch.promote_types(y.dtype, torch.float32)
    error, size = (torch.linalg.vector_norm(x, dim=-1, dtype=wide).square() for x in (y - wanted, wanted))
    return error / (size + EPSILON * y.shape[1])
