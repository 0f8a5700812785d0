"""The base class of objectives. docs/guides/plugins.md shows how to write one."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...common.options import options_of
from ...configs.schema import Config
from ...model.layout import Layout, lay_out
from ..world import World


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
    of_slice: Layout | None = None  # replaces `cu_seqlens` if the rows are slices of longer ones

    def layout(self) -> Layout:
        """Returns the layout with which another of tnl's models, such as a teacher, reads these tokens."""
        return self.of_slice or lay_out(self.input_ids, None, self.cu_seqlens, offsets=None)[0]


class Objective(nn.Module):
    """Computes the training loss. Validation always reports the plain cross-entropy, so that runs stay comparable.

    Its own parameters are trained, sharded and checkpointed with the model's, and left out of exports. A nested
    dataclass `Options` declares config keys `objective.options.NAME`, whose values are in `self.options`.
    """

    # Set this if a token's loss needs no other token, so that it is right for segments and split sequences too.
    is_per_token: ClassVar[bool] = False
    # Set this if it reads other tokens only through models that get `batch.layout()`, so that it can take split rows.
    follows_split: ClassVar[bool] = False
    # Set this to have `run` called in place of the model's forward pass and of `forward`.
    runs_model: ClassVar[bool] = False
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

    def run(self, model: Any, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns what `forward` would, and runs the parts of the model that it needs. See `runs_model`."""
        raise NotImplementedError

    def attach(self, model: Any) -> None:
        """Sees the model before the optimizer is built, and may freeze weights that this loss does not reach."""

    def connect(self, world: World, ranks: ProcessGroup) -> None:
        """Is called on all ranks before the first pass. `ranks` are those that share the optimizer's state."""

    @classmethod
    def check(cls, config: Config, world: World) -> None:
        """Raises a `ConfigError` if the objective cannot serve this run. No text has been tokenised yet."""

    @classmethod
    def why_no_replay(cls, config: Config, world: World) -> str | None:
        """Returns what keeps a CUDA graph from replaying this objective in this run, or None if nothing does."""
        return None if cls.can_replay else f"the objective {config.objective.kind} does not say that it can be replayed"

    @classmethod
    def extra_gib(cls, config: Config, world: World) -> float:
        """Returns the memory that it needs on a rank beyond the cross-entropy's, for which a run leaves room."""
        return 0.0

    @classmethod
    def describe(cls, config: Config, world: World) -> str:
        """Returns its line in the run's summary."""
        return config.objective.kind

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
