"""Builds a linear mixer from the weights of a softmax layer, so that it starts as near to that layer as it can."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..architecture import Architecture
from ..layout import Layout
from ..mixers.delta import GatedDeltaNet
from ..mixers.kda import KimiDeltaAttention
from ..mixers.linear import LinearAttention
from ..mixers.softmax import SoftmaxAttention
from ..mixers.sparse import SparseAttention
from ..parameters import initialise
from ..parts.rotary import head_size
from ..registry import find_mixer
from ..stack import check_architecture

# A student may choose these options of its new mixers. The others follow from the teacher's heads.
ADJUSTABLE = ("decay", "decay_schedule", "gate_rank", "kda_floor", "kda_rank")
FIRST_DECAY = 0.05  # Each head starts with `log a` at minus this, and so remembers about 20 tokens.
QK_RMS, V_RMS = 0.5, 0.3  # The convolution scales its inputs to these. SiLU is nearly linear for such small values.
OPEN_GATE = 1.28  # SiLU maps this to 1.
GATE_RIDGE, OUT_RIDGE = 0.01, 0.1  # as shares of the inputs' mean variance


class Sample(NamedTuple):
    """What a softmax layer read and gave on some text."""

    x: Tensor  # [N, d], after the block's norm
    y: Tensor  # [N, d]
    counts: Tensor  # bool [N], which leaves out padding and prompts
    layout: Layout


def hybrid_architecture(teacher: Architecture, mixers: list[str], options: Mapping[str, Any]) -> Architecture:
    """Returns a transformer's architecture with these mixers, one for each layer, and with these further `options`."""
    own: dict[str, Any] = {"mixers": mixers, "lrpe_layers": []}
    own |= {"base_width": None, "base_layers": None}  # A conversion's rates already follow the size of the weights.
    if "linear" in mixers:
        own["decay"] = "per_token"
    else:
        own["state_key_size"] = own["state_value_size"] = teacher.softmax_head_size
    if "sparse" in mixers:
        own["window"] = None
    own |= options
    if not {"softmax", "sparse"} & set(mixers):  # A run would warn that these have no effect.
        own |= {key: getattr(Architecture, key) for key in (*SoftmaxAttention.own_keys, *SparseAttention.own_keys)}
    architecture = replace(teacher, **own)
    check_architecture(architecture)
    return architecture


def kept_weights(block: dict[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """Returns the weights of a block that stays softmax. If it gains a gate, that starts as a constant 1/2."""
    if not architecture.softmax_gate or "mixer.gate.weight" in block:
        return block
    out = block["mixer.out.weight"]
    return block | {"mixer.gate.weight": out.new_zeros(out.shape[::-1]), "mixer.out.weight": 2 * out}


@torch.no_grad()
def linear_weights(
    block: dict[str, Tensor], teacher: Architecture, student: Architecture, layer: int, sample: Sample
) -> tuple[dict[str, Tensor], float]:
    """Returns the weights of a block whose mixer has become linear, and its mean `|y' - y|^2 / |y|^2` on the sample.

    Each head gets the teacher's q, k and v, with a copy of its own of any shared key and value. The teacher's output
    matrix is then scaled and corrected by least squares, since a linear mixer normalises its heads' outputs.
    """
    mixer: Any = find_mixer(student.layer_mixers[layer])(student, layer)
    mixer.apply(partial(initialise, std=student.initializer_range))
    _copy_heads(mixer, block, teacher)
    mixer.to(sample.x.device)
    x = sample.x.float()
    if isinstance(mixer, GatedDeltaNet):
        _start_delta_rule(mixer, x[sample.counts])
    else:
        _start_lightning(mixer)
    error = _fit_output(mixer, sample._replace(x=x))
    others = {name: x for name, x in block.items() if not name.startswith("mixer.")}
    return others | {name: x.cpu() for name, x in mixer.state_dict(prefix="mixer.").items()}, error


def _copy_heads(mixer: Any, block: dict[str, Tensor], teacher: Architecture) -> None:
    """Copies q, k, v and the output matrix. Lightning's heads may have another size, and share the first channels."""
    H, D, group = teacher.num_attention_heads, head_size(teacher), teacher.queries_per_key
    q, k, v = block["mixer.qkv.weight"].unflatten(0, (-1, D)).split([H, H // group, H // group])
    qkv, out = mixer.qkv.weight.unflatten(0, (3 * H, -1)), mixer.out.weight.unflatten(1, (H, -1))
    shared = min(D, qkv.shape[1])
    qkv[:, :shared] = torch.cat([q, k.repeat_interleave(group, 0), v.repeat_interleave(group, 0)])[:, :shared]
    out[..., :shared] = block["mixer.out.weight"].unflatten(1, (H, D))[..., :shared]


def _start_delta_rule(mixer: GatedDeltaNet, x: Tensor) -> None:
    """Makes the convolution pass each token on alone, the decay and beta constant, and the gate nearly so."""
    rms = torch.stack([part.square().mean().sqrt() for part in mixer.qkv(x).chunk(3, 1)]).clamp(min=1e-6)
    mixer.taps.zero_()
    mixer.taps[0] = (x.new_tensor([QK_RMS, QK_RMS, V_RMS]) / rms).repeat_interleave(mixer.heads.widths[0])
    mixer.controls.weight.zero_()
    mixer.log_rate.zero_()
    mixer.step_bias.fill_(math.log(math.expm1(FIRST_DECAY)))
    if isinstance(mixer, KimiDeltaAttention):
        (mixer.decay_up or mixer.decay).weight.zero_()
        (mixer.gate_up or mixer.gate).weight.zero_()
        if mixer.floor is not None:
            mixer.step_bias.copy_(torch.tensor(FIRST_DECAY / -mixer.floor).clamp(max=0.5).logit())
    else:  # This gate has no bias, so it opens along the direction that all tokens have in common.
        mixer.gate.weight.copy_(_ridge(x, x.new_full((len(x), 1), OPEN_GATE), GATE_RIDGE))


def _start_lightning(mixer: LinearAttention) -> None:
    decay = mixer.decay
    mixer.gate_up.weight.zero_()
    if decay.step is not None:
        decay.step.weight.zero_()
    if decay.offset is not None:
        decay.offset.copy_((FIRST_DECAY / decay.slopes().clamp(min=1e-12)).log())


def _fit_output(mixer: Any, sample: Sample) -> float:
    """Fits the output matrix to the teacher's outputs, and returns the relative error that remains."""
    inputs: list[Tensor] = []
    with mixer.out.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        mixer(sample.x, mixer.prepare(sample.layout), None, want_state=False)
    y = sample.y[sample.counts].float()
    sizes = y.norm(dim=1, keepdim=True).clamp(min=1e-6)
    z, y, out = inputs[0][sample.counts] / sizes, y / sizes, mixer.out.weight
    norm_before, copied = out.norm(), z @ out.T
    scale = (copied * y).sum() / copied.square().sum().clamp(min=1e-30)
    out.mul_(scale).add_(_ridge(z, y - scale * copied, OUT_RIDGE))
    error = float((z @ out.T - y).square().sum(1).mean())
    if mixer.norm.weight is not None and (growth := out.norm() / norm_before) > 0:
        out.div_(growth)  # The matrix keeps the scale of the others, which share its learning rate.
        mixer.norm.weight.mul_(growth)
    return error


def _ridge(x: Tensor, y: Tensor, ridge: float) -> Tensor:
    """Returns the weight W that best gives `y = x W^T`, by ridge regression."""
    gram = x.T @ x
    gram.diagonal().add_(ridge * gram.diagonal().mean() + 1e-20)
    return torch.linalg.solve(gram, x.T @ y).T
