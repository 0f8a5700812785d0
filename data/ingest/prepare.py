"""Fills a prepared folder resumably, from one process or from the jobs of a cluster array."""

import logging
from pathlib import Path
from typing import Any

from ...common.errors import WriteError
from ...common.paths import user_path
from ..errors import DataError
from ..store.corpus import Corpus
from ..store.jobs import Job, as_ranges
from ..store.shards import MANIFEST, read_record
from .filling import Filling
from .options import PrepareOptions
from .out_folder import refuse_different, refuse_foreign
from .recipe import Recipe
from .writing import MIN_DOCUMENT_TOKENS

log = logging.getLogger(__name__)


def prepare(source: str | None, out: Path, tokenizer: str = "bytes", **options: Any) -> Corpus:
    """Tokenises a file, folder, glob or hub data set (None: Python's standard library) into the folder `out`.

    The same call again resumes where a killed one stopped, or returns the finished corpus. `options` are those of
    `tnl prepare`, which `PrepareOptions` declares.
    """
    return Preparation(PrepareOptions(source, tokenizer, **options)).run(out)


class Preparation(Recipe):
    """Prepares a corpus into a folder, from the source and options of its `Recipe`."""

    def run(self, out: Path) -> Corpus:
        """Prepares all of the source in this process."""
        self.run_job(out, Job())
        return Corpus(out)

    def run_job(self, out: Path, job: Job) -> bool:
        """Prepares one job's part. The last job to finish completes the folder, and returns True."""
        if self.max_tokens is not None and self.max_tokens < MIN_DOCUMENT_TOKENS * job.total:
            raise DataError(f"max_tokens={self.max_tokens} is too few for jobs={job.total}. Allow 2 or more for each.")
        out = user_path(out, "out")
        try:
            refuse_foreign(out)
            if not (out / MANIFEST).exists() and (missing := Filling(self, out, job).run()):
                log.info("Job %d is done. %s is complete once these are: %s", job.number, out, as_ranges(missing))
                return False
        except OSError as error:
            cause = error.__cause__ if isinstance(error, WriteError) else error
            raise DataError(
                f"Cannot write {out}: {cause}. Free space and run the same command again, "
                "or choose another folder (`out` in tnl prepare, otherwise the TNL_CACHE variable)."
            ) from error
        refuse_different(out, read_record(out / MANIFEST)["recipe"], self.recipe())
        return True
