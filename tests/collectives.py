"""Records the collectives of a training step."""

import inspect
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist
from torch import Tensor

KINDS = {
    "all_reduce": "all-reduce",
    "reduce_scatter_tensor": "reduce-scatter",
    "all_gather_into_tensor": "all-gather",
    "all_gather": "all-gather",
    "all_to_all_single": "all-to-all",
}


class Collective(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    size: int  # the bytes of the whole tensor or, in an all-to-all, those that leave this rank
    micro_batch: int  # the latest that had begun, from 1
    in_backward: bool  # it started while that backward pass still had layers to go

    @property
    def sent(self):
        """The bytes that leave one rank, with a ring algorithm."""
        if self.kind == "all-to-all":
            return self.size
        return (2 if self.kind == "all-reduce" else 1) * self.size * (len(self.ranks) - 1) / len(self.ranks)


class Tracer:
    """Enter `listening` before the first engine is built: DeepSpeed keeps the functions that it finds then."""

    def __init__(self):
        self.collectives, self._micro_batch, self._in_backward = [], 0, False

    @contextmanager
    def listening(self):
        with ExitStack() as stack:
            for name, kind in KINDS.items():
                stack.enter_context(mock.patch.object(dist, name, self._recorded(getattr(dist, name), kind)))
            yield

    def step(self, engine, batches, lr):
        """Takes a step, whose collectives the tracer then holds, and returns the tracer."""

        def embedded(_module, _inputs, output):
            self._micro_batch += 1
            output.register_hook(lambda _: setattr(self, "_in_backward", False))

        self.__init__()
        stack = engine.model.model
        with (
            stack.embed_tokens.register_forward_hook(embedded),
            stack.norm.register_forward_hook(lambda *_: setattr(self, "_in_backward", True)),
        ):
            engine.step(batches, lr)
        return self

    def _recorded(self, function, kind):
        def recorded(*args, **kwargs):
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            ranks = tuple(dist.get_process_group_ranks(given.get("group") or dist.group.WORLD))
            if len(ranks) > 1:
                size = _size(kind, given, ranks)
                self.collectives.append(Collective(kind, ranks, size, self._micro_batch, self._in_backward))
            return function(*args, **kwargs)

        return recorded


def _size(kind, given, ranks):
    if "tensor_list" in given:
        return sum(x.nbytes for x in given["tensor_list"])
    if kind != "all-to-all":
        return max(x.nbytes for x in given.values() if isinstance(x, Tensor))
    sent, splits = given["input"], given.get("input_split_sizes")
    staying = splits[ranks.index(dist.get_rank())] / max(1, len(sent)) if splits else 1 / len(ranks)
    return round(sent.nbytes * (1 - staying))
