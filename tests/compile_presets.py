"""Compiles the kernels that the model presets launch, for GPUs that are not there. Prints a line of JSON for each.

It trains in bf16 and FP8, prefills and decodes with the real model code on the CPU. The kernels are recorded instead of
run, and the matmuls are skipped, so every value is zero.
"""

import argparse
import functools
import gc
import json
from contextlib import contextmanager
from dataclasses import asdict
from itertools import groupby
from unittest import mock

import torch
from ahead_of_time import recording_launches, stop_at_llvm_ir
from torch.utils._python_dispatch import TorchDispatchMode

from tnl.configs.catalogue import families
from tnl.configs.presets import preset_config
from tnl.kernels.dense.cross_entropy import token_losses
from tnl.kernels.dense.kl_divergence import linear_kl_divergence
from tnl.kernels.dense.likeliest import likeliest
from tnl.model.configuration import TnlConfig
from tnl.model.decoding.cache import TnlCache
from tnl.model.decoding.slots import Slots
from tnl.model.decoding.step import advance
from tnl.model.modeling import TnlForCausalLM
from tnl.model.parts.fused import misfit_widths
from tnl.training.optimizers.muon import orthogonalise
from tnl.training.step.fusing import use_fp8, use_fused

# Together these launch every kernel. The first has more ids than the largest tile of logits, and the others need few.
FIRST_PRESET = ("tnl", "model.vocab_size=16512")
OTHER_KERNELS = ("tnl", "model.linear_kernel=lightning1", "model.lrpe_layers=[]", "model.gate_rank=256")
EXPERTS = ("llama", "model.experts=2", "model.dense_layers=0", "model.expert_size=256")
FEWER_KEY_HEADS = ("delta", "model.state_key_heads=1")
QUICK_FAMILIES = ("delta_hybrid", "gla", "hgrn", "kda_hybrid", "llama", "mamba", "mamba2", "sparse", "windowed")
TOKENS = 32
DECODING_BATCHES = (1, 64, 65)  # each takes another kernel


class WithoutMatmuls(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.mm.default:
            return args[0].new_zeros(len(args[0]), args[1].shape[1])
        if op is torch.ops.aten.linalg_vector_norm.default and args[1] == torch.inf:
            return torch.zeros(())
        if op in (torch.ops.aten.addmm_.default, torch.ops.aten.mm.out):
            return (kwargs or {}).get("out", args[0])
        return op(*args, **kwargs or {})


@contextmanager
def triton_on_the_cpu():
    with (
        mock.patch("tnl.kernels.backend.triton_obstacle", return_value=None),
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),  # no kernel fills them
        mock.patch("tnl.kernels.sublayers.launcher.matmul", skipped_matmul),
        mock.patch("tnl.model.mixers.softmax.SoftmaxAttention._leaves_rows_to_pytorch", return_value=False),
        WithoutMatmuls(),
    ):
        yield


def skipped_matmul(a, b, dtype, **_):
    return torch.zeros(len(a.rows), len(b.rows), dtype=dtype)


@functools.cache
def shortened_config(preset, *overrides):
    """Returns a preset with only as many layers as it takes to have one of each kind."""
    architecture = preset_config(preset, "model.backend=triton", "model.vocab_size=128", *overrides).model
    layers = max(len(architecture.mixers), 1 + len(architecture.lrpe_layers))
    return TnlConfig(**asdict(architecture) | {"num_hidden_layers": layers})


def model_of_zeros(config):
    with torch.device("meta"):
        model = TnlForCausalLM(config).bfloat16()
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.zero_()
    return model


def train_and_generate(model):
    budgets = [block.mixer.budget.keys for block in model.model.layers if hasattr(block.mixer, "budget")]
    ids = torch.zeros(1, TOKENS + max(budgets, default=0), dtype=torch.long)  # A sparse layer picks only past that.
    with mock.patch("torch.compiler.is_compiling", return_value=True):  # as a bf16 run does unless it is fused
        model(ids, targets=ids).loss.backward()
    with torch.no_grad():
        token_losses(model.lm_head.weight[:TOKENS], model.lm_head.weight, ids[0, :TOKENS], "triton")
        linear_kl_divergence(*[model.lm_head.weight[:TOKENS], model.lm_head.weight] * 2, ids[0, :TOKENS], 0, "triton")
        likeliest(torch.zeros(2, model.config.vocab_size), torch.zeros(model.config.vocab_size), "triton")
        for shape in ((2, 32, 64), (2, 64, 32)):
            orthogonalise(torch.zeros(shape, dtype=torch.bfloat16), 1.0, "triton")
        cache = TnlCache()
        for _ in ("from no state", "from a state"):
            model(ids, cache=cache, logits_to_keep=1)
        for rows in DECODING_BATCHES:
            advance(model, ids.new_zeros(rows), Slots.empty(model.model.layers, rows, TOKENS, ids.device))
    for use in () if misfit_widths(model.config.architecture) else (use_fused, use_fp8):  # A run refuses those.
        use(model, torch.bfloat16)
        model(ids, targets=ids).loss.backward()


def preset_launches(capability, size, names):
    """Returns the distinct launches of these families at one size."""
    with recording_launches(capability) as launches:
        for family, *overrides in (FIRST_PRESET, OTHER_KERNELS, FEWER_KEY_HEADS, EXPERTS, *((name,) for name in names)):
            model = model_of_zeros(shortened_config(f"{family}_{size}", *overrides))
            with triton_on_the_cpu():
                train_and_generate(model)
    return list({(launch.source.hash(), str(launch.options)): launch for launch in launches}.values())


def kernel_of(launch):
    return f"{launch.source.fn.module}.{launch.source.name}"


def traits(launch):
    """Returns what sets a launch's code apart: its switches, its optional pointers and the tile of its state."""
    source = launch.source
    constants = {source.fn.arg_names[index]: value for (index,), value in source.constants.items()}
    switches = {item for item in constants.items() if isinstance(item[1], bool | str)}
    pointers = {(name, kind != "constexpr") for name, kind in source.signature.items() if name.isupper()}
    return {*switches, *pointers, ("tile", (constants.get("BK"), constants["BV"]) if "BV" in constants else None)}


def fullest(launches):
    """Returns the launch that has the most of its kernel's optional code switched on."""
    return [max(launches, key=lambda launch: sum(value is True for _, value in traits(launch)))]


def covering(launches):
    """Returns a few launches of a kernel that between them have every trait."""
    chosen = []
    missing = set().union(*map(traits, launches))
    while missing:
        chosen.append(max(launches, key=lambda launch: len(traits(launch) & missing)))
        missing -= traits(chosen[-1])
    return chosen


def report(launch):
    found = {"capability": launch.target.arch, "kernel": kernel_of(launch)}
    try:
        metadata = launch.compile().metadata
    except Exception as error:  # Triton has no common type for them
        return found | {"error": str(error)}
    return found | {"shared_bytes": metadata.shared, "tensor_memory_columns": metadata.tmem_size}


if __name__ == "__main__":
    gc.freeze()  # or each full collection, and the exit, would search the libraries
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", type=int, nargs="+", help="such as 100 for sm_100")
    parser.add_argument("--size", default="0.4b")
    parser.add_argument("--quick", action="store_true", help="one launch of each kernel, only as far as LLVM IR")
    arguments = parser.parse_args()
    names, choose = (QUICK_FAMILIES, fullest) if arguments.quick else (families(), covering)
    if arguments.quick:
        stop_at_llvm_ir()
    for capability in arguments.capabilities:
        launches = sorted(preset_launches(capability, arguments.size, names), key=kernel_of)
        for _, of_one_kernel in groupby(launches, kernel_of):
            for launch in choose(list(of_one_kernel)):
                print(json.dumps(report(launch)), flush=True)
