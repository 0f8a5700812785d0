"""Maps `objective.kind` to a class."""

from ...common.plugins import import_class
from ...configs.schema import Config
from ..world import World
from .alignment import Alignment
from .base import Objective
from .distillation import Distillation
from .next_token import NextToken

BUILT_IN: dict[str, type[Objective]] = {"next_token": NextToken, "distillation": Distillation, "alignment": Alignment}


def find_objective(kind: str) -> type[Objective]:
    return BUILT_IN.get(kind) or import_class(kind, Objective, "objective.kind")


def objective_gib(config: Config, world: World) -> float:
    """Returns the memory that the run's objective adds to that of its model, as a teacher does."""
    return find_objective(config.objective.kind).extra_gib(config, world)
