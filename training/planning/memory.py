"""Estimates one rank's peak memory."""

import math
from collections.abc import Callable
from dataclasses import asdict
from itertools import accumulate

import torch

from ...common.errors import ConfigError
from ...configs.schema import RECOMPUTE_LEVELS, Parallel, Train, recompute_levels
from ...kernels.dense.cross_entropy import SLICE_BYTES
from ...model.architecture import Architecture
from ...model.block import Block
from ...model.configuration import TnlConfig
from ...model.modeling import TnlForCausalLM
from ..hardware import DTYPES, GIB, memory_gib
from ..zero import state_bytes
from .activations import Mode, saved_bytes

# Past these, even the shapes would take minutes to build.
MOST_WIDTH = 2**18
MOST_WEIGHTS = 1e13

RESERVE_GIB = 2.0  # for the CUDA context and communication buffers, which the allocator does not count
HEAD_GRADIENT_BYTES = 4 + 2  # of a weight: the loss sums its gradient in fp32, and hands on a bf16 copy
FP8_HEAD_BYTES = 2 + 4 + 4  # the weight in two layouts, its gradient's sum and one slice's part
FP8_BACKWARD_FACTOR = 1.8  # replaces BACKWARD_FACTOR in FP8, where gradients have two layouts
LOSS_VECTORS = 4  # of the model's width, for each token: the last norm's input and output, and their gradients
BACKWARD_FACTOR = 1.2  # a layer's backward pass holds all that it could keep, and a fifth more in gradients

# Planning a run and describing it ask for the same measurement, one after the other.
_last_measured: dict[str, list[dict[str, float]]] = {}


def budget_gib(limit_gib: float | None, device: torch.device, dry: bool = False) -> float:
    """Returns what a run may plan to use. A dry run uses the limit as given, whichever machine it is on."""
    if dry and limit_gib:
        return limit_gib
    return min(limit_gib or math.inf, memory_gib(device) - RESERVE_GIB)


def meta_model(architecture: Architecture) -> TnlForCausalLM:
    """Builds the model on the meta device, where it has shapes and takes no memory."""
    width = architecture.hidden_size
    widest = max(width, architecture.intermediate_size, architecture.gate_rank or 0)
    widest = max(widest, (architecture.experts + architecture.shared_experts) * architecture.expert_settings.size)
    weights = width * (architecture.num_hidden_layers * widest + (architecture.vocab_size or 0))
    if weights > MOST_WEIGHTS or width > MOST_WIDTH:
        raise ConfigError(
            f"This model is too large: it may have a width of {MOST_WIDTH:,} and "
            f"{MOST_WEIGHTS:.0e} weights. Lower its sizes."
        )
    with torch.device("meta"):
        return TnlForCausalLM(TnlConfig(**asdict(architecture)))


def held_tokens(train: Train, parallel: Parallel) -> int:
    """Returns how many of a sequence's tokens have their activations on one rank at once."""
    return min(math.ceil(train.seq_len / parallel.sequence), train.segment_len or train.seq_len)


def peak_gib(architecture: Architecture, train: Train, parallel: Parallel, ranks: int) -> dict[str, float]:
    """Returns one rank's peak at each level of recomputation, and at `train.recompute` if that mixes two."""
    peak = peak_estimator(architecture, train, parallel, ranks)
    return {choice: peak(choice) for choice in (*RECOMPUTE_LEVELS, train.recompute) if choice != "auto"}


def peak_estimator(architecture: Architecture, train: Train, parallel: Parallel, ranks: int) -> Callable[[str], float]:
    """Returns one rank's peak in GiB as a function of `train.recompute`. With Muon it is a little less."""
    model = meta_model(architecture)
    rows, length = train.micro_batch_size or 1, held_tokens(train, parallel)
    bytes_per_channel = rows * length * DTYPES[train.precision].itemsize
    layers = _saved_by_layers(model, Mode(train.precision, bool(train.compile), bool(train.fused)), rows, length)
    if parallel.sequence > 1:
        layers = [_with_whole_rows(saved, block, train) for saved, block in zip(layers, model.model.layers)]

    parameters = state_bytes(model.num_parameters(), parallel, train.precision, ranks, model.routed_parameters())
    loss = (
        (2 if train.precision == "fp8" else 1) * SLICE_BYTES  # FP8 has the logits' gradient beside them
        + (FP8_HEAD_BYTES if train.precision == "fp8" else HEAD_GRADIENT_BYTES) * model.lm_head.weight.numel()
        + LOSS_VECTORS * architecture.hidden_size * bytes_per_channel
    )
    factor = FP8_BACKWARD_FACTOR if train.precision == "fp8" else BACKWARD_FACTOR

    def activations(choice: str) -> float:
        """Returns the peak of the activations, which comes in the loss or in one layer's backward pass."""
        levels = recompute_levels(choice, len(layers))
        saved = list(accumulate(layer[level] for layer, level in zip(layers, levels)))
        return max(saved[-1] + loss, *(so_far + factor * layer["none"] for so_far, layer in zip(saved, layers)))

    return lambda choice: (parameters + activations(choice)) / GIB


def validation_gib(architecture: Architecture, tokens: int) -> float:
    """Returns the peak of a bf16 pass without gradients: one feed-forward layer's values, and a slice of logits."""
    channels = 3 * architecture.intermediate_size + 8 * architecture.hidden_size
    if architecture.experts:  # Each choice also has a row of its own.
        channels += architecture.active_experts * architecture.hidden_size
    return (2 * channels * tokens + SLICE_BYTES) / GIB


def _with_whole_rows(saved: dict[str, float], block: Block, train: Train) -> dict[str, float]:
    """Adds what sequence parallelism costs a mixer whose state grows: it saves that state for the whole of each row."""
    meta = torch.device("meta")
    whole, one = (block.mixer.empty_slots(train.micro_batch_size or 1, size, meta) for size in (train.seq_len, 1))
    extra = sum(x.numel() - y.numel() for x, y in zip(whole, one)) * DTYPES[train.precision].itemsize
    return {level: size + (0 if level == "full" else extra) for level, size in saved.items()}


def _saved_by_layers(model: TnlForCausalLM, mode: Mode, rows: int, length: int) -> list[dict[str, float]]:
    """Returns what each block saves for its backward pass. Blocks with the same modules are measured once."""
    architecture = model.config.architecture
    if (key := repr((architecture, mode, rows, length))) not in _last_measured:
        kinds = [(repr(block), *(weight.shape for weight in block.parameters())) for block in model.model.layers]
        each = {kind: saved_bytes(architecture, kinds.index(kind), mode, rows, length) for kind in dict.fromkeys(kinds)}
        _last_measured.clear()
        _last_measured[key] = [each[kind] for kind in kinds]
    return _last_measured[key]
