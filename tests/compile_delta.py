"""Compiles the delta rule's kernels for a GPU that is not there. Prints each one's shared memory and spills as JSON.

usage: compile_delta.py CAPABILITY [DTYPE,K,V ...]    By default, one shape for every launch setting.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
from ahead_of_time import SHARED_BYTES, compile_launches
from triton import knobs

from tnl.kernels.delta import launcher, step_triton
from tnl.kernels.delta.passes import Call
from tnl.kernels.delta.settings import choose_settings


def shape_of_each_setting(shared_bytes):
    sizes = (16, 32, 64, 128, 256)
    shapes = [(dtype, K, V) for dtype in (torch.bfloat16, torch.float32) for K in sizes for V in sizes]
    return list({choose_settings(K, V, dtype, shared_bytes): (dtype, K, V) for dtype, K, V in shapes}.values())


def launch_all(dtype, K, V):
    """As a model does: normalised, and with states."""
    q, v = (torch.empty(64, 8, size, dtype=dtype) for size in (K, V))
    gate, state = torch.zeros(64, 8), torch.empty(1, 8, K, V)
    passes = launcher.prepare(Call(q, q, v, gate, gate, torch.tensor([0, 64]).int(), 1.0, True), want_gradients=True)
    passes.forward(state, want_final=True)
    passes.backward(state, v, state, want_initial=True)
    step_triton.launch(q[None, :1], q[None, :1], v[None, :1], gate, gate, state, scale=1.0, normalize=True)


def stack_bytes(kernel):
    """What each thread has spilled."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    capability = int(sys.argv[1])
    asked = [(getattr(torch, dtype), int(K), int(V)) for dtype, K, V in (word.split(",") for word in sys.argv[2:])]
    for shape in asked or shape_of_each_setting(SHARED_BYTES[capability]):
        for kernel in compile_launches(lambda shape=shape: launch_all(*shape), capability):
            usage = {"shared": kernel.metadata.shared, "spilled": stack_bytes(kernel)}
            print(json.dumps({"shape": str(shape), "kernel": kernel.name, **usage}), flush=True)
