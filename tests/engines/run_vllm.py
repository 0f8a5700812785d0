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


def mend_interpreter():
    """Makes Triton's interpreter take the code that its compiler takes, and launch it without a GPU."""
    import triton.language as tl
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import ASTTransformer, InterpretedFunction

    def visit_loop(transformer, loop):
        """Makes the index of a loop over `range` a tensor, as it is in a compiled kernel. Assigning to it does so."""
        if ast.unparse(loop.iter).startswith("range("):
            loop.body[:0] = ast.parse(f"{loop.target.id} = {loop.target.id}").body
        return transformer.generic_visit(loop)

    def run(kernel, *arguments, grid, plain=InterpretedFunction.run, **options):
        # The interpreter replaces the functions of `tl` while a kernel runs, which misses other names for them.
        for alias, x in list(kernel.fn.__globals__.items()):
            if inspect.isfunction(x) and tl.core.is_builtin(x):
                kernel.fn.__globals__[alias] = lambda *a, name=x.__name__, **b: getattr(tl, name)(*a, **b)
        # A grid function of vLLM's writes to its argument, which only the interpreter would pass on to the kernel.
        on_a_copy = (lambda named: grid({**named})) if callable(grid) else grid
        return plain(kernel, *arguments, grid=on_a_copy, **options)

    ASTTransformer.visit_For, InterpretedFunction.run = visit_loop, run
    Autotuner.prune_configs = lambda self, _: self.configs[:1]  # Timing the launch settings needs a GPU.
    torch.cuda.get_device_capability = lambda *_: (8, 0)  # Some launchers choose their tiles by it.


def choose_triton_kernels():
    """Wherever vLLM would call a compiled kernel for CPUs, makes it call its Triton kernel or its PyTorch code."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend

    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # It only binds memory to a NUMA node.
    CpuPlatform.get_attn_backend_cls = lambda *_, attn_selector_config, **__: (
        Backend.TRITON_MLA if attn_selector_config.use_mla else Backend.TRITON_ATTN
    ).get_path()
    with mock.patch.object(CpuPlatform, "is_cpu", lambda self: False):  # These files choose as they are imported.
        for name in ("causal_conv1d", "mamba_ssm", "ssd_combined"):
            importlib.import_module(f"vllm.model_executor.layers.mamba.ops.{name}")

    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.model_executor.layers.mamba.ops import ssu_dispatch
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl
    from vllm.v1.attention.backends.mla.triton_mla import TritonMLAImpl

    QwenGatedDeltaNetAttention.forward_cpu = QwenGatedDeltaNetAttention.forward_cuda
    ssu_dispatch._BACKEND_REGISTRY[ssu_dispatch.MambaBackendEnum.CPU] = ssu_dispatch.TritonSSUBackend
    TritonMLAImpl.do_kv_cache_update = CPUMLAImpl.do_kv_cache_update


def loop_over_experts():
    """Stands in for the one kernel that vLLM has neither in Triton alone nor in PyTorch: the chosen experts' GLUs.

    vLLM still loads their weights, routes the tokens and adds the shared experts.
    """
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    def apply(_, output, hidden_states, w1, w2, topk_weights, topk_ids, **__):
        gate, up = torch.einsum("nkod,nd->nko", w1[topk_ids].float(), hidden_states.float()).chunk(2, -1)
        inner = torch.nn.functional.silu(gate) * up * topk_weights[..., None]
        output.copy_(torch.einsum("nkdo,nko->nd", w2[topk_ids].float(), inner))

    CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None  # It packs them for that kernel.
    CPUUnquantizedExperts.apply = apply


def run_on_a_cpu():
    """Prepares this process, and returns the engine's options."""
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton although it finds no driver.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # These changes must hold in the engine's process.
    mend_interpreter()
    choose_triton_kernels()
    loop_over_experts()
    torch._dynamo.config.disable = True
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
