"""Builds the model that a run trains. Under ZeRO-3 no rank ever holds more than its shard and one sublayer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ...configs.schema import Parallel
from ...model.base import TnlPreTrainedModel
from ...model.component import Component
from ...model.configuration import TnlConfig
from ...model.modeling import TnlForCausalLM
from ..parametrisation import scale_initial_weights
from ..world import World
from .experts import as_whole, share_of, sharing_experts
from .library import start_deepspeed
from .replicas import Replicas
from .settings import SHARDED_BUILD


def build_model(
    config: TnlConfig, world: World, parallel: Parallel, replicas: Replicas | None, weights: Mapping[str, Tensor] | None
) -> TnlForCausalLM:
    """Builds an fp32 model with these `weights`, or with random ones that are the same however it is sharded."""
    library = start_deepspeed(world.device)
    sharding: Any = nullcontext()
    if parallel.zero_stage == 3:
        group = replicas.sharing_group if replicas else None
        sharding = library.zero.Init(data_parallel_group=group, dtype=torch.float32, config_dict_or_path=SHARDED_BUILD)
    with world.device, sharding, sharing_experts(library, parallel.experts), _whole_while_initialised(library):
        model = TnlForCausalLM(config)
    if weights is not None:
        _load(model, weights, library)
    else:
        scale_initial_weights(model, config.architecture)
    return model


def cast_shards(model: nn.Module, dtype: torch.dtype) -> None:
    """Casts the weights that were built sharded. DeepSpeed casts only those that it shards itself."""
    for weight in model.parameters():
        if (shard := getattr(weight, "ds_tensor", None)) is not None:
            shard.data = shard.data.to(dtype)
            weight.data = weight.data.to(dtype)


@contextmanager
def _whole_while_initialised(library: Any) -> Iterator[None]:
    """Gathers each module's weights while they are initialised, since ZeRO-3 has left empty tensors in their place."""
    initialise = TnlPreTrainedModel._init_weights

    def gather_and_initialise(self: TnlPreTrainedModel, module: nn.Module) -> None:
        weights = list(module.parameters(recurse=isinstance(module, Component)))
        with library.zero.GatheredParameters(weights, modifier_rank=0), as_whole(getattr(module, "weight", None)):
            initialise(self, module)

    TnlPreTrainedModel._init_weights = gather_and_initialise  # type: ignore[method-assign]
    try:
        yield
    finally:
        TnlPreTrainedModel._init_weights = initialise  # type: ignore[method-assign]


@torch.no_grad()
def _load(model: nn.Module, weights: Mapping[str, Tensor], library: Any) -> None:
    """Loads a state dict one tensor at a time. A tied weight needs only its first name."""
    own = model.state_dict(keep_vars=True)
    first_names = {tensor: name for name, tensor in reversed(own.items())}
    if strays := sorted((set(weights) - set(own)) | (set(first_names.values()) - set(weights))):
        raise RuntimeError(f"These are in only one of the model and its initial weights: {', '.join(strays)}")
    for tensor, name in first_names.items():
        value = weights[name][share.experts] if (share := share_of(tensor)) else weights[name]
        with library.zero.GatheredParameters([tensor], modifier_rank=0):
            if value.shape != tensor.shape:
                raise RuntimeError(f"{name} has the shape {list(value.shape)}, and the model's {list(tensor.shape)}")
            tensor.copy_(value)
