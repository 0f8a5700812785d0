"""Runs `tnl eval`: opens every input, and then scores and saves part by part."""

import itertools
from importlib import metadata
from pathlib import Path
from typing import Any

from ...data.tokenizer import Encoder
from ...inference.loading import load_checked
from ...training.huggingface.pretrained import check_context, document_start
from ..environment import describe_environment, dtype_name
from ..options import EvalOptions
from ..reports.scores import draw_figures, write_report
from . import harness, needle, passkey, perplexity


def evaluate(options: EvalOptions, out: Path) -> dict[str, Any]:
    """Returns what it writes to `out/results.json`. A bad model, source or task is refused before the first score."""
    assert not isinstance(options.step, str), "a series names each of its steps"
    loaded = load_checked(options.model, options.step, options.dtype, options.device)
    model, tokenizer = loaded.model, loaded.tokenizer
    check_context(model, options.window or 0, "window")
    encoder = Encoder(loaded.tokenizer_name)
    sources = {source: perplexity.open_documents(source, encoder, options.text_column) for source in options.data}
    haystack = None
    if options.needle and options.haystack:
        check_context(model, max(options.needle), "needle")
        texts = perplexity.open_documents(options.haystack, encoder, options.text_column)
        haystack = needle.gather_haystack(texts, longest=max(options.needle))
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
    if haystack is not None:
        lengths = sorted(set(options.needle))
        cells = needle.score_needles(model, tokenizer, haystack, lengths, depths, options.needles, trials, seed)
        save("needle", [{"haystack": options.haystack, **cell} for cell in cells])

    prefix = document_start(model, tokenizer)
    window = options.window or perplexity.default_window(model)
    for source, documents in sources.items():
        score = perplexity.score_documents(model, itertools.islice(documents, options.limit), prefix, window)
        save("perplexity", [{"data": source, "tokenizer": encoder.fingerprint, **score}])

    if tasks:
        for row in harness.score_tasks(model, tokenizer, tasks, window, options.batch_size, options.limit):
            save("tasks", [row])
    return results
