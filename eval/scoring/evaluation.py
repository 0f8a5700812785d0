"""Runs `tnl eval`: opens every input, and then scores and saves part by part."""

import itertools
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ...data.tokenizer import Encoder
from ...inference.loading import load_checked
from ...training.environment import describe_environment, dtype_name
from ...training.huggingface.pretrained import check_context, document_start
from ..options import EvalOptions
from ..reports.scores import draw_figures, write_report
from . import context_gain, harness, needle, passkey, perplexity
from .ruler import Ruler


def evaluate(options: EvalOptions, out: Path) -> dict[str, Any]:
    """Returns what it writes to `out/results.json`. A bad model, source or task is refused before the first score."""
    assert not isinstance(options.step, str), "a series names each of its steps"
    loaded = load_checked(options.model, options.step, options.dtype, options.device)
    model, tokenizer = loaded.model, loaded.tokenizer
    check_context(model, options.window or 0, "window")
    encoder = Encoder(loaded.tokenizer_name)
    sources = {source: perplexity.open_documents(source, encoder, options.text_column) for source in options.data}
    haystack = None
    if options.haystack_lengths and options.haystack:
        check_context(model, max(options.needle + options.unseen_needle, default=0), "needle")
        texts = perplexity.open_documents(options.haystack, encoder, options.text_column)
        haystack = needle.gather_haystack(texts, longest=max(options.haystack_lengths))
    ruler = (
        Ruler(model, tokenizer, options.ruler_names, sorted(set(options.ruler)), haystack) if options.ruler else None
    )
    passages = _passages(options, model, encoder)
    environment = describe_environment(model.device)
    tasks = []
    if options.tasks:
        requests = harness.plan_tasks(options.tasks, options.shots, out / "tasks")
        tasks = harness.load_tasks(requests, options.include_path)
        environment["versions"]["lm_eval"] = metadata.version("lm_eval")

    results: dict[str, Any] = {
        "model": options.model,
        "step": loaded.step,
        "dtype": dtype_name(model.dtype),
        "limit": options.limit,
        "environment": environment,
        "perplexity": [],
        "passkey": [],
        "needle": [],
        "unseen_needle": [],
        "ruler": [],
        "context": [],
        "tasks": [],
    }

    def save(part: str, rows: list[dict[str, Any]]) -> None:
        """Adds rows and writes the report at once, so that a later failure loses nothing."""
        results[part] += rows
        write_report(results, out)
        draw_figures(results, out)

    depths, trials, seed = sorted(set(options.depths)), options.trials, options.seed
    if options.passkey:
        lengths = sorted(set(options.passkey))
        save("passkey", passkey.score_passkeys(model, tokenizer, lengths, depths, trials, seed))
    for part, wording in {"needle": needle.QUESTION, "unseen_needle": needle.UNSEEN_QUESTION}.items():
        if haystack is not None and (lengths := sorted(set(getattr(options, part)))):
            cells = needle.score_needles(
                model, tokenizer, haystack, lengths, depths, options.needles, trials, seed, wording
            )
            save(part, [{"haystack": options.haystack, **cell} for cell in cells])
    for cells in ruler.scores(trials, seed, options.batch_size) if ruler else ():
        save("ruler", cells)
    for source, own in passages.items():
        rows = context_gain.score_contexts(model, own, options.context_ranges)
        save("context", [{"data": source, **row} for row in rows])

    prefix = document_start(model, tokenizer)
    window = options.window or perplexity.default_window(model)
    for source, documents in sources.items():
        score = perplexity.score_documents(model, itertools.islice(documents, options.limit), prefix, window)
        save("perplexity", [{"data": source, "tokenizer": encoder.fingerprint, **score}])

    if tasks:
        for row in harness.score_tasks(model, tokenizer, tasks, window, options.batch_size, options.limit):
            save("tasks", [row])
    return results


def _passages(options: EvalOptions, model: Any, encoder: Encoder) -> dict[str, list[np.ndarray]]:
    """Draws the passages of each source that `context` scores, if that is set."""
    if not options.context:
        return {}
    longest = max(context.most for context in options.context_ranges)
    check_context(model, longest, "context")
    passages = {}
    for source in options.data:
        documents = itertools.islice(perplexity.open_documents(source, encoder, options.text_column), options.limit)
        passages[source] = context_gain.sample_passages(documents, longest, options.passages, options.seed, source)
    return passages
