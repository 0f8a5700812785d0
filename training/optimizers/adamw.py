"""AdamW, the default optimizer."""

from typing import Any

import torch

from ...configs import schema
from .base import Optimizer


class AdamW(Optimizer):
    """Steps with PyTorch's fused AdamW. It skips the groups with `is_matrices`, which the subclass Muon updates."""

    def __init__(self, groups: list[dict[str, Any]], settings: schema.Optimizer) -> None:
        beta1, beta2 = settings.betas
        groups = [group | {"eps": settings.eps * group.get("eps_factor", 1.0)} for group in groups]
        self._adam = torch.optim.AdamW(groups, betas=(beta1, beta2), fused=True)
        super().__init__(self._adam.param_groups, settings)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._step_elementwise()

    def _step_elementwise(self) -> None:
        # ZeRO may show the optimizer only some of its groups at a time.
        self._adam.param_groups = [group for group in self.param_groups if not group["is_matrices"]]
        self._adam.state = self.state
        if self._adam.param_groups:
            self._adam.step()
