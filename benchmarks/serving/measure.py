"""Measures how much of the decoder's speed the server delivers, and what a cached prefix saves."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from ...common import markdown
from ...common.files import write_json, writing_together
from ...configs.presets import preset_config
from ...data.tokenizer import load_tokenizer
from ...inference.engine import Engine
from ...inference.options import ServeOptions
from ...inference.server.access import Settings
from ...inference.server.running import in_background
from ...training.environment import describe_environment, dtype_name
from ..decoding.measure import benchmark_device, ms_per_token, read_random_prompt, room_for, untrained
from . import Options
from . import clients as load

REPEATS = 5  # The clients' load lasts only seconds, so it is measured this many times.
HEADER = [
    "Model", "Clients", "Decoder tokens/s", "Served tokens/s", "Share", "Range",
    "Document", "First question ms", "Second ms",
]  # fmt: skip


def run(options: Options, out: Path) -> None:
    """Writes `serving.json` and `serving.md`. Each measurement follows a shorter one, which compiles what it needs."""
    device, dtype = benchmark_device()
    name = options.preset or ("tnl_0.4b" if device.type == "cuda" else "tnl_tiny")
    clients, tokens, document = options.clients, options.tokens, options.document
    model, tokenizer = untrained(preset_config(name).model, device, dtype), load_tokenizer("bytes")
    vocab_size = tokenizer.eos_token_id  # The prompts need only some ids, since each costs the same.
    settings = Settings((name,), api_key=None, body_bytes=2**30, sequences=2 * clients)
    cache_bytes = int(ServeOptions.cache_gib * 2**30)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as outside:
        engine = Engine(model, tokenizer, clients, room_for(load.PROMPT_TOKENS, 2 * tokens), cache_bytes)
        engine.warm_up()
        decoder = engine.scheduler.decoder
        bare_ms = statistics.mean(ms_per_token(decoder, read_random_prompt(model, load.PROMPT_TOKENS), tokens))
        with in_background(engine, settings) as port:
            measure = partial(load.tokens_per_second, port, clients, vocab_size=vocab_size)
            outside.submit(measure, min(tokens, 4)).result()
            served = [outside.submit(measure, tokens).result() for _ in range(REPEATS)]

        engine = Engine(model, tokenizer, 1, room_for(document, load.PROMPT_TOKENS), cache_bytes)
        with in_background(engine, settings) as port:
            for seed, length in enumerate((min(document, 5000), document)):
                waits = outside.submit(load.two_questions, port, length, vocab_size, seed).result()

    results = {
        "environment": describe_environment(device),
        "dtype": dtype_name(dtype),
        "decoder": decoder.describe(),
        "model": name,
        "clients": clients,
        "tokens": tokens,
        "decoder_tokens_per_second": 1000 * clients / bare_ms,
        "served_tokens_per_second": statistics.median(served),
        "served_repeats": served,
        "document": document,
        "first_token_seconds": waits,
    }
    with writing_together({out / "serving.md": table(results)}):
        write_json(out / "serving.json", results)


def table(results: dict[str, Any]) -> str:
    bare, served = results["decoder_tokens_per_second"], results["served_tokens_per_second"]
    row = [results["model"], f"{results['clients']:,}", f"{bare:,.0f}", f"{served:,.0f}", f"{served / bare:.0%}"]
    row += [f"{min(results['served_repeats']) / bare:.0%}-{max(results['served_repeats']) / bare:.0%}"]
    row += [f"{results['document']:,}", *(f"{1000 * seconds:,.0f}" for seconds in results["first_token_seconds"])]
    return markdown.table(HEADER, [row])
