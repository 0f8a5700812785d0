"""Generates greedily in vLLM: `python run_vllm.py EXPORT JOB.json RESULT.json`, in an environment that has vLLM.

On a GPU, this is vLLM as it is. vLLM's wheel has no compiled kernels for a CPU, so there the whole engine runs the
Triton kernels that it has for GPUs in Triton's interpreter, and its own PyTorch code in place of its CUDA kernels.
"""

import ast
import importlib
import inspect
import json
import os
import sys
from pathlib import Path
from unittest import mock

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
import torch

ON_GPU = torch.cuda.is_available()
LAYERS = "vllm.model_executor.layers"


def count_in_tensors(transformer, loop):
    """Makes the index of a loop over `range` a tensor, as it is in a compiled kernel. Assigning to it does so."""
    if ast.unparse(loop.iter).startswith("range("):
        [assignment] = ast.parse(f"{loop.target.id} = {loop.target.id}").body
        loop.body.insert(0, assignment)
    return transformer.generic_visit(loop)


def run_on_a_cpu():
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton although it finds no driver.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The changes below must hold in the engine's process.
    import triton.language as tl
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import ASTTransformer, InterpretedFunction
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend

    Autotuner.prune_configs = lambda self, _: self.configs[:1]  # Timing the launch settings needs a GPU.
    # A grid function of vLLM's writes to its argument, which only the interpreter would pass on to the kernel.
    launcher = InterpretedFunction.__getitem__
    InterpretedFunction.__getitem__ = lambda self, grid: launcher(
        self, (lambda x: grid({**x})) if callable(grid) else grid
    )
    ASTTransformer.visit_For = count_in_tensors
    torch.cuda.get_device_capability = lambda *_: (8, 0)  # Some launchers choose their tiles by it.
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # It only binds memory to a NUMA node.
    CpuPlatform.get_attn_backend_cls = lambda *_, attn_selector_config, **__: (
        Backend.TRITON_MLA if attn_selector_config.use_mla else Backend.TRITON_ATTN
    ).get_path()
    # These files choose between Triton and the missing kernels, some as they are imported.
    with mock.patch.object(CpuPlatform, "is_cpu", lambda self: False):
        for name in ("ops.causal_conv1d", "ops.mamba_ssm", "ops.ssd_combined"):
            importlib.import_module(f"{LAYERS}.mamba.{name}")
    gated_delta = importlib.import_module(f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn").QwenGatedDeltaNetAttention
    gated_delta.forward_cpu = gated_delta.forward_cuda
    dispatch = importlib.import_module(f"{LAYERS}.mamba.ops.ssu_dispatch")
    dispatch._BACKEND_REGISTRY[dispatch.MambaBackendEnum.CPU] = dispatch.TritonSSUBackend
    # The interpreter replaces the functions of `tl` while a kernel runs, which misses other names for them.
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.third_party.flash")]:
        for alias, x in list(vars(module).items()):
            if inspect.isfunction(x) and tl.core.is_builtin(x):
                setattr(module, alias, lambda *given, name=x.__name__, **named: getattr(tl, name)(*given, **named))
    return {
        "enforce_eager": True,
        "kv_cache_memory_bytes": 2**26,
        "max_num_seqs": 4,
        "compilation_config": {"custom_ops": ["none"]},
    }


def main(export, job_file, result_file):
    job = json.loads(Path(job_file).read_text())
    options = {"gpu_memory_utilization": 0.2} if ON_GPU else run_on_a_cpu()
    from vllm import LLM, SamplingParams

    llm = LLM(export, enable_prefix_caching=False, **options | job["options"])
    greedy = SamplingParams(temperature=0, max_tokens=job["tokens"], logprobs=0, ignore_eos=True)
    results = []
    for request in llm.generate(job["prompts"], greedy, use_tqdm=False):
        [output] = request.outputs
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs)]
        results.append({"prompt": request.prompt_token_ids, "tokens": list(output.token_ids), "logprobs": logprobs})
    Path(result_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
