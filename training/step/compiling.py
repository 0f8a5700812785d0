"""Compiles a model's blocks, in a process that may train several models in turn."""

import inspect
from pathlib import Path
from typing import Any, ClassVar

import torch
import xxhash
from torch._functorch import config as functorch_config

from ...configs.schema import Train
from ...model.modeling import TnlForCausalLM
from ...model.stack import components_of

MOST_GRAPHS = 32  # of `Block.forward`: each kind of block has one, and in segments several


class Compiler:
    """Stands for PyTorch's compiler, of which a process has one.

    That limits how often a function is compiled, and all models share `Block.forward`. So it must forget one kind of
    model before the next, yet not between a sweep's jobs that can share a compilation.
    """

    _compiled_for: ClassVar[tuple | None] = None

    @classmethod
    def compile(cls, model: TnlForCausalLM, train: Train, packed: bool) -> None:
        cls.prepare(model, train, packed)
        model.compile_blocks(backend=inductor_for_flat_weights)

    @classmethod
    def prepare(cls, model: TnlForCausalLM, train: Train, packed: bool) -> None:
        """Makes it forget what it compiled for another kind of model, and sets its options for the whole process."""
        kind = (model.config.architecture, train.precision, train.recompute, train.segment_len, packed)
        if train.compile and kind != cls._compiled_for:
            torch.compiler.reset()
            cls._compiled_for = kind
            _cache_whole_graphs(model)
            # Or a norm's epsilon would be a tensor on the CPU, and its C++ kernel would cost every start 40 seconds.
            torch._dynamo.config.specialize_float = True
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_GRAPHS)


def inductor_for_flat_weights(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """PyTorch's compiler, made to check each weight's address as it checks those of the other inputs.

    It would take a weight to be aligned in every block because it is in the first. But ZeRO lays the weights end to
    end, so a vector of a few values shifts all that follow it.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner  # which takes seconds

    def without_static_inputs(*arguments: Any, **options: Any) -> Any:
        options["static_input_idxs"] = ()
        return compile_fx_inner(*arguments, **options)

    return compile_fx(graph, inputs, inner_compile=without_static_inputs)


def _cache_whole_graphs(model: TnlForCausalLM) -> None:
    """Lets a later run load the forward and backward graphs from PyTorch's cache, and not only their kernels.

    PyTorch's key does not see the code of an op's backward pass, so the source becomes part of it.
    """
    package = Path(__file__).parents[2]
    sources = {*package.glob("kernels/**/*.py"), *package.glob("model/**/*.py")}
    sources |= {Path(inspect.getfile(layer)) for layer in components_of(model.config.architecture).values()}
    code = b"".join(path.read_bytes() for path in sorted(sources) if path.is_file())
    torch.compiler.config.cache_key_tag = f"tnl-{xxhash.xxh3_64_hexdigest(code)}"
    functorch_config.autograd_cache_allow_custom_autograd_functions = True
