"""Compiles the delta rule's kernels for a GPU that is not there. Prints each one's shared memory and spills as JSON.

usage: compile_delta.py CAPABILITY [--per-channel] [--quick] [DTYPE,K,V ...]

By default it takes one shape for every launch setting. --quick stops at shared memory, and shows no spills.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from unittest import mock

import torch
from ahead_of_time import SHARED_BYTES, compile_launches, stop_at_allocation
from triton import knobs

from tnl.kernels.delta import op
from tnl.kernels.delta.forget_gate import ForgetGate
from tnl.kernels.delta.settings import choose_settings
from tnl.kernels.delta.step import delta_rule_step
from tnl.kernels.delta_rule import gated_delta_rule


def shape_of_each_setting(shared_bytes):
    sizes = (16, 32, 64, 128, 256)
    shapes = [(dtype, K, V) for dtype in (torch.bfloat16, torch.float32) for K in sizes for V in sizes]
    return list({choose_settings(K, V, dtype, shared_bytes): (dtype, K, V) for dtype, K, V in shapes}.values())


def launch_all(dtype, K, V, per_channel=False):
    """With every option that needs registers. A decay per channel has a gate."""
    q, v = (torch.empty(1, 64, 8, size, dtype=dtype, requires_grad=True) for size in (K, V))
    beta, state = torch.zeros(1, 64, 8), torch.empty(1, 8, K, V, requires_grad=True)
    log_decay, gate = (q, ForgetGate(beta[0, 0], state[0, :, :, 0], -5.0)) if per_channel else (beta, None)
    tokens, options = (q, q, v, log_decay, beta), {"backend": "triton", "normalize_qk": True, "gate": gate}
    with mock.patch("tnl.kernels.backend.triton_obstacle", return_value=None), mock.patch.object(op, "check_values"):
        o, final = gated_delta_rule(*tokens, initial_state=state, output_final_state=True, **options)
        torch.autograd.backward((o, final), (v, state))
        with torch.no_grad():
            delta_rule_step(*(x[:, :1] for x in tokens), state, **options)


def stack_bytes(kernel):
    """What each thread has spilled."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    capability = int(sys.argv[1])
    per_channel, quick = "--per-channel" in sys.argv, "--quick" in sys.argv
    if quick:
        stop_at_allocation()
    words = [word.split(",") for word in sys.argv[2:] if "," in word]
    asked = [(getattr(torch, dtype), int(K), int(V)) for dtype, K, V in words]
    for shape in asked or shape_of_each_setting(SHARED_BYTES[capability]):
        for kernel in compile_launches(partial(launch_all, *shape, per_channel), capability):
            usage = {"shared": kernel.metadata.shared, "spilled": None if quick else stack_bytes(kernel)}
            print(json.dumps({"shape": str(shape), "kernel": kernel.src.name, **usage}), flush=True)
