"""Runs a model that is not trained, such as a teacher, whose weights are whole, sharded over the ranks or on disk."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...kernels.sublayers.context import Context
from ...model.architecture import Architecture
from ...model.block import Block
from ...model.component import Component
from ...model.configuration import TnlConfig
from ...model.convert.llama import GAINS
from ...model.layers import Constant
from ...model.layout import Layout
from ...model.modeling import TnlForCausalLM
from ...model.parameters import initialise
from ...model.parts.fused import fuse_blocks, gains_from_fusing

ALIGNMENT = 16  # Each gathered weight starts at a multiple of this many values.

Shapes = dict[Tensor, torch.Size]


class FrozenModel:
    """Offers a forward pass in its steps: `embed`, each of `blocks`, `norm`, and the weight of the `head`.

    It is no `nn.Module`, so a module that holds it neither trains nor saves it. Its weights need no gradient. A
    subclass keeps them somewhere between the steps.
    """

    def __init__(self, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        with torch.device("meta"):
            model = TnlForCausalLM(TnlConfig(**asdict(architecture))).eval().requires_grad_(False)
        self._body = body = model.model
        self._head: Any = body.embed_tokens if architecture.tie_word_embeddings else model.lm_head
        for prefix, module in model.named_modules():
            if isinstance(module, Block) or module in (body.embed_tokens, body.norm, self._head):
                _allocate(module, device, dtype)
                self._keep(module, prefix)
        if gains_from_fusing(architecture, device, dtype):
            fuse_blocks(model, Context("triton"))

    def prepare(self, layout: Layout) -> Layout:
        """Returns the layout that this model's blocks take."""
        return self._body.prepare(layout)

    def embed(self, input_ids: Tensor) -> Tensor:
        """Returns the residual stream `[B * T, d]` that enters the first block."""
        config = self._body.config
        with self._gathered(self._body.embed_tokens):
            x = self._body.embed_tokens(input_ids.flatten())
        return x * config.hidden_size**0.5 if config.scale_embedding else x

    def blocks(self) -> Iterator[Block]:
        """Yields each block, which has its weights until the next is asked for."""
        for block in self._body.layers:
            with self._gathered(block):
                yield block

    def norm(self, x: Tensor) -> Tensor:
        with self._gathered(self._body.norm):
            return self._body.norm(x)

    def head(self) -> Tensor:
        """Returns the head's whole matrix."""
        with self._gathered(self._head):
            return self._head.weight.detach()

    @torch.no_grad()
    def hidden_states(self, input_ids: Tensor, layout: Layout) -> Tensor:
        """Returns the head's input `[B * T, d]`."""
        x, layout = self.embed(input_ids), self.prepare(layout._replace(input_ids=input_ids.flatten()))
        for block in self.blocks():
            x, *_ = block(x, layout, None, want_state=False)
        return self.norm(x)

    def _keep(self, module: nn.Module, prefix: str) -> None:
        """Takes charge of a block or an outer layer, whose weights are allocated and have no values yet."""
        raise NotImplementedError

    def _gathered(self, module: nn.Module) -> AbstractContextManager:
        """Gives such a module its weights within a `with` block."""
        raise NotImplementedError


class ResidentModel(FrozenModel):
    """Keeps the weights on the device, for many passes.

    Args:
        ranks: the ranks that shard the weights, or None to keep them whole. Those ranks must call every method
            together. None of them holds more than its shards and one block, also while it loads.
    """

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
        ranks: ProcessGroup | None = None,
    ) -> None:
        self._weights, self._dtype, self._ranks = weights, dtype, ranks
        self._shards: dict[nn.Module, tuple[Tensor, Shapes]] = {}
        self._digest = xxhash.xxh3_128()
        super().__init__(architecture, device, dtype)
        self.fingerprint = self._digest.hexdigest()  # It depends on neither the dtype nor the sharding.

    def _keep(self, module: nn.Module, prefix: str) -> None:
        for x in _load(module, prefix, self._weights):
            self._digest.update(x.reshape(-1).view(torch.uint8).numpy().data)
        # The few weights of another dtype stay whole, as do those that would break the alignment of the others.
        sharded = [x for x in module.parameters() if x.dtype == self._dtype and x.numel() % ALIGNMENT == 0]
        if self._ranks is not None and sharded:
            flat, count = torch.cat([x.flatten() for x in sharded]), self._ranks.size()
            own = F.pad(flat, (0, -len(flat) % count)).chunk(count)[self._ranks.rank()].clone()
            self._shards[module] = own, _release(sharded)

    @contextmanager
    def _gathered(self, module: nn.Module) -> Iterator[None]:
        own, shapes = self._shards.get(module, (None, {}))
        if own is not None and self._ranks is not None:
            flat = own.new_empty(self._ranks.size() * len(own))
            dist.all_gather_into_tensor(flat, own, group=self._ranks)
            sizes = [shape.numel() for shape in shapes.values()]
            for (weight, shape), values in zip(shapes.items(), flat[: sum(sizes)].split(sizes)):
                weight.data = values.view(shape)
        try:
            yield
        finally:
            _release(shapes)


class StreamedModel(FrozenModel):
    """Reads each block's weights from disk when it is reached, so that one rank can pass once through any model."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._weights = weights
        self._places: dict[nn.Module, tuple[str, Shapes]] = {}
        super().__init__(architecture, device, dtype)

    def _keep(self, module: nn.Module, prefix: str) -> None:
        self._places[module] = prefix, _release(module.parameters())

    @contextmanager
    def _gathered(self, module: nn.Module) -> Iterator[None]:
        prefix, shapes = self._places[module]
        for weight, shape in shapes.items():
            weight.data = weight.new_empty(shape)
        _load(module, prefix, self._weights)
        try:
            yield
        finally:
            _release(shapes)


def _allocate(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Moves a module from the meta device, and gives it the buffers that are not stored."""
    for name, weight in module.named_parameters():
        weight.data = weight.data.to(weight.dtype if name.endswith(GAINS) else dtype)
    module.to_empty(device=device)
    for part in module.modules():
        if isinstance(part, Constant | Component):
            initialise(part, std=0.0)


def _load(module: nn.Module, prefix: str, weights: Mapping[str, Tensor]) -> list[Tensor]:
    """Copies a module's weights into it, and returns them as they were read."""
    own = {name: weights[f"{prefix}.{name}"] for name in module.state_dict()}
    module.load_state_dict(own)
    return list(own.values())


def _release(weights: Iterable[Tensor]) -> Shapes:
    """Replaces each weight's values by an empty tensor, and returns the shapes that they had."""
    shapes = {weight: weight.shape for weight in weights}
    for weight in shapes:
        weight.data = weight.new_empty(0)
    return shapes


def frozen_bytes(architecture: Architecture, dtype: torch.dtype, shards: int) -> float:
    """Returns the most memory that the weights of a `ResidentModel` take on one of so many ranks."""
    with torch.device("meta"):
        model = TnlForCausalLM(TnlConfig(**asdict(architecture)))
    largest = max(sum(x.numel() for x in part.parameters()) for part in (model.lm_head, *model.model.layers))
    return dtype.itemsize * (model.num_parameters() / shards + (largest if shards > 1 else 0))
