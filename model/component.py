"""The base class of token mixers and feed-forward layers: what each declares about its options and parameters."""

from enum import Enum
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..common.options import options_of
from .architecture import Architecture


class OptimizerRole(Enum):
    MATRIX = "matrix"  # the weight of a linear map: it has weight decay, and Muon trains it if the run uses Muon
    DECAYED = "decayed"  # AdamW trains it, with weight decay
    UNDECAYED = "undecayed"  # AdamW trains it, without weight decay


class Use(NamedTuple):
    """How a run will give its sequences to the model."""

    packed: bool  # a row holds several documents, which must stay apart
    sliced: bool  # a row is processed in slices, as segments or on several ranks


class Component(nn.Module):
    """A part of a block that the config chooses by name. It is built as `cls(architecture, layer)`.

    A subclass may define a nested dataclass `Options`. Each of its fields is then a config key `model.options.NAME`.
    The class methods are called before a model exists.
    """

    # The earliest version of the export format that may name this class. An older release asks for an upgrade.
    format_version: ClassVar[int] = 1

    @classmethod
    def options_of(cls, architecture: Architecture) -> Any:
        """Returns an instance of this class's `Options` with the model's values."""
        return options_of(cls, architecture.options)

    def initial_values(self) -> dict[str, Tensor]:
        """Returns the initial values of parameters and buffers, by their names within this module.

        A linear layer that is left out starts from a normal distribution, and anything else from what the constructor
        gave it. Every non-persistent buffer must be listed, because loading does not keep the constructor's values.
        """
        return {}

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        """Returns the roles of parameters, by their names within this module.

        By default a linear layer's weight is a `MATRIX`, a vector is `UNDECAYED`, and anything else is `DECAYED`.
        """
        return {}

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        """Returns whether a CUDA graph may replay the layer: the CPU reads no tensor's values, and it uses no RNG."""
        return False

    @classmethod
    def gains_from_compiling(cls, architecture: Architecture) -> bool:
        """Returns whether the layer has elementwise operations of its own, which a run on fused sublayers compiles."""
        return True

    @classmethod
    def check(cls, architecture: Architecture, layers: list[int]) -> None:
        """Raises a `ValueError` that names the fix if the options do not suit the class, which these `layers` use."""

    @classmethod
    def check_use(cls, architecture: Architecture, use: Use) -> None:
        """Raises a `ValueError` that names the fix if the layer cannot be trained in this way."""

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        """Raises a `ValueError` that names the fix if the layer cannot run on this device in this dtype."""
