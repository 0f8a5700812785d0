"""The only package that uses DeepSpeed. It wraps the ZeRO engine and holds our workarounds.

The names below are its whole interface. DeepSpeed is imported when a run first needs it.
"""

from .building import build_model
from .engine import Zero
from .limits import GATHERED_VALUES, accumulates_locally, can_compile, state_bytes
from .regathering import call_as_forward
from .replicas import Replicas

__all__ = [
    "GATHERED_VALUES",
    "Replicas",
    "Zero",
    "accumulates_locally",
    "build_model",
    "call_as_forward",
    "can_compile",
    "state_bytes",
]
