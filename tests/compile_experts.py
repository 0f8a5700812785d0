"""Compiles the experts' kernels for a GPU that is not there. Prints each launch's shared memory, registers and spills.

usage: compile_experts.py CAPABILITY [PRECISION ...]    of fp8, bf16 and fp32; by default all that the GPU has
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
from ahead_of_time import recording_launches
from triton import knobs

from tnl.kernels.experts.mixture import Glus, Mixture
from tnl.kernels.experts.rule import Rule
from tnl.kernels.experts.sublayer import add_mixture
from tnl.kernels.sublayers.context import Context, Fp8Context

D, WIDTH, TOKENS = 1024, 768, 64


def launch_all(precision):
    """Trains and decodes SGLU experts under a sigmoid router, and SwiGLU ones with a shared expert under a softmax."""
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16

    def zeros(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    context = Fp8Context("triton", torch.device("cpu")) if precision == "fp8" else Context("triton")
    routed, shared = (Glus(zeros(count, 2 * WIDTH, D), zeros(count, D, WIDTH)) for count in (32, 1))
    plain = Mixture(zeros(32, D), torch.zeros(32), Rule(4, False, True, 1.0), routed, None, None, False, "triton")
    gated = plain._replace(rule=Rule(8, True, True, 1.0), shared=shared, shared_gate=zeros(1, D), silu=True)
    x = zeros(TOKENS, D)
    for mixture in (plain, gated):
        add_mixture(x, mixture, eps=1e-6, recompute=False, context=context)[0].backward(x.detach())
        mixture.step(x[:1].detach(), x[:1].detach())


def report(launch):
    kernel = launch.compile()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"kernel": kernel.src.name, "shared_bytes": kernel.metadata.shared, "registers": registers, "spills": stack}


if __name__ == "__main__":
    capability = int(sys.argv[1])
    for precision in sys.argv[2:] or ["bf16", "fp32", "fp8"][: 3 if capability >= 89 else 2]:
        with (
            recording_launches(capability) as launches,
            mock.patch("tnl.kernels.backend.triton_obstacle", return_value=None),
            mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),  # no kernel fills them
        ):
            launch_all(precision)
        own = {launch.source.hash(): launch for launch in launches if ".experts." in launch.source.fn.module}
        for launch in own.values():
            print(json.dumps({"precision": precision} | report(launch)), flush=True)
