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

MOST_GRAPHS = 32  # This limits the compilations of a block. Each kind needs one, or several with segments.


class Compiler:
    """Manages the state of `torch.compile`, which is global to the process.

    PyTorch limits how often a function is compiled, and all models share `Block.forward`. So the compiler is reset
    between different kinds of model, but not between a sweep's jobs that can share a compilation.
    """

    _compiled_for: ClassVar[tuple | None] = None

    @classmethod
    def compile(cls, model: TnlForCausalLM, train: Train, packed: bool) -> None:
        cls.prepare(model, train, packed)
        model.compile_blocks(backend=inductor_for_flat_weights)

    @classmethod
    def prepare(cls, model: TnlForCausalLM, train: Train, packed: bool) -> None:
        """Resets the compiler if it last compiled another kind of model, and sets its options for the whole process."""
        kind = (model.config.architecture, train.precision, train.fused, train.recompute, train.segment_len, packed)
        if train.compile and kind != cls._compiled_for:
            torch.compiler.reset()
            cls._compiled_for = kind
            _cache_whole_graphs(model)
            # Otherwise a norm's epsilon would be a CPU tensor, whose C++ kernel adds 40 seconds to every start.
            torch._dynamo.config.specialize_float = True
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_GRAPHS)


def inductor_for_flat_weights(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Compiles with Inductor, and makes it check each weight's alignment as it checks that of the other inputs.

    Inductor would assume that a weight is aligned in every block if it is in the first. But ZeRO concatenates the
    weights, so a vector of a few values misaligns all that follow it.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner  # This import takes seconds.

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
