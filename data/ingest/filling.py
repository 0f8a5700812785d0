"""Runs one job on a prepared folder: it registers, tokenises its part and, if it is last, writes the manifest."""

import logging
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..origins.hub import current_commit
from ..origins.sources import Part, parts_of_job
from ..store.jobs import Job, job_records, missing_jobs, what_remains
from ..store.shards import MANIFEST, PROGRESS, READER_VERSION, read_record, write_record
from . import holdout
from .cursor import Cursor, SourceChanged
from .out_folder import LOCK, locked, refuse_different, remove_leftovers, save_tokenizer, source_changed
from .progress import token_progress
from .recipe import Recipe
from .writing import SplitWriter, Written

log = logging.getLogger(__name__)

SAVE_SECONDS = 10.0  # A kill loses at most this much work.


class Filling:
    """One job that writes shards into the folder `out`. Any number may run at once, even copies of the same job."""

    def __init__(self, recipe: Recipe, out: Path, job: Job) -> None:
        self.recipe = recipe
        self.out = out
        self.job = job
        self.commit: str | None = None  # the commit that a hub data set is pinned to

    def run(self) -> list[int]:
        """Does the job, and returns those still missing. During each wait, another job may complete the folder."""
        self.out.mkdir(parents=True, exist_ok=True)
        with locked(self.out / LOCK):
            if self._is_complete():
                return []
            self._register()
        with locked(self.out / self.job.lock):
            # The order of these checks matters, since the results are deleted once the manifest exists.
            if not (self.out / self.job.result).exists() and not self._is_complete():
                self._tokenise()
        with locked(self.out / LOCK):
            if self._is_complete():
                return []
            missing = missing_jobs(self.out, self.job.total)
            if not missing:
                self._complete()
            return missing

    def _is_complete(self) -> bool:
        return (self.out / MANIFEST).exists()

    def _register(self) -> None:
        """Marks the folder as tnl's. Its options are fixed once some job has saved work."""
        if records := job_records(self.out):
            saved = read_record(records[0])
            if saved["jobs"] != self.job.total:
                raise DataError(
                    f"{self.out} was begun with jobs={saved['jobs']}, not {self.job.total}. {what_remains(self.out)}"
                )
            refuse_different(self.out, saved["recipe"], self.recipe.options())
        if self.recipe.parts[0].is_on_hub:
            self.commit = self._shared_commit(is_begun=bool(records))
        if not records:
            mark = {"jobs": self.job.total, "source": self.recipe.source, "revision": self.commit}
            write_record(self.out / PROGRESS, mark)

    def _shared_commit(self, is_begun: bool) -> str | None:
        """Returns the commit that every job and every restart reads: the one that the first job found."""
        source = str(self.recipe.source)
        mark = read_record(self.out / PROGRESS) if (self.out / PROGRESS).exists() else {}
        if mark.get("source") == source and mark["revision"]:
            return mark["revision"]
        if not is_begun:
            return current_commit(source)
        if "source" in mark:
            refuse_different(self.out, mark, {"source": source})
        return None  # the work so far does not say which commit it came from

    def _tokenise(self) -> None:
        """Writes this job's shards, from where it last saved, and then its result."""
        parts = parts_of_job([part.at_commit(self.commit) for part in self.recipe.parts], self.job)
        progress_path = self.out / self.job.progress
        start, written = self._saved_progress(parts)
        recipe = self.recipe
        with (
            SplitWriter(self.out, self.job, recipe, written) as writer,
            token_progress(writer.num_tokens, total=recipe.budget(self.job), files=len(parts)) as show_progress,
            closing(recipe.documents(parts, start)) as encoded,
        ):
            saved_at = time.monotonic()
            try:
                for cursor, documents in encoded:
                    writer.add(documents)
                    show_progress(writer.num_tokens, cursor.part + 1)
                    if writer.is_full:
                        break
                    if time.monotonic() - saved_at >= SAVE_SECONDS:
                        record = self._record(parts[: cursor.part], writer.sync())
                        write_record(progress_path, record | {"cursor": cursor})
                        saved_at = time.monotonic()
            except SourceChanged:
                raise source_changed(progress_path, self.job) from None
            written = writer.seal()
        with locked(self.out / LOCK):  # other jobs read these records
            write_record(self.out / self.job.result, self._record(parts, written))
            progress_path.unlink(missing_ok=True)

    def _saved_progress(self, parts: list[Part]) -> tuple[Cursor, Written]:
        path = self.out / self.job.progress
        if not path.exists():
            return Cursor(), Written.from_records([])
        saved = read_record(path)
        if saved.get("reader") != READER_VERSION:
            log.warning("An earlier release saved %s without checksums, so this job starts again.", path)
            return Cursor(), Written.from_records([])
        cursor = Cursor(*saved["cursor"])
        finished = parts[: cursor.part]  # the cursor's checksum covers the current part
        return cursor, Written.from_records([self._checked_record(path, self.job, finished)])

    def _record(self, finished: list[Part], written: Written) -> dict[str, Any]:
        chat = {"chat": self.recipe.chat.facts()} if self.recipe.chat else {}
        made_with = {"reader": READER_VERSION, "recipe": self.recipe.recipe(finished), "dtype": self.recipe.dtype.str}
        return {"jobs": self.job.total, **made_with, **chat, **written.fields()}

    def _checked_record(self, path: Path, job: Job, finished: list[Part]) -> dict[str, Any]:
        """Returns a job's record, which must have come from these parts and options."""
        saved = read_record(path)
        wanted = {"jobs": job.total, "recipe": self.recipe.recipe(finished), "dtype": self.recipe.dtype.str}
        if any(saved.get(key, value) != value for key, value in wanted.items()):
            raise source_changed(path, job)
        if self.recipe.chat:
            self.recipe.chat.add_facts(saved["chat"])
        return saved

    def _complete(self) -> None:
        """Joins the jobs' results in the manifest, which takes the place of their records."""
        written = self._joined_results()
        source = self.recipe.source
        if not written.shards:
            for path in job_records(self.out):  # there is no work to lose, so other options may be tried
                path.unlink()
            if self.recipe.chat:
                raise DataError(f'{source} holds no answer. Give the model\'s messages the role "assistant".')
            raise DataError(
                f"{source} holds no text ({written.num_skipped:,} empty documents). "
                "Check data.path and data.text_column."
            )
        chat = self.recipe.chat
        if self.recipe.fraction and not all(written.splits.values()):
            written.splits = holdout.split_again(self.out, written.shards, self.recipe)
        written.splits = {name: shards for name, shards in written.splits.items() if shards}

        manifest = {
            "source": source,
            **({"revision": self.commit} if self.commit else {}),
            "reader": READER_VERSION,
            "recipe": self.recipe.recipe(),
            "jobs": self.job.total,
            "dtype": self.recipe.dtype.str,
            "tokenizer": save_tokenizer(self.recipe.encoder, self.out),
            **({"chat": chat.facts() if chat else self.recipe.imported_mask} if self.recipe.has_mask else {}),
            **written.fields(),
        }
        write_record(self.out / MANIFEST, manifest)
        remove_leftovers(self.out, kept=written.shards)
        if written.num_skipped:
            what = "conversation(s) without an answer" if self.recipe.has_mask else "empty document(s)"
            log.warning("Skipped %d %s in %s", written.num_skipped, what, source or "the standard library")

    def _joined_results(self) -> Written:
        results = []
        for number in range(self.job.total):
            job = Job(number, self.job.total)
            results.append(self._checked_record(self.out / job.result, job, parts_of_job(self.recipe.parts, job)))
        return Written.from_records(results)
