"""Streams a data set from the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from ...common.errors import one_line
from ..errors import DataError
from ..formats.records import Record, read_records
from ..store.jobs import Job

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@\S+)?")
TIMEOUT_SECONDS = 60


def current_commit(source: str) -> str:
    """Returns the commit that `owner/name` or `owner/name@revision` stands for now."""
    from huggingface_hub import HfApi

    name, _, revision = source.partition("@")
    with _hub_errors(source):
        return str(HfApi().dataset_info(name, revision=revision or None, timeout=TIMEOUT_SECONDS).sha)


def read_hub(
    source: str,
    text_column: str | None,
    subset: str | None,
    split: str,
    job: Job | None = None,
    commit: str | None = None,
) -> Iterator[Record]:
    """Yields the records of a data set, or a job's part of them. `commit` overrides the source's own revision."""
    import datasets

    name, _, revision = source.partition("@")
    with _hub_errors(source):
        rows = datasets.load_dataset(name, subset, split=split, revision=commit or revision or None, streaming=True)
        if job and rows.num_shards >= job.total:
            rows = rows.shard(job.total, job.number, contiguous=True)
        elif job:
            rows = islice(rows, job.number, None, job.total)
        numbered = ((f"{source}, row {n}", row) for n, row in enumerate(rows, 1))
        yield from read_records(numbered, text_column, is_arrow=True)


@contextmanager
def _hub_errors(source: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # the libraries pass on whatever their HTTP client and file readers raise
        raise DataError(
            f"{source} is not a local path, and reading it from the hub failed: {one_line(error)}. Check data.path, "
            "data.subset and data.split, and `hf auth login` for a gated set. "
            "After a network fault, the same command resumes."
        ) from error
