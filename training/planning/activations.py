"""Measures what a block saves for its backward pass, by running it on the meta device."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...kernels.sublayers.context import Context, Fp8Context
from ...model.architecture import Architecture
from ...model.block import Block
from ...model.layout import Layout
from ...model.parameters import initialise
from ...model.parts.fused import FusedResidual
from ...model.parts.residual import is_costly
from ..hardware import DTYPES

log = logging.getLogger(__name__)

# Where to run a block, in order of preference. A user's layer may read its tensors' values, and meta tensors have none.
DEVICES_AND_BACKENDS = (("meta", "triton"), ("meta", "torch"), ("cpu", "torch"))
CPU_TOKENS = 256  # the longest row that is measured on the CPU
# How much more than `_Trace` predicts a compiled block takes, fitted to the peaks of runs on an H200.
COMPILED_MARGIN = {"none": 1.04, "elementwise": 1.01, "mlp": 1.01, "full": 1.0}
# Outside activation checkpointing, the compiler saves some of a mixer's elementwise results that `_Trace` expects it to
# recompute. They add up to this share to what a block saves. Mamba's add the most among tnl's mixers.
KEPT_ELEMENTWISE = 0.32


class Mode(NamedTuple):
    precision: str
    compiled: bool
    fused: bool = False  # whether passes in the model's dtype run on the fused sublayers

    @property
    def trains_fused(self) -> bool:
        return self.fused or self.precision == "fp8"


def saved_bytes(architecture: Architecture, layer: int, mode: Mode, rows: int, length: int) -> dict[str, float]:
    """Returns the bytes that one block saves for a micro-batch, at each level of recomputation."""
    for device, backend in DEVICES_AND_BACKENDS:
        try:
            block = _block(replace(architecture, backend=backend), layer, mode, device)
            if device == "meta":
                # A layer that launches a Triton kernel itself must fail here, and not read from address 0 on a GPU.
                with mock.patch.object(Tensor, "data_ptr", side_effect=RuntimeError):
                    return _measure(block, architecture, mode, rows, length)
            short = min(length, CPU_TOKENS)
            one, two = (_measure(block, architecture, mode, count, short) for count in (1, 2))
            return {level: one[level] + (two[level] - one[level]) * (rows * length / short - 1) for level in one}
        except Exception as error:  # a user's layer may raise anything on a device that it was not written for
            failure = error
    stand_in = replace(architecture, mixers=["hgrn"], feed_forward="glu", experts=0, options={})
    _warn_once(
        f"A block of {architecture.layer_mixers[layer]} and {architecture.layer_feed_forwards[layer]} does not run "
        f"on a CPU ({failure}), so its memory is estimated as that of hgrn and glu. Set train.recompute yourself."
    )
    return _measure(_block(stand_in, layer, mode, "meta"), stand_in, mode, rows, length)


_warn_once = functools.cache(log.warning)


def _block(architecture: Architecture, layer: int, mode: Mode, device: str) -> Block:
    with torch.random.fork_rng(devices=[]), torch.device(device):
        block = Block(architecture, layer)
        if device == "cpu":
            block.apply(lambda module: initialise(module, architecture.initializer_range))
    if mode.trains_fused:
        context = Fp8Context("torch", torch.device(device)) if mode.precision == "fp8" else Context("torch")
        block.fused = FusedResidual(block, architecture, context, is_last=False)
    return block.to(DTYPES[mode.precision])


def _measure(block: Block, architecture: Architecture, mode: Mode, rows: int, length: int) -> dict[str, float]:
    """Measures one block. Running the compiler would take seconds, so `_Trace` works out what it would save."""
    trace = _run(block, mode, rows, length, "none")
    everything = trace.size(trace.saved_if_compiled() if mode.compiled else trace.saved)
    if mode.trains_fused:  # There, a layer's kernels decide what is recomputed.
        lean = _run(block, mode, rows, length, "mlp")
        elementwise, mlp = everything, lean.size(lean.saved_if_compiled() if mode.compiled else lean.saved)
    else:
        costly = trace.sources_of(trace.saved) if mode.compiled else trace.costly_results
        elementwise, mlp = trace.size(costly), trace.size(costly & trace.before_mlp)
    sizes = {"none": everything, "elementwise": elementwise, "mlp": mlp, "full": trace.input_bytes}
    if not mode.compiled:
        return dict(sizes)
    kept = 0.0
    if block.mixer.gains_from_compiling(architecture):
        kept = min(KEPT_ELEMENTWISE * everything, max(0, trace.size(trace.saved) - everything))
    not_checkpointed = ("none", "elementwise", "mlp") if mode.trains_fused else ("none",)
    return {level: size * COMPILED_MARGIN[level] + kept * (level in not_checkpointed) for level, size in sizes.items()}


def _run(block: Block, mode: Mode, rows: int, length: int, level: str) -> "_Trace":
    weight = next(block.parameters())
    block.recompute = level
    layout = block.mixer.prepare(Layout.of_rows(rows, length, None, weight.device))
    x = weight.new_ones(rows * length, *block.mixer_norm.normalized_shape).requires_grad_()
    ids = torch.zeros_like(layout.positions)
    trace = _Trace(x)
    with trace.recording(block), mock.patch.object(torch.compiler, "is_compiling", lambda: mode.compiled):
        block(x, layout._replace(places=layout.token_places(), input_ids=ids), None, want_state=False)
    return trace


class _Trace(TorchDispatchMode):
    """Follows the storages that a forward pass creates. Each is known by its address in C++.

    The *sources* of a storage are the results of costly ops, such as matmuls, from which only cheap ops lead to it.
    With `recompute=elementwise`, the compiler saves the sources of what autograd would save. With `recompute=none` it
    also saves the inputs of costly ops.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._storages: dict[int, torch.UntypedStorage] = {}  # kept alive, so that no address is used twice
        self._sources: dict[int, set[int]] = {}
        self._costly_inputs: set[int] = set()
        self.saved: set[int] = set()
        self.costly_results: set[int] = set()
        self.before_mlp: set[int] = set()
        self.input_bytes = x.nbytes
        self._note(x, sources=None)

    @contextmanager
    def recording(self, block: Block) -> Iterator[None]:
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(lambda x: self.saved.add(_address(x)), lambda x: x),
            block.mlp.register_forward_pre_hook(lambda *_: self.before_mlp.update(self._storages)),
            self,
        ):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        results = op(*args, **kwargs or {})
        inputs = {_address(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        # Gradients are off inside an autograd.Function, whose steps stand for a fused kernel that is never recomputed.
        is_opaque = is_costly(op) or (op.namespace == "aten" and not torch.is_grad_enabled())
        if is_opaque:
            self._costly_inputs |= inputs
        for x in tree_leaves(results):
            if isinstance(x, Tensor) and _address(x) not in inputs:  # a view or an in-place op creates nothing
                self._note(x, sources=None if is_opaque else self.sources_of(inputs))
        return results

    def sources_of(self, addresses: set[int]) -> set[int]:
        return {source for address in addresses for source in self._sources.get(address, ())}

    def saved_if_compiled(self) -> set[int]:
        return self.sources_of(self.saved) | (self.saved & self._costly_inputs)

    def size(self, addresses: set[int]) -> int:
        """Returns the bytes of those that the pass created. Weights, for example, were there before."""
        return sum(self._storages[address].nbytes() for address in addresses & self._storages.keys())

    def _note(self, x: Tensor, sources: set[int] | None) -> None:
        """Records a new storage. Without `sources`, it is a source itself."""
        self._storages[_address(x)] = x.untyped_storage()
        self._sources[_address(x)] = {_address(x)} if sources is None else sources
        if sources is None:
            self.costly_results.add(_address(x))


def _address(x: Tensor) -> int:
    return x.untyped_storage()._cdata
