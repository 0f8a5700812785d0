"""`objective.kind=distillation`: training on a teacher's distribution of the next token."""

from dataclasses import dataclass

from torch import Tensor

from ...common.options import FRACTION, option
from ...kernels.dense.kl_divergence import linear_kl_divergence
from .base import Head, MicroBatch
from .teacher import TeacherObjective


class Distillation(TeacherObjective):
    """The KL divergence from the teacher's distribution to the model's. The teacher may have any shape."""

    can_replay = True

    @dataclass
    class Options(TeacherObjective.Options):
        label_weight: float = option(0.0, "The share of the loss that is the next token's cross-entropy", FRACTION)

    def forward(self, hidden: Tensor, head: Head, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        layout = batch.layout()
        teacher = self.teacher.hidden_states(self.teacher_inputs(batch.input_ids, layout), layout), self.teacher.head()
        loss, kl, cross_entropy = linear_kl_divergence(
            hidden,
            head.weight,
            *teacher,
            batch.targets.flatten(),
            self.options.label_weight,
            self._config.model.backend,
        )
        return loss, {"kl": kl, "cross_entropy": cross_entropy}
