"""Scores the teacher and the student in the same way, and writes their scores side by side."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..benchmarks.decoding.measure import ms_per_token, read_random_prompt, room_for
from ..common import markdown
from ..common.figures import short_length
from ..common.files import write_json, write_text, writing_together
from ..configs.schema import Config
from ..data.tokenizer import load_tokenizer
from ..eval.options import EvalOptions
from ..eval.reports.scores import scored_tasks
from ..eval.scoring.evaluation import evaluate
from ..inference.device.decoder import Decoder
from ..inference.loading import load_fused
from ..inference.models import decodable
from ..training.feeding.text import open_text
from .plan import Plan

REPORT = "report.md"
SCORES = "scores"  # This folder has what `tnl eval` writes for each model.
HELD_OUT = "held-out.jsonl"
SHORTEST_NEEDLE = 256  # Four needles and their question need this many tokens, if those are bytes.
RETRIEVAL = {
    "needle": ("Needles", "accuracy"),
    "unseen_needle": ("Unseen needles", "accuracy"),
    "passkey": ("Passkeys", "accuracy"),
    "ruler": ("RULER", "score"),
}
BATCHES = {"cuda": (1, 16), "cpu": (1,)}
TIMED_TOKENS = {"cuda": 128, "cpu": 8}
HINTS = {
    "perplexity": "The runs held out no plain text. Add eval.data=[FILE] to the same command for a loss.",
    "tasks": "Add eval.tasks=[NAME,...] to the same command for the scores of tasks.",
    "needle": "There is too little held-out text for needles. Add eval.haystack=FILE to the same command.",
}


def write_report(plan: Plan, asked: EvalOptions, stages: dict[str, dict[str, Any]]) -> Path:
    """Writes `report.md` and `report.json`, and returns the path of the first."""
    lengths = sorted({plan.configs[run].train.seq_len for run in plan.runs[1:]})
    options = _with_defaults(asked, plan.configs["distill"], lengths, plan.folder / SCORES / HELD_OUT)
    results = {}
    for role, name in {"teacher": plan.options.model, "student": str(plan.out)}.items():
        results[role] = evaluate(replace(options, model=name), plan.folder / SCORES / role)
        results[role] |= _decoding(name, options, lengths)
    text = _page(plan, results["teacher"], results["student"], stages)
    with writing_together({plan.folder / REPORT: text}):
        write_json(plan.folder / "report.json", results | {"stages": stages})
    return plan.folder / REPORT


def _with_defaults(asked: EvalOptions, config: Config, lengths: list[int], held_out: Path) -> EvalOptions:
    """Scores the held-out text and hides needles in it, at the lengths of the runs and in their dtype."""
    tokens = _write_held_out(config, held_out, column=asked.text_column or "text")
    haystack = asked.haystack or (str(held_out) if tokens else None)
    fitting = [length for length in lengths if length >= SHORTEST_NEEDLE and (asked.haystack or 2 * length <= tokens)]
    on_gpu = torch.cuda.is_available() and not asked.device.startswith("cpu")
    return replace(
        asked,
        data=[*([str(held_out)] if tokens else []), *asked.data],
        window=asked.window or lengths[-1],
        haystack=haystack,
        needle=asked.needle or fitting,
        dtype=("bf16" if on_gpu else "fp32") if asked.dtype == "auto" else asked.dtype,
    )


def _write_held_out(config: Config, path: Path, column: str) -> int:
    """Writes the plain text that the runs validated on, up to a share of `validation.tokens` for each source."""
    corpora = [corpus for corpus in open_text(config.data, validating=True).held_out.values() if not corpus.chat]
    tokenizer = load_tokenizer(str(config.data.tokenizer))
    lines, total = [], 0
    for corpus in corpora:
        left = max(1, config.validation.tokens // len(corpora))
        for document in corpus.documents():
            ids = document[:-1][:left]
            lines.append(json.dumps({column: tokenizer.decode(ids.tolist())}) + "\n")
            left, total = left - len(ids), total + len(ids)
            if not left:
                break
    write_text(path, "".join(lines))
    return total


def _decoding(name: str, options: EvalOptions, lengths: Sequence[int]) -> dict[str, Any]:
    """Measures the state and the speed of tnl's decoder after a prompt of each length."""
    loaded = load_fused(name, None, options.dtype, options.device)
    model = decodable(loaded.model, loaded.tokenizer)
    del loaded
    tokens, points = TIMED_TOKENS[model.device.type], []
    for length in lengths:
        state = read_random_prompt(model, length)
        for batch in BATCHES[model.device.type]:
            try:
                times = ms_per_token(Decoder(model, batch, room_for(length, tokens)), state, tokens)
                speed = 1000 * batch / statistics.median(times)
            except torch.OutOfMemoryError:
                speed = None
            size = state.nbytes - state.ids.nbytes
            points.append({"length": length, "batch": batch, "state_bytes": size, "tokens_per_second": speed})
    return {"parameters": model.num_parameters(), "decoding": points}


def _page(plan: Plan, teacher: dict[str, Any], student: dict[str, Any], stages: dict[str, dict[str, Any]]) -> str:
    options, choice = plan.options, stages["choose"]
    kept = ", ".join(map(str, choice["kept"]))
    rows = [[label, first, second] for (label, first), (_, second) in zip(_rows(teacher), _rows(student), strict=True)]
    parts = [
        f"# {markdown.escape(options.model)} and {markdown.escape(plan.out.name)}\n",
        f"Of the student's {len(plan.layers)} layers, {len(plan.layers) - len(choice['kept'])} are {options.mixer}."
        + (f" These keep {options.attention} softmax attention: {kept}." if kept else "")
        + f"\nBoth models ran in {student['dtype']} on {markdown.escape(student['environment']['device'])}.\n",
        markdown.table(["", "Teacher", "Student"], rows),
        *(f"{markdown.escape(hint)}\n" for part, hint in HINTS.items() if not student[part]),
        markdown.table(["Stage", "Tokens", "Minutes", "Last loss"], [_stage_row(*item) for item in stages.items()]),
    ]
    if effects := choice["effects"]:
        cells = [
            [str(n), "softmax" if n in choice["kept"] else options.mixer, f"{x:.4f}"] for n, x in enumerate(effects)
        ]
        parts.append(markdown.table(["Layer", "Mixer", "KL if it alone is linear"], cells, text_columns=2))
    return "\n".join(parts)


def _stage_row(name: str, stage: dict[str, Any]) -> list[str]:
    tokens = f"{stage['tokens']:,}" if "tokens" in stage else ""
    return [name, tokens, f"{stage['seconds'] / 60:.1f}", "" if stage.get("loss") is None else f"{stage['loss']:.4f}"]


def _rows(results: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the label and the cell of each row, for one model."""
    yield "Parameters", f"{results['parameters']:,}"
    for score in results["perplexity"]:
        name = Path(score["data"]).name if Path(score["data"]).name == HELD_OUT else score["data"]
        yield f"Loss on {name}", f"{score['loss']:.4f}"
        yield f"Perplexity on {name}", f"{score['perplexity']:,.2f}"
    for task in scored_tasks(results["tasks"]):
        for metric, value in task["metrics"].items():
            if not metric.partition(",")[0].endswith("_stderr"):
                yield f"{task['task']}, {metric}", f"{value:.4f}"
    for part, (label, key) in RETRIEVAL.items():
        for length in dict.fromkeys(cell["length"] for cell in results[part]):
            score = statistics.mean(cell[key] for cell in results[part] if cell["length"] == length)
            yield f"{label} at {short_length(length)}", f"{score:.0%}"
    for score in results["context"]:
        yield f"Loss on {score['data']} after {score['least']:,} to {score['most']:,} tokens", f"{score['loss']:.4f}"
    for length, size in {point["length"]: point["state_bytes"] for point in results["decoding"]}.items():
        yield f"MiB of state after {short_length(length)}", f"{size / 2**20:,.2f}"
    for point in results["decoding"]:
        speed = point["tokens_per_second"]
        label = f"Tokens/s after {short_length(point['length'])}, batch {point['batch']}"
        yield label, "out of memory" if speed is None else f"{speed:,.0f}"
