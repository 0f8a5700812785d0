"""Writes the two model folders that the runs start from: the copied student, and the one with its chosen layers."""

import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from transformers import GenerationConfig

from ..common.files import replacing, write_json
from ..data.sampling.stream import Batch
from ..kernels.dense.cross_entropy import IGNORE
from ..model.architecture import Architecture
from ..model.configuration import TnlConfig
from ..model.convert.linearize import Sample, kept_weights, linear_weights
from ..model.convert.links import HEAD
from ..model.layout import lay_out
from ..training.huggingface.lineage import trained_tokenizer
from ..training.huggingface.stored_model import StoredModel
from ..training.huggingface.tokenizer import folder_tokenizer
from ..training.sharded.frozen import StreamedModel
from .plan import CHOSEN, COPIED, Plan

Weights = dict[str, Tensor]


@torch.no_grad()
def write_copied(plan: Plan, batch: Batch, dtype: torch.dtype, seed: int) -> dict[int, float]:
    """Makes each layer linear that the command does not keep. Returns the error of each new mixer on the batch."""
    device, kept = plan.world.device, plan.named_layers or ()
    architecture, weights = plan.student(kept), plan.teacher.weights()
    teacher = StreamedModel(plan.teacher.architecture, weights, device, dtype)
    input_ids, targets, cu_seqlens = (x.to(device) for x in batch)
    layout, _ = lay_out(input_ids, None, cu_seqlens, offsets=None)
    errors = {}

    def blocks() -> Iterator[Weights]:
        x, prepared = teacher.embed(input_ids), teacher.prepare(layout)
        for layer, block in enumerate(teacher.blocks()):
            own, y = _of_block(weights, layer), block.mixer_output(x, prepared)
            if layer in kept:
                yield kept_weights(own, architecture)
            else:
                sample = Sample(block.mixer_input(x, prepared), y, targets.flatten() != IGNORE, layout)
                own, errors[layer] = linear_weights(own, plan.teacher.architecture, architecture, layer, sample)
                yield own
            x = block.after_mixer(x + y, prepared)

    torch.manual_seed(seed)
    _write_folder(plan, plan.folder / COPIED, architecture, weights, blocks())
    return errors


def write_chosen(plan: Plan, aligned: StoredModel, kept: Collection[int]) -> None:
    """Puts the aligned mixers into the teacher, except in the kept layers. All other weights are the teacher's own."""
    architecture, weights, new = plan.student(kept), plan.teacher.weights(), aligned.weights()

    def block(layer: int) -> Weights:
        own = _of_block(weights, layer)
        if layer in kept:
            return kept_weights(own, architecture)
        return {name: x for name, x in own.items() if not name.startswith("mixer")} | _of_block(new, layer, "mixer")

    _write_folder(plan, plan.folder / CHOSEN, architecture, weights, map(block, plan.layers))


def _of_block(weights: Mapping[str, Tensor], layer: int, beginning: str = "") -> Weights:
    prefix = f"model.layers.{layer}."
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix + beginning)}


def _write_folder(
    plan: Plan, folder: Path, architecture: Architecture, teacher: Mapping[str, Tensor], blocks: Iterable[Weights]
) -> None:
    """Writes a model with the teacher's tokenizer, context and stop tokens. Only one block is in memory at a time."""
    shutil.rmtree(folder, ignore_errors=True)
    files: dict[str, str] = {}

    def write(part: str, weights: Weights) -> None:
        files.update(dict.fromkeys(weights, f"model-{part}.safetensors"))
        with replacing(folder / f"model-{part}.safetensors") as file:
            file.write(safetensors.torch.save({name: _compact(x) for name, x in weights.items()}, {"format": "pt"}))

    outer = [name for name in teacher if not name.startswith("model.layers.")]
    write("outer", {name: teacher[name] for name in outer if name != HEAD or not architecture.tie_word_embeddings})
    for layer, weights in enumerate(blocks):
        write(f"{layer:05}", {f"model.layers.{layer}.{name}": x for name, x in weights.items()})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    stored, lineage = plan.teacher, plan.lineage
    tokenizer = trained_tokenizer(stored.folder, stored.manifest)[0] if stored.manifest else None
    tokenizer = folder_tokenizer(stored.folder) if tokenizer is None else tokenizer
    tokenizer.save_pretrained(folder)
    TnlConfig(**asdict(architecture), max_position_embeddings=lineage.context or None).save_pretrained(folder)
    GenerationConfig(eos_token_id=lineage.stop_ids or tokenizer.eos_token_id).save_pretrained(folder)


def _compact(x: Tensor) -> Tensor:
    """Returns a tensor in bf16 if that loses nothing, as with most published weights."""
    return x.bfloat16() if x.is_floating_point() and torch.equal(x.bfloat16().to(x.dtype), x) else x.contiguous()
