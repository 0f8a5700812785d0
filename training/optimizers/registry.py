"""Maps `optimizer.kind` to a class."""

from ...common.plugins import import_class
from .adamw import AdamW
from .base import Optimizer
from .muon import Muon

BUILT_IN: dict[str, type[Optimizer]] = {"adamw": AdamW, "muon": Muon}


def find_optimizer(kind: str) -> type[Optimizer]:
    return BUILT_IN.get(kind) or import_class(kind, Optimizer, "optimizer.kind")
