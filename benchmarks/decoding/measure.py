"""Measures the decoder's speed by batch size and prompt length, beside the bound that memory bandwidth sets."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...common import markdown
from ...common.files import write_json, writing_together
from ...configs.presets import preset_config
from ...inference.device.decoder import Decoder
from ...inference.device.prefill import prefill
from ...inference.device.sampler import Needs
from ...inference.requests import Sampling
from ...inference.scheduler import GPU_BURST
from ...inference.state import TextState
from ...model.architecture import Architecture
from ...model.configuration import TnlConfig
from ...model.modeling import TnlForCausalLM
from ...training.environment import describe_environment, dtype_name
from . import Options

GPU_DEFAULTS = ["tnl_0.4b", "llama_0.4b"], [100, 100_000], [1, 64]
CPU_DEFAULTS = ["tnl_tiny", "llama_tiny"], [256, 4096], [1, 8]
HEADER = ["Model", "Prompt", "Batch", "ms per token", "Quartiles", "Floor ms", "Tokens/s", "Time ratio", "State MiB"]
WARM_UP = 4  # This many tokens after each prompt are not timed.
CACHE_PASSES = {"softmax": 1, "mla": 1, "sparse": 0.5}  # A sparse layer reads all keys, but few of the values.
BANDWIDTH_BYTES = {"cuda": 2**30, "cpu": 2**27}  # This is far larger than any cache.


def run(options: Options, out: Path) -> None:
    """Writes `decoding.json` and `decoding.md`."""
    device, dtype = benchmark_device()
    names, lengths, batches = GPU_DEFAULTS if device.type == "cuda" else CPU_DEFAULTS
    models = {name: preset_config(name).model for name in options.models or names}
    bandwidth = _bytes_per_second(device)
    results: dict[str, Any] = {
        "environment": describe_environment(device),
        "dtype": dtype_name(dtype),
        "tokens": options.tokens,
        "bytes_per_second": bandwidth,
        "points": [],
    }
    for name, architecture in models.items():
        model = untrained(architecture, device, dtype)
        for length in sorted(set(options.lengths or lengths)):
            for batch, point in _points(model, length, options.batches or batches, options.tokens, bandwidth).items():
                results["points"].append({"model": name, "batch": batch, "prompt": length, **point})
            with writing_together({out / "decoding.md": table(results["points"])}):
                write_json(out / "decoding.json", results)


def benchmark_device() -> tuple[torch.device, torch.dtype]:
    return (torch.device("cuda"), torch.bfloat16) if torch.cuda.is_available() else (torch.device("cpu"), torch.float32)


def untrained(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> TnlForCausalLM:
    torch.manual_seed(0)
    with device:
        return TnlForCausalLM(TnlConfig(**asdict(architecture))).to(dtype).eval()


def read_random_prompt(model: TnlForCausalLM, length: int) -> TextState:
    """Prefills `length` random tokens, and leaves one more for the decoder to start from."""
    return prefill(model, TextState(np.random.default_rng(0).integers(model.config.vocab_size, size=length + 1)))


@torch.no_grad()
def ms_per_token(decoder: Decoder, state: TextState, tokens: int) -> list[float]:
    """Decodes greedily in all slots, and returns the time per token between each two bursts that the host receives."""
    rows, greedy = len(decoder.slots.positions), Sampling()
    for row in range(rows):
        decoder.fill(row, state, greedy)
    decoder.run(torch.zeros(WARM_UP, rows), Needs.of(greedy)).tokens()
    burst = min(GPU_BURST, tokens // 2)
    draws = torch.zeros(burst, rows)
    arrivals = []
    earlier = decoder.run(draws, Needs.of(greedy))
    for _ in range(tokens // burst + 1):
        later = decoder.run(draws, Needs.of(greedy))
        earlier.tokens()
        arrivals.append(time.perf_counter())
        earlier = later
    return (1000 * np.diff(arrivals) / burst).tolist()


def room_for(length: int, tokens: int) -> int:
    """Returns the capacity that `ms_per_token` needs."""
    return length + 1 + WARM_UP + tokens + 2 * GPU_BURST


def _points(
    model: TnlForCausalLM, length: int, batches: Sequence[int], tokens: int, bandwidth: float
) -> dict[int, dict[str, Any]]:
    """Measures each batch size. A point is empty if the batch does not fit into a GPU's memory."""
    points: dict[int, dict[str, Any]] = {batch: {} for batch in sorted(batches)}
    try:
        state = read_random_prompt(model, length)
        for batch in points:
            points[batch] = _measure(Decoder(model, batch, room_for(length, tokens)), state, tokens, bandwidth)
    except torch.OutOfMemoryError:
        pass
    return points


def _measure(decoder: Decoder, state: TextState, tokens: int, bandwidth: float) -> dict[str, Any]:
    rows = len(decoder.slots.positions)
    low, median, high = statistics.quantiles(ms_per_token(decoder, state, tokens), method="inclusive")
    return {
        "decoder": decoder.describe(),
        "ms_per_token": median,
        "ms_quartiles": [low, high],
        "tokens_per_second": 1000 * rows / median,
        "floor_ms": 1000 * _least_bytes(decoder.model, state, rows) / bandwidth,
        "cache_bytes": state.nbytes - state.ids.nbytes,
    }


def _least_bytes(model: TnlForCausalLM, state: TextState, rows: int) -> float:
    """Counts the bytes of a step, which reads the active weights and each KV cache, and rewrites each fixed state."""
    weights = model.active_parameters() * model.dtype.itemsize
    if model.lm_head.weight is not model.model.embed_tokens.weight:
        weights -= model.model.embed_tokens.weight.nbytes
    passes = [CACHE_PASSES.get(name, 2) for name in model.config.architecture.layer_mixers]
    return weights + rows * sum(count * x.nbytes for count, layer in zip(passes, state.layers) for x in layer)


def _bytes_per_second(device: torch.device) -> float:
    """Measures memory bandwidth as the best of a few sums over a large tensor."""
    x = torch.ones(BANDWIDTH_BYTES[device.type] // 4, device=device)
    repeats = 8 if device.type == "cuda" else 1  # Repeats hide the latency of a launch and a sync.
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        [x.sum() for _ in range(repeats)][-1].item()
        seconds.append(time.perf_counter() - start)
    return repeats * x.nbytes / min(seconds)


def table(points: list[dict[str, Any]]) -> str:
    """Makes a row for each point. Its ratio is to the first prompt of the same model and batch."""
    rows = []
    for point in points:
        row = [point["model"], f"{point['prompt']:,}", f"{point['batch']:,}"]
        if "ms_per_token" not in point:
            rows.append([*row, "out of memory", *[""] * (len(HEADER) - 4)])
            continue
        kin = (other for other in points if all(other[key] == point[key] for key in ("model", "batch")))
        first = next(other for other in kin if "ms_per_token" in other)
        low, high = point["ms_quartiles"]
        row += [f"{point['ms_per_token']:.2f}", f"{low:.2f}-{high:.2f}", f"{point['floor_ms']:.2f}"]
        row += [f"{point['tokens_per_second']:,.0f}", f"{point['ms_per_token'] / first['ms_per_token']:.3f}"]
        rows.append([*row, f"{point['cache_bytes'] / 2**20:,.1f}"])
    return markdown.table(HEADER, rows)
