"""Compiles kernel launches for a GPU that is not there, with the launch settings that it would get.

As a script, it compiles the largest shapes and prints the most shared memory that each kernel needs.

usage: ahead_of_time.py CAPABILITY [--quick]    --quick stops once shared memory is allocated
"""

import gc
import json
import sys
from contextlib import contextmanager, suppress
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler
from triton.compiler import ASTSource
from triton.runtime import jit

from tnl.kernels import gpu
from tnl.kernels.baselines import quadratic_triton
from tnl.kernels.dense import few_rows_triton, target_scores_triton
from tnl.kernels.dense.few_rows import Rows
from tnl.kernels.gla import launcher as gla_launcher
from tnl.kernels.handover import Slot
from tnl.kernels.latent import step_triton as latent_triton
from tnl.kernels.lightning import launcher
from tnl.kernels.lightning.settings import span_count
from tnl.kernels.recurrence import scan_triton
from tnl.kernels.recurrence.chunks import Chunks
from tnl.kernels.selective import scan_triton as selective_triton
from tnl.kernels.short_conv import norm_conv_triton, silu_conv_triton
from tnl.kernels.short_conv.reference import Conv
from tnl.kernels.short_conv.silu_conv_parts import Part
from tnl.kernels.sublayers.context import Context, Fp8Context
from tnl.kernels.sublayers.matrix import E4M3
from tnl.kernels.window import heads_triton, ring_triton

# By compute capability: the A100, A10, L40S, H100, B200, B300 and RTX PRO 6000.
MULTIPROCESSORS = {80: 108, 86: 72, 89: 142, 90: 132, 100: 148, 103: 148, 120: 188}
SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 103: 232_448, 120: 101_376}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100 and sm_103


class Launch(NamedTuple):
    source: ASTSource  # the kernel, specialised on its arguments as Triton would do it on the GPU
    target: GPUTarget
    options: dict

    def compile(self):
        with driver_for(self.target):
            return triton.compile(self.source, self.target, self.options)


def driver_for(target):
    """Gives Triton a driver that reports this target. Its device is new, so each kernel asks for the target again."""
    driver = mock.Mock(get_current_target=lambda: target)
    return mock.patch.object(triton.runtime.driver, "_active", driver)


@contextmanager
def recording_launches(capability):
    """Records each kernel launch within it and runs none. Triton and our launch settings both see that GPU."""
    launches = []
    absent = gpu.Gpu(MULTIPROCESSORS[capability], SHARED_BYTES[capability], has_tensor_memory=capability // 10 == 10)
    run = jit.JITFunction.run

    def record(source, target, options):
        launches.append(Launch(source, target, options))

    with (
        driver_for(GPUTarget("cuda", capability, 32)),
        mock.patch.object(jit.JITFunction, "run", lambda kernel, warmup, **rest: run(kernel, warmup=True, **rest)),
        mock.patch("triton.compiler.compile", record),
        mock.patch.object(gpu, "Gpu", lambda **_: absent),
    ):
        gpu.gpu_of.cache_clear()
        span_count.cache_clear()
        yield launches


def compile_launches(launch, capability):
    """Calls `launch()` with every kernel compiled instead of run, and returns the compiled kernels."""
    with recording_launches(capability) as launches:
        launch()
    return [recorded.compile() for recorded in launches]


def stop_at_llvm_ir():
    """Skips ptxas, and all that optimises LLVM IR. Triton has lowered the kernel and allocated its memory by then."""
    lower = compiler.CUDABackend.make_llir

    def lower_without_optimising(*arguments):
        with mock.patch.multiple(compiler.passes.common, add_canonicalizer=mock.DEFAULT, add_cse=mock.DEFAULT):
            return lower(*arguments)

    compiler.CUDABackend.make_llir = lower_without_optimising
    knobs.compilation.disable_line_info = True
    compiler.llvm.optimize_module = lambda *_: None
    compiler.CUDABackend.make_ptx = lambda self, source, metadata, *_: metadata.update(name="unfinished") or ""
    compiler.CUDABackend.make_cubin = lambda *_: b""
    knobs.cache.dir += "-unfinished"  # so that no real run loads these


def stop_at_allocation():
    """Ends each compilation as soon as its shared memory is known, which halves the time once more."""
    stop_at_llvm_ir()
    lower = compiler.CUDABackend.make_llir

    class Allocated(Exception):
        pass

    def allocate(backend, module, metadata, *arguments):
        def run_the_passes_so_far(passes, *_):
            passes.run(module, "allocate")
            raise Allocated

        with (
            mock.patch.object(compiler.nvidia.passes.ttgpuir, "add_to_llvmir", run_the_passes_so_far),
            suppress(Allocated),
        ):
            lower(backend, module, metadata, *arguments)
        metadata["shared"] = module.get_int_attr("ttg.shared")
        return ""

    compiler.CUDABackend.make_llir = allocate
    knobs.cache.dir += "-allocated"


def forward_and_backward(K, V, dtype, silu=False, states=False, per_token=False):
    q, v = torch.empty(64, 8, K, dtype=dtype), torch.empty(64, 8, V, dtype=dtype)
    state = torch.empty(1, 8, K, V) if states else None
    shared = (torch.zeros((64, 8) if per_token else 8), state, torch.tensor([0, 64]).int(), 1.0)
    _, _, carry = launcher.forward(q, q, v, *shared, states, silu)
    launcher.backward((q, q, v), (q, q, v), *shared, carry, v, state, silu)


def largest_shapes():
    forward_and_backward(128, 128, torch.bfloat16, silu=True, states=True)
    forward_and_backward(256, 128, torch.bfloat16)
    forward_and_backward(256, 128, torch.bfloat16, per_token=True)
    q = torch.empty(64, 8, 256, dtype=torch.bfloat16)
    quadratic_triton.launch(q, q, q, torch.zeros(8), torch.zeros(64).int(), False)
    a = torch.empty(8, 64, 1024, dtype=torch.bfloat16)
    scan_triton.backward(a, a, a[:, 0], a)


def channel_decay_shapes(dtype=torch.bfloat16):
    """Its tiles are the same for all larger heads."""
    q = torch.empty(64, 8, 128, dtype=dtype)
    for log_dtype in dict.fromkeys((dtype, torch.float32)):  # wider logs have kernels of their own
        inputs = (q, q, q, q.to(log_dtype), None, torch.tensor([0, 64]).int(), 1.0)
        _, _, scores = gla_launcher.forward(*inputs)
        gla_launcher.backward(*inputs, scores, q, None)


def selective_shapes():
    u, B = (torch.empty(64, width, dtype=torch.bfloat16) for width in (2048, 16))
    tensors, chunks = (u, u, torch.empty(2048, 16), B, B), Chunks.of(torch.tensor([0, 64]), total=64, size=32)
    _, _, entering = selective_triton.forward(*tensors, None, chunks)
    selective_triton.backward(*tensors, entering, chunks, u, None)


def sublayer_shapes():
    """Launches the steps that need the most shared memory, in FP8 and in bf16."""
    x = torch.empty(256, 1024, dtype=torch.bfloat16)
    for context in (Fp8Context("triton", x.device), Context("triton")):
        steps = context.steps
        n, square = (context.activation((rows, 1024), x, 1.0) for rows in (256, 1024))
        steps.add_matmul(n, square, x)
        factors, hidden = context.activation((256, 2048), x, 1.0), context.activation(x.shape, x, 1.0, transposed=True)
        dy, gradient = context.cast_gradient(x), context.gradient((256, 2048), x)
        steps.glu_backward_matmul(dy, square, False, None, factors, hidden, gradient, context.saturated)
    steps.gated_norm_backward(x, x, x[:, :128], x.new_empty(1024, 128), torch.empty(256), hidden)


def windowed_shapes(d=1024, fp8=True):
    x, tokens = torch.empty(64, d, dtype=torch.bfloat16), torch.zeros(64, dtype=torch.int32)
    conv = Conv(torch.empty(4, d), x.view(-1, 1, d), tokens, tokens, tokens)
    n, scale = (x.to(E4M3), torch.ones(())) if fp8 else (x, None)
    inverse_rms = norm_conv_triton.forward(x, conv, 1e-6, n, n=n if fp8 else None, scale=scale)
    norm_conv_triton.backward(x, n, inverse_rms, conv, scale=scale, d_residual=x if fp8 else None)
    parts = [Part(first=0, width=d, head_size=128, normalize=True, factors=None)]
    silu_conv_triton.backward(silu_conv_triton.forward(x, conv, None, parts), x, conv, None, parts, Slot(x))
    q, waves, gain = x.view(64, -1, 128), torch.empty(64, 2, 64), torch.empty(128)
    heads_triton.forward(q, q, waves, gain, 1e-6)
    heads_triton.backward(q, q, q, waves, gain, 1e-6)


def scoring_shapes():
    x = torch.empty(64, 1024, dtype=torch.bfloat16)
    target_scores_triton.launch(x, x.new_empty(4224, 1024), torch.zeros(64, dtype=torch.int64))


def decoding_shapes():
    for count in (1, 64):
        x, matrix = torch.empty(count, 2816, dtype=torch.bfloat16), torch.empty(1024, 2816, dtype=torch.bfloat16)
        few_rows_triton.matmuls(Rows(x, eps=1e-6, weight=x[0]), [matrix, matrix[:128]])
        few_rows_triton.add_matmul(Rows(x, gate=x, activation="silu"), matrix, x.new_empty(count, 1024))
    q, ring = x.new_empty(1, 8, 128), x.new_empty(1, 4096, 4, 128)
    ring_triton.launch(q, q[:, :2], q[:, :2], ring, torch.zeros(1, dtype=torch.int64))
    latent_shapes(rank=512)


def latent_shapes(rank=1024):
    q, cache = (torch.empty(1, count, rank + 64, dtype=torch.bfloat16) for count in (8, 4096))
    latent_triton.launch(q, q[:, 0], cache, torch.zeros(1, dtype=torch.int64), rank, 1.0)


# By capability. 8.9 has the memory and the settings of 8.6, and adds FP8. What takes little compiles for one card.
LAUNCHES = {
    80: [largest_shapes],
    86: [largest_shapes, channel_decay_shapes, scoring_shapes, latent_shapes],
    89: [sublayer_shapes],
    90: [largest_shapes, sublayer_shapes, channel_decay_shapes, selective_shapes, windowed_shapes, decoding_shapes],
}

if __name__ == "__main__":
    gc.freeze()  # or each full collection, and the exit, would search the libraries
    capability = int(sys.argv[1])
    if "--quick" in sys.argv:
        stop_at_allocation()
    kernels = [kernel for launch in LAUNCHES[capability] for kernel in compile_launches(launch, capability)]
    print(json.dumps({k.src.name: k.metadata.shared for k in sorted(kernels, key=lambda k: k.metadata.shared)}))
