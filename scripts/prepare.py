"""Implements `tnl prepare`, which writes a source as token shards."""

from dataclasses import dataclass, replace

from ..common.errors import ConfigError
from ..common.options import NOT_NEGATIVE, REQUIRED, between, option
from ..common.paths import output_folder, path_or_name
from ..configs.schema import STANDARD_LIBRARY
from ..data.ingest.options import PrepareOptions
from .terminal.options import as_argument, parse


@dataclass(kw_only=True)
class Options(PrepareOptions):
    """Writes text, conversations or token ids as shards. The same command again resumes where a killed one stopped."""

    out: str = option(REQUIRED, "a new or empty folder")
    job: int | None = option(None, "this job's number in a cluster array", NOT_NEGATIVE)
    jobs: int | None = option(None, "how many share `out`; the last to finish completes it", between(1, 100_000))


def main(words: list[str]) -> None:
    options = parse(Options, words)
    if (options.job is None) != (options.jobs is None):
        raise ConfigError("Give both job and jobs, such as job=$SLURM_ARRAY_TASK_ID jobs=64")
    out = output_folder(options.out, "out")
    source = None if options.source in (None, STANDARD_LIBRARY) else path_or_name(str(options.source), "source")
    tokenizer = path_or_name(options.tokenizer, "tokenizer")
    from ..data.ingest.prepare import Preparation
    from ..data.store.corpus import Corpus
    from ..data.store.jobs import Job

    job = Job() if options.job is None or options.jobs is None else Job(options.job, options.jobs)
    if not Preparation(replace(options, source=source, tokenizer=tokenizer)).run_job(out, job):
        return
    corpus = Corpus(out)
    noun = "conversations" if corpus.chat else "documents"
    for name, part in (("train", corpus), ("validation", corpus.validation)):
        if part is not None:
            print(f"{name}: {part.num_tokens:,} tokens in {part.num_documents:,} {noun}")
    print(f"Train on it with data.path={as_argument(out)}")
