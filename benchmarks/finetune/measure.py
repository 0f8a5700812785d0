"""Times AdamW steps of a transformers Qwen3.5 with random weights, on each set of kernels for its linear layers."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from ...common import markdown
from ...common.files import write_json, writing_together
from ...kernels.dense.cross_entropy import linear_cross_entropy
from ...kernels.patching import restore_kernels, use_tnl_kernels
from ...model.convert.their_kernels import without_gpu_kernels
from ...training.environment import describe_environment
from ...training.world import World
from ..timing import time_passes
from . import Options

QWEN_0_8B = {
    "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16,
    "linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
TINY = QWEN_0_8B | {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}  # fmt: skip
COMPARED_STEPS = 3  # The losses of these first steps show whether the gradients agree. They also warm up.
HEADER = ["Batch × length", "Kernels", "Step (ms)", "First loss", "Third loss"]

Kernels = Callable[[Any], AbstractContextManager]


class Shape(NamedTuple):
    batch: int
    length: int
    recomputes: bool = False  # whether transformers' gradient checkpointing is on


GPU_SHAPES = [Shape(8, 2048), Shape(1, 32768, recomputes=True)]
CPU_SHAPES = [Shape(2, 32), Shape(1, 80, recomputes=True)]


def run(_: Options, out: Path) -> None:
    """Writes `finetune.json` and `finetune.md`."""
    world = World.find()
    sizes, shapes = (QWEN_0_8B, GPU_SHAPES) if world.on_gpu else (TINY, CPU_SHAPES)
    kernels: dict[str, Kernels] = {"tnl": _ours}
    if world.on_gpu and importlib.util.find_spec("fla"):
        kernels["fla-core, as transformers calls it"] = nullcontext
        kernels["fla-core, with its convolution and gated norm"] = _all_of_fla
    elif not world.on_gpu:  # At the GPU's shapes, this code would not fit in memory.
        kernels["transformers' PyTorch"] = lambda model: without_gpu_kernels(type(model))
    rows = [
        {**shape._asdict(), "kernels": name, **measure(sizes, shape, choice, world.device)}
        for shape in shapes
        for name, choice in kernels.items()
    ]
    with writing_together({out / "finetune.md": table(rows)}):
        write_json(out / "finetune.json", {"version": 1, "setup": describe_environment(world.device), "rows": rows})


def measure(sizes: dict[str, int], shape: Shape, kernels: Kernels, device: torch.device) -> dict[str, Any]:
    """Trains the same model on the same batch. All sides use our fused loss, without which the logits do not fit."""
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(**sizes, tie_word_embeddings=True)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if device.type == "cuda" else None)
        ids = torch.randint(config.vocab_size, (shape.batch, shape.length + 1))
    if shape.recomputes:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)

    def step() -> Tensor:
        hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        loss = linear_cross_entropy(hidden.flatten(0, 1), model.lm_head.weight, ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    with kernels(model):
        losses = [float(step()) for _ in range(COMPARED_STEPS)]
        timing, _ = time_passes([step], device)
    return {"parameters": model.num_parameters(), "ms": timing.median, "range_ms": timing[1:], "losses": losses}


@contextmanager
def _ours(model: Any) -> Iterator[None]:
    use_tnl_kernels(model)
    try:
        yield
    finally:
        restore_kernels(model)


@contextmanager
def _all_of_fla(_: Any) -> Iterator[None]:
    """Gives the baseline the two fused ops that our patch has too. transformers takes only fla's recurrence."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **_: Any) -> Tensor:
        return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT

    def norm_and_gate(norm: Any, o: Tensor, gate: Tensor) -> Tensor:
        return rms_norm_gated(o, gate, norm.weight, None, eps=norm.variance_epsilon)

    with (
        mock.patch.object(modeling_qwen3_5, "causal_conv1d_fn", convolve),
        mock.patch.object(modeling_qwen3_5.Qwen3_5RMSNormGated, "forward", norm_and_gate),
    ):
        yield


def table(rows: list[dict[str, Any]]) -> str:
    body = []
    for row in rows:
        shape = f"{row['batch']} × {row['length']:,}" + ", recomputed" * row["recomputes"]
        body.append([shape, row["kernels"], f"{row['ms']:.1f}", *(f"{loss:.4f}" for loss in row["losses"][::2])])
    return markdown.table(HEADER, body, text_columns=2)
