"""Measures the speed of data preparation beside the bare tokenizer's, and the speed of the loader."""

import copy
import os
import platform
import re
import shutil
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ...common.files import write_json, writing_together
from ...common.paths import path_or_name, user_path
from ...data.errors import DataError
from ...data.ingest.options import PrepareOptions
from ...data.ingest.pipeline import num_cores
from ...data.ingest.prepare import Preparation
from ...data.sampling.mixture import Mixture
from ...data.store.corpus import Corpus
from ...training.hardware import take_peak_memory_gib
from . import Options
from .report import report

REPEATS = 2  # A run on the source itself is short, so the best of this many counts.
BATCH_DOCUMENTS = 1000  # A batch of the bare tokenizer has at most this many documents.
BATCH_CHARS = 1 << 27  # It also ends once it has this many characters.
ROWS, SEQ_LEN = 8, 2048  # the shape of the loader's batches
CPU = torch.device("cpu")

Result = dict[str, Any]


def run(options: Options, out: Path) -> None:
    """Writes data.json and data.md. Needs a fresh process: peak memory only rises, and a pool's size is set once."""
    source = None if options.source is None else path_or_name(options.source, "source")
    tokenizer = path_or_name(options.tokenizer, "tokenizer")
    workers, scale, seconds = options.workers or num_cores(), options.scale, options.seconds
    os.environ.update(RAYON_NUM_THREADS=str(workers), TOKENIZERS_PARALLELISM="true")
    small = Preparation(PrepareOptions(source, tokenizer, options.text_column, workers=workers))
    if small.encoder.backend is None:
        raise DataError(f"The tokenizer {tokenizer!r} has no batch mode to compare with. Choose a fast tokenizer.")
    large = copy.copy(small)
    large.parts = small.parts * scale
    setup = {
        "processor": _processor(),
        "workers": workers,
        "tokenizer": Path(tokenizer).name if user_path(tokenizer, "tokenizer").exists() else tokenizer,
        "scale": scale,
        "memory_at_start_mib": 1024 * take_peak_memory_gib(CPU),
        "versions": {package: metadata.version(package) for package in ("tokenizers", "numpy", "torch")},
    }
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".shards-", dir=out) as scratch:
        folders = {name: Path(scratch, name) for name in ("source", "scaled")}
        results: Result = {"setup": setup, "source": _prepare(small, folders["source"], repeats=REPEATS)}
        results["scaled"] = _prepare(large, folders["scaled"], repeats=1)
        results["bare"] = min((_tokenise_bare(small) for _ in range(REPEATS)), key=lambda x: x["seconds"])
        corpora = {name: Corpus(folder) for name, folder in folders.items()}
        results["loader"] = {
            "one_source": _load(Mixture({"scaled": corpora["scaled"]}, {"scaled": 1}), seconds),
            "two_sources": _load(Mixture(corpora, {"source": 1, "scaled": 3}), seconds),
        }
    with writing_together({out / "data.md": report(results)}):
        write_json(out / "data.json", results)


def _prepare(preparation: Preparation, folder: Path, repeats: int) -> Result:
    """Times all that follows loading the tokenizer: reading, tokenising, writing, checksums and opening."""
    times = []
    for _ in range(repeats):
        shutil.rmtree(folder, ignore_errors=True)
        wall, cpu = time.perf_counter(), time.process_time()
        corpus = preparation.run(folder)
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    seconds, cpu_seconds = min(times)
    return {
        "documents": corpus.num_documents,
        "tokens": corpus.num_tokens - corpus.num_documents,  # The bare tokenizer adds no end-of-text token.
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "peak_memory_mib": 1024 * take_peak_memory_gib(CPU),
    }


def _tokenise_bare(preparation: Preparation) -> Result:
    """Times only the tokenizer's fastest batch call, on texts in memory and without converting its ids."""
    backend: Any = preparation.encoder.backend
    result: Result = {"tokens": 0, "seconds": 0.0, "cpu_seconds": 0.0}
    for texts in _batches(preparation):
        wall, cpu = time.perf_counter(), time.process_time()
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        result["seconds"] += time.perf_counter() - wall
        result["cpu_seconds"] += time.process_time() - cpu
        result["tokens"] += sum(map(len, encodings))
        del encodings  # Freeing them must not be timed.
    return result


def _batches(preparation: Preparation) -> Iterator[list[str]]:
    """Yields the documents that preparation keeps, in batches for the bare tokenizer."""
    texts = []
    size = 0
    for part in preparation.parts:
        for text in filter(str.strip, part.texts()):
            texts.append(text)
            size += len(text)
            if len(texts) >= BATCH_DOCUMENTS or size >= BATCH_CHARS:
                yield texts
                texts = []
                size = 0
    yield texts


def _load(mixture: Mixture, seconds: float) -> Result:
    """Loads batches in one thread for the given time, which includes building the stream."""
    start = time.perf_counter()
    position = 0
    stream = mixture.stream(0)
    while not position or time.perf_counter() - start < seconds:
        position += stream.batch(position, ROWS, SEQ_LEN).input_ids.numel()
    return {"tokens": position, "seconds": time.perf_counter() - start}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (?!unknown)(.+)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()
