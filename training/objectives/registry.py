"""Maps `objective.kind` to a class."""

from ...common.plugins import import_class
from .base import Objective
from .next_token import NextToken


def find_objective(kind: str) -> type[Objective]:
    return NextToken if kind == "next_token" else import_class(kind, Objective, "objective.kind")
