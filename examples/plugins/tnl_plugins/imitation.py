"""An objective: `objective.kind=tnl_plugins.imitation.Imitation objective.options.teacher=exports/large`."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

from tnl.common.options import NOT_NEGATIVE, REQUIRED, option
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.objectives.base import Objective


class Imitation(Objective):
    """Adds to the cross-entropy how far a learned projection of the hidden states is from those of a teacher."""

    @dataclass
    class Options:
        teacher: str = option(REQUIRED, "A tnl export or run that has the same tokenizer")
        weight: float = option(1.0, "The weight of the cosine distance to the teacher's hidden states", NOT_NEGATIVE)

    def __init__(self, config):
        super().__init__(config)
        teacher = load_pretrained(self.options.teacher, device="cpu").model
        self.teacher = self.freeze(teacher.model)
        self.projection = nn.Linear(config.model.hidden_size, teacher.config.hidden_size, bias=False)

    def forward(self, hidden, head, batch):
        targets = batch.targets.flatten()
        wanted = self.teacher(batch.input_ids, cu_seqlens=batch.cu_seqlens, use_cache=False).last_hidden_state
        distances = 1 - F.cosine_similarity(self.projection(hidden).float(), wanted.flatten(0, 1).float())
        distance = (distances * (targets >= 0)).sum() / (targets >= 0).sum().clamp(min=1)
        cross_entropy = head.cross_entropy(hidden, targets)
        return cross_entropy + self.options.weight * distance, {"cross_entropy": cross_entropy, "distance": distance}
