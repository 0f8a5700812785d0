"""Runs a model that is not trained, such as a teacher, with its weights whole on each rank or sharded over them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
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


class FrozenModel:
    """Offers a forward pass in its steps: `embed`, each of `blocks`, `norm`, and the weight of the `head`.

    It is no `nn.Module`, so a module that holds it neither trains nor saves it. No result has a gradient.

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
        with torch.device("meta"):
            model = TnlForCausalLM(TnlConfig(**asdict(architecture))).eval().requires_grad_(False)
        self._body = body = model.model
        self._head: Any = body.embed_tokens if architecture.tie_word_embeddings else model.lm_head
        self._shards: dict[nn.Module, _Shard] = {}
        digest = xxhash.xxh3_128()
        for prefix, module in model.named_modules():
            if isinstance(module, Block) or module in (body.embed_tokens, body.norm, self._head):
                own = {name: weights[f"{prefix}.{name}"] for name in module.state_dict()}
                for x in own.values():
                    digest.update(x.reshape(-1).view(torch.uint8).numpy().data)
                _load(module, own, device, dtype)
                if ranks is not None and module is not body.norm:
                    self._shards[module] = _Shard(module, dtype, ranks)
        self.fingerprint = digest.hexdigest()  # It depends on neither the dtype nor the sharding.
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
        return self._body.norm(x)

    def head(self) -> Tensor:
        """Returns the head's whole matrix."""
        with self._gathered(self._head):
            return self._head.weight.detach()

    @torch.no_grad()
    def hidden_states(self, input_ids: Tensor, layout: Layout) -> Tensor:
        """Returns the head's input `[B * T, d]`."""
        x, layout = self.embed(input_ids), self.prepare(layout)
        for block in self.blocks():
            x, *_ = block(x, layout, None, want_state=False)
        return self.norm(x)

    def _gathered(self, module: nn.Module) -> AbstractContextManager:
        return self._shards[module].gathered() if self._shards else nullcontext()


def _load(module: nn.Module, weights: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
    """Moves a module from the meta device, and gives it its weights and its buffers."""
    for name, weight in module.named_parameters():
        weight.data = weight.data.to(weight.dtype if name.endswith(GAINS) else dtype)
    module.to_empty(device=device)
    for part in module.modules():
        if isinstance(part, Constant | Component):  # These have the buffers that are not stored.
            initialise(part, std=0.0)
    module.load_state_dict(weights)


class _Shard:
    """This rank's part of a module's weights of one dtype, which are empty tensors except within `gathered`."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, ranks: ProcessGroup) -> None:
        self._ranks = ranks
        # Matrices come first, where no short vector before them can break their alignment.
        self._weights = sorted((x for x in module.parameters() if x.dtype == dtype), key=lambda x: x.numel() % 64)
        self._shapes = [x.shape for x in self._weights]
        flat = torch.cat([x.flatten() for x in self._weights])
        self._own = F.pad(flat, (0, -len(flat) % ranks.size())).chunk(ranks.size())[ranks.rank()].clone()
        self._release()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        flat = self._own.new_empty(self._ranks.size() * len(self._own))
        dist.all_gather_into_tensor(flat, self._own, group=self._ranks)
        sizes = [math.prod(shape) for shape in self._shapes]
        for weight, shape, values in zip(self._weights, self._shapes, flat[: sum(sizes)].split(sizes)):
            weight.data = values.view(shape)
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        for weight in self._weights:
            weight.data = self._own.new_empty(0)


def frozen_bytes(architecture: Architecture, dtype: torch.dtype, shards: int) -> float:
    """Returns the most memory that the weights of a `FrozenModel` take on one of so many ranks."""
    with torch.device("meta"):
        model = TnlForCausalLM(TnlConfig(**asdict(architecture)))
    largest = max(sum(x.numel() for x in part.parameters()) for part in (model.lm_head, *model.model.layers))
    return dtype.itemsize * (model.num_parameters() / shards + (largest if shards > 1 else 0))
