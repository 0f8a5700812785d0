"""The base class of objectives. docs/guides/plugins.md shows how to write one."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from ...common.options import options_of
from ...configs.schema import Config


class Head(NamedTuple):
    """The model's output layer."""

    weight: Tensor  # `[vocabulary, d]`
    # This maps hidden states `[N, d]` and targets `[N]` to their mean cross-entropy, and never holds all the logits.
    cross_entropy: Callable[..., Tensor]


class MicroBatch(NamedTuple):
    """The tokens of one forward pass, on the model's device."""

    input_ids: Tensor  # `[B, T]`
    targets: Tensor  # `[B, T]`: the token after each input, or -100 where there is nothing to learn
    cu_seqlens: Tensor | None  # the documents' boundaries in the flattened rows, or None if each row is one document


class Objective(nn.Module):
    """Computes the training loss. Validation always reports the plain cross-entropy, so that runs stay comparable.

    Its own parameters are trained, sharded and checkpointed with the model's, and left out of exports. A nested
    dataclass `Options` declares config keys `objective.options.NAME`, whose values are in `self.options`.
    """

    # Set this if a token's loss needs no other token, so that it is right for segments and split sequences too.
    is_per_token: ClassVar[bool] = False
    # Set this if a CUDA graph may replay it, because it reads no tensor's values on the CPU and draws no random number.
    can_replay: ClassVar[bool] = False

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.options = options_of(type(self), config.objective.options)
        self._frozen: list[nn.Module] = []

    def forward(self, hidden: Tensor, head: Head, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the loss and some scalar metrics for the hidden states `[B * T, d]`, after the final norm.

        Each must be a mean over the targets that are not -100, so that micro-batches and ranks add up correctly.
        """
        raise NotImplementedError

    def freeze(self, model: nn.Module) -> Callable[..., Any]:
        """Returns a function that calls a model, such as a teacher, which is not trained, sharded or saved.

        The model moves to the run's device and dtype. A resume is refused if its weights have changed.
        """
        self._frozen.append(model.eval().requires_grad_(False))
        return torch.no_grad()(model.__call__)

    @cached_property
    def frozen_fingerprint(self) -> str | None:
        """A hash of the frozen models' weights, or None if there are no frozen models."""
        digest = xxhash.xxh3_128()
        for x in (x for model in self._frozen for x in model.state_dict().values()):
            digest.update(x.cpu().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest() if self._frozen else None

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves the objective and its frozen models to a device and dtype."""
        _ = self.frozen_fingerprint  # This caches the hash before the cast, so the run's precision cannot change it.
        for module in (self, *self._frozen):
            module.to(device)
            for weight in module.parameters():  # Buffers keep their dtype, since many hold angles or counts.
                weight.data = weight.data.to(dtype)
