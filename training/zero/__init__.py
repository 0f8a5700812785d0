"""All that knows DeepSpeed: its engine, its optimizers, its checkpoint files and our workarounds.

The names below are the whole interface. DeepSpeed is imported when a run or its weights first need it.
"""

from .building import build_model
from .engine import Zero
from .limits import can_compile, state_bytes, sums_locally
from .replicas import Replicas
from .snapshot import Snapshot, take_snapshot
from .stored.weights import read_master_weights

__all__ = [
    "Replicas",
    "Snapshot",
    "Zero",
    "build_model",
    "can_compile",
    "read_master_weights",
    "state_bytes",
    "sums_locally",
    "take_snapshot",
]
