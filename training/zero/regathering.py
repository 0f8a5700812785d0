"""Lets ZeRO-3 gather a block's weights for any of its methods, and free them until the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks


class _View(NamedTuple):
    """A view of a weight that does not keep the weight's memory."""

    weight: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@contextmanager
def running_as_forward(module: nn.Module, function: Callable) -> Iterator[None]:
    """Makes a call of the module run this function. ZeRO's hooks surround only such a call."""
    module.forward = function
    try:
        yield
    finally:
        del module.forward


def call_as_forward(block: nn.Module, method: Callable, *arguments: Any) -> Any:
    """Calls a method of a block, with its weights gathered as for its forward pass."""
    with running_as_forward(block, method):
        return block(*arguments)


def keep_no_views_of_weights(block: nn.Module) -> None:
    """Makes the backward pass rebuild its views of the weights, after DeepSpeed has gathered those again.

    A view that autograd kept, such as a transposed matrix, would leave the whole model on every rank.
    """
    weights = list(block.parameters())

    def pack(x: Tensor) -> Tensor | _View:
        for weight in weights:
            offset = x.data_ptr() - weight.data_ptr()
            if x.dtype == weight.dtype and 0 <= offset < weight.nbytes:
                return _View(weight, x.shape, x.stride(), offset // weight.itemsize)
        return x.detach()

    hooks = saved_tensors_hooks(pack, _unpack)
    block.register_forward_pre_hook(lambda *_: hooks.__enter__())
    block.register_forward_hook(lambda *_: hooks.__exit__(), always_call=True)


def _unpack(kept: Tensor | _View) -> Tensor:
    if isinstance(kept, Tensor):
        return kept
    return kept.weight.detach().as_strided(kept.shape, kept.strides, kept.weight.storage_offset() + kept.offset)
