"""`tnl prepare`."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import ConfigError
from ..common.options import BELOW_ONE, NOT_NEGATIVE, REQUIRED, at_least, between, one_of, option
from ..common.paths import output_folder, path_or_name
from .terminal.options import parse


@dataclass
class Options:
    """Writes text, conversations or token ids as shards. The same command again resumes where a killed one stopped."""

    out: str = option(REQUIRED, "a new or empty folder")
    source: str | None = option(None, "a file, folder, glob or hub name; by default Python's standard library")
    tokenizer: str = option("bytes", "or a hub name, a folder or a tokenizer.json")
    text_column: str | None = option(None, "of the source's tables and records")
    subset: str | None = option(None, "of a hub data set")
    split: str = option("train", "of a hub data set, or among files named for their splits; all reads every file")
    max_tokens: int | None = option(None, "stop after this many", at_least(2))
    validation_fraction: float = option(0.0, "the share of documents to hold out", BELOW_ONE)
    workers: int | None = option(None, "by default one for each core", between(1, 4096))
    job: int | None = option(None, "this job's number in a cluster array", NOT_NEGATIVE)
    jobs: int | None = option(None, "how many share `out`; the last to finish completes it", between(1, 100_000))
    end_token: str | None = option(None, "the token that ends a document, for a tokenizer that names none")
    token_dtype: str | None = option(None, "of a file of ids that has no header", one_of("uint16", "uint32"))
    chat_template: str | None = option(None, "a Jinja file for conversations; by default the tokenizer's own")


def main(words: list[str]) -> None:
    options = parse(Options, words)
    if (options.job is None) != (options.jobs is None):
        raise ConfigError("Give both job and jobs, such as job=$SLURM_ARRAY_TASK_ID jobs=64")
    out = output_folder(options.out, "out")
    source = None if options.source is None else path_or_name(options.source, "source")
    tokenizer = path_or_name(options.tokenizer, "tokenizer")
    from ..data.ingest.prepare import Preparation
    from ..data.store.corpus import Corpus
    from ..data.store.jobs import Job

    job = Job() if options.job is None or options.jobs is None else Job(options.job, options.jobs)
    preparation = Preparation(
        source=source,
        tokenizer=tokenizer,
        text_column=options.text_column,
        subset=options.subset,
        split=options.split,
        max_tokens=options.max_tokens,
        validation_fraction=options.validation_fraction,
        workers=options.workers,
        end_token=options.end_token,
        token_dtype=options.token_dtype,
        chat_template=options.chat_template,
    )
    is_complete = preparation.run_job(out, job)
    if not is_complete:
        return
    corpus = Corpus(out)
    noun = "conversations" if corpus.chat else "documents"
    for name, part in (("train", corpus), ("validation", corpus.validation)):
        if part is not None:
            print(f"{name}: {part.num_tokens:,} tokens in {part.num_documents:,} {noun}")
    print(f"Train on it with data.path={_as_argument(out)}")


def _as_argument(path: Path) -> str:
    """Quotes a path for a shell and then for Hydra, to which `null` and a leading quote are syntax."""
    is_syntax = str(path) == "null" or str(path).startswith(("'", '"'))
    return shlex.quote(f"./{path}" if is_syntax else str(path))
