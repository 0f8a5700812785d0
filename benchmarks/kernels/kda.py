"""Builds the cases of the study `kda`: our delta rule with a decay per channel, and its peers at their best."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.delta.forget_gate import ForgetGate
from ...kernels.delta_rule import gated_delta_rule

FLOOR = -5.0
# The gate's biases rise over the channels of each head, from one that keeps nearly everything to one at the floor.
# Our kernels then take their smallest fast blocks, and can skip no chunk of a long sequence.
BIASES = (-12.0, 4.0)

Case = tuple[str, Callable[..., Tensor], list[Tensor]]  # a name, a kernel, and its inputs


def kda_cases(random: Callable[[], Tensor], with_fla: bool) -> Iterator[Case]:
    """Yields each kernel on the same inputs. `random` draws a tensor `[B, T, H, K]`."""
    q, k = (F.normalize(random(), dim=-1) for _ in range(2))
    v, logits = random(), random()
    beta = torch.rand(v.shape[:3], device=v.device)
    _, _, H, K = k.shape
    gate = ForgetGate(beta.new_zeros(H), torch.linspace(*BIASES, K, device=v.device).repeat(H, 1), FLOOR)
    exact = gate.log_decay(logits)
    given = [q, k, v, exact.to(q.dtype), beta]
    gated = [q, k, v, logits, beta, gate.log_rate, gate.bias]

    yield "KDA", _ours, given
    yield "KDA, gate inside", lambda *x: _ours(*x[:5], gate=ForgetGate(x[5], x[6], FLOOR)), gated
    yield "KDA, decays down to -20", _ours, [q, k, v, 4 * given[3], beta]
    if with_fla:
        yield "fla-core", _fla, given
        yield "fla-core, transposed state", lambda *x: _fla(*x, state_v_first=True), given
        yield "fla-core, recomputing", lambda *x: _fla(*x, disable_recompute=False), given
        inside = {"use_gate_in_kernel": True, "lower_bound": FLOOR}
        yield "fla-core, gate inside", lambda *x: _fla(*x[:5], A_log=x[5], dt_bias=x[6].flatten(), **inside), gated
    if has_cudnn(v.device):
        yield "cuDNN", cudnn_rule("kimi_delta_attention", v), [q, k, v, exact, beta]  # It needs decays in fp32.


def has_cudnn(device: torch.device) -> bool:
    """Returns whether nvidia-cudnn-frontend is installed, and can run."""
    return device.type == "cuda" and importlib.util.find_spec("cudnn") is not None


def cudnn_rule(name: str, like: Tensor) -> Callable[..., Tensor]:
    """Returns one of cuDNN's delta rules, for inputs with the rows and the length of this tensor."""
    B, T = like.shape[:2]
    cu_seqlens = torch.arange(B + 1, dtype=torch.int32, device=like.device) * T

    def rule(*inputs: Tensor) -> Tensor:
        ops = importlib.import_module("cudnn.linear_attention.ops")  # If this fails, the case's row says why.
        return getattr(ops, name)(*(x.flatten(0, 1) for x in inputs), cu_seqlens, scale=1.0)[0].unflatten(0, (B, T))

    return rule


def _ours(*inputs: Tensor, **options: Any) -> Tensor:
    q, k, v, log_decay, beta = inputs
    return gated_delta_rule(q, k, v, log_decay, beta, **options)[0]


def _fla(*inputs: Tensor, **options: Any) -> Tensor:
    from fla.ops.kda import chunk_kda

    return chunk_kda(*inputs, scale=1.0, **{"safe_gate": True, "disable_recompute": True} | options)[0]
