"""Runs the stages of a conversion in order. Each ends by recording that it is done, so the same command goes on."""

import gc
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from ..artifacts.export.hub import is_hub_model
from ..artifacts.export.record import read_record
from ..artifacts.export.staging import check_replaceable
from ..artifacts.run_files import FINISHED, LOCK, read_metrics
from ..common.errors import RunError
from ..data.tokenizer import Encoder
from ..eval.options import EvalOptions
from ..eval.scoring import harness, perplexity
from ..eval.scoring.during_training import Tasks
from ..training.agreement import check_shared_folder
from ..training.feeding.text import open_run_text
from ..training.hardware import DTYPES
from ..training.huggingface.export import export
from ..training.huggingface.stored_model import StoredModel
from ..training.loop import train
from ..training.reporting.summary import planned_tokens
from ..training.sharded.frozen import StreamedModel
from ..training.stopping import announce_stop
from . import choosing, students, writing
from .plan import TEXT, Plan
from .progress import Progress
from .report import write_report
from .text import sample, without_written_text, written_shares

log = logging.getLogger(__name__)

LEAST_LONG_SHARE = 0.1  # The long run warns if less of its text is in documents beyond the short runs' length.

Result = dict[str, Any] | None  # what a stage found, or None if it was asked to stop before its end


def convert(plan: Plan, scores: EvalOptions) -> Path | None:
    """Runs what is left of a conversion. Returns the report on rank 0, or None after a dry run or an early stop."""
    return Conversion(plan, scores).run()


class Conversion:
    """All ranks run the stages together, and rank 0 alone then exports the student and scores it."""

    def __init__(self, plan: Plan, scores: EvalOptions) -> None:
        self._plan, self._scores, self._world = plan, scores, plan.world
        self._deadline = time.monotonic() + 3600 * plan.max_hours if plan.max_hours else None
        self._stages: dict[str, Callable[[], Result]] = {"write": self._write} if plan.written_tokens else {}
        self._stages |= {"copy": self._copy, "align": partial(self._train, "align"), "choose": self._choose}
        self._stages |= {run: partial(self._train, run) for run in plan.runs[1:]}
        self._progress = self._checked_progress()
        self._resolved = {run: plan.resolved(run) for run in plan.runs}
        self._questions = writing.read_questions(plan.options.prompts) if plan.options.prompts is not None else None

    def run(self) -> Path | None:
        plan, world = self._plan, self._world
        log.info("%s", self._describe())
        self._open_inputs()
        if plan.is_dry:
            return None
        world.connect(self._resolved["align"].parallel.timeout_minutes)
        with ExitStack() as stack:
            world.on_main(lambda: self._lock(stack))
            if world.size > 1:
                check_shared_folder(world, plan.folder)
            self._progress = world.on_main(self._checked_progress)  # Another process may have worked until now.
            world.on_main(self._progress.save)
            for name in self._stages:
                if name not in self._progress.stages and not self._run_stage(name):
                    log.info("The conversion has stopped in its stage %s. The same command goes on from there.", name)
                    announce_stop()
                    return None
            if world.size > 1:  # The other ranks leave now, so that no collective waits for the export or the scores.
                dist.destroy_process_group()
            if not world.is_main:
                return None
            self._export()
            log.info("\nScoring the teacher and the student.")
            return write_report(plan, self._scores, self._progress.stages)

    def _run_stage(self, name: str) -> bool:
        """Returns whether the stage reached its end."""
        if self._is_out_of_time():
            return False
        log.info("\nStage %d of %d: %s", list(self._stages).index(name) + 1, len(self._stages), name)
        start = time.perf_counter()
        result = self._stages[name]()
        gc.collect()  # A run's engine is in reference cycles, and would keep its memory through the next stage.
        torch.cuda.empty_cache()
        if result is not None:
            done = {"settings": self._plan.settings(name), "seconds": time.perf_counter() - start} | result
            self._progress.stages[name] = done
            self._world.on_main(self._progress.save)
        return result is not None

    def _write(self) -> Result:
        plan, world = self._plan, self._world
        parts = writing.parts_of(plan.folder / TEXT, plan.written_tokens)
        missing = world.on_main(lambda: [part for part in parts if not part.path.exists()])
        own = missing[world.rank :: world.size]
        seq_len = min(config.train.seq_len for config in plan.configs.values())
        settings = plan.options.batch_size, seq_len, plan.configs["align"].run.seed, self._questions
        writer = writing.Writer(plan.options.model, world.device, *settings) if own else None
        for first in range(0, len(missing), world.size):
            if first and self._is_out_of_time():
                return None
            world.on_all(lambda: writer.write(own.pop(0)) if writer and own else None)
            done = len(parts) - len(missing[first + world.size :])
            log.info("The teacher has written %d of %d files.", done, len(parts))
        return {}

    def _copy(self) -> Result:
        config = self._resolved["align"]
        batch = sample(config, self._plan.teacher)
        errors = self._world.on_main(partial(students.write_copied, self._plan, batch, self._dtype, config.run.seed))
        log.info("The outputs of the new mixers have a mean relative error of %.3f.", np.mean(list(errors.values())))
        return {"loss": float(np.mean(list(errors.values())))}

    def _train(self, run: str) -> Result:
        config = self._plan.configs[run]
        folder = self._plan.folder / run
        if self._deadline is not None:
            hours = max(self._deadline - time.monotonic(), 1e-3) / 3600
            config = replace(config, run=replace(config.run, max_hours=hours))
        train(config, Tasks(config.validation) if config.validation.tasks else None)

        def result() -> Result:
            if not (folder / FINISHED).exists():
                return None
            lines = read_metrics(folder)
            seconds = sum(line["seconds"] for line in lines)  # This counts the steps of earlier processes too.
            return {"seconds": seconds, "tokens": lines[-1]["tokens"], "loss": lines[-1]["loss"]}

        return self._world.on_main(result)

    def _choose(self) -> Result:
        plan, world = self._plan, self._world
        aligned = StoredModel(str(plan.folder / "align"), "run.dir")
        kept, effects = plan.named_layers or [], None
        if plan.kept_count and not kept:
            config = self._resolved["align"]
            rows = choosing.with_repeats(sample(config, plan.teacher).input_ids)

            def summed_effects() -> np.ndarray:
                own = rows[world.rank :: world.size].to(world.device)
                if not len(own):
                    return np.zeros(len(plan.layers))
                models = (
                    StreamedModel(x.architecture, x.weights(), world.device, self._dtype)
                    for x in (plan.teacher, aligned)
                )
                return len(own) * np.array(choosing.layer_effects(next(models), next(models), own))

            effects = (np.sum(world.on_all(summed_effects), axis=0) / len(rows)).tolist()
            kept = choosing.most_affected(effects, plan.kept_count)
        log.info("The layers that stay softmax are %s.", kept)
        world.on_main(partial(students.write_chosen, plan, aligned, kept))
        return {"kept": kept, "effects": effects}

    def _export(self) -> None:
        plan, progress = self._plan, self._progress
        if self._is_exported(progress):
            return
        check_replaceable(plan.out, overwrite=False)
        progress.out = self._relative(plan.out)
        progress.save()
        tokens = sum(progress.stages[run]["tokens"] for run in plan.runs)
        teacher = plan.options.model if is_hub_model(plan.options.model) else plan.teacher.folder.name
        origin = {"teacher": teacher, "tokens": tokens}
        export(plan.folder / plan.runs[-1], plan.out, format=plan.options.format, conversion=origin)

    def _is_exported(self, progress: Progress) -> bool:
        is_ours = progress.out == self._relative(self._plan.out) and self._stages.keys() <= progress.stages.keys()
        return is_ours and read_record(self._plan.out) is not None

    def _checked_progress(self) -> Progress:
        plan, manifest = self._plan, self._plan.teacher.manifest
        name = plan.options.model if is_hub_model(plan.options.model) else self._relative(plan.teacher.folder)
        progress = Progress(plan.folder)
        teacher = {"model": name, "the teacher's step": manifest and manifest.step}
        if progress.weights not in (None, plan.teacher_fingerprint):
            raise RunError(
                f"The weights of model={plan.options.model} have changed since the conversion in {plan.folder} began. "
                "Restore them, or set a new out and run.dir."
            )
        progress.weights = plan.teacher_fingerprint
        if not any((plan.folder / TEXT).rglob("*.jsonl")):  # Until there is text, its settings may still change.
            progress.writing = plan.settings("write")
        progress.check(teacher, {stage: plan.settings(stage) for stage in self._stages})
        if not self._is_exported(progress) and plan.out.exists() and any(plan.out.iterdir()):
            raise RunError(f"{plan.out} is not empty, and a conversion replaces nothing. Set another out.")
        return progress

    def _relative(self, path: Path) -> str:
        """Returns a path as the record holds it, which stays the same if the whole project moves."""
        return os.path.relpath(path.resolve(), self._plan.folder)

    def _open_inputs(self) -> None:
        """Opens the text of the remaining runs and of the report, so that no mistake in them shows only hours later."""
        plan, scores = self._plan, self._scores
        for run, config in self._resolved.items():
            if run in self._progress.stages:
                continue
            data = without_written_text(config.data, plan.folder / TEXT)
            mixture = data and open_run_text(replace(config, data=data), trained_on=None).mixture
            if run == "long":
                own_share = 1 - sum(written_shares(config.data, plan.folder / TEXT).values())
                _warn_of_short_documents(mixture, own_share, plan.configs["distill"].train.seq_len)
        encoder = Encoder(str(plan.teacher.tokenizer))
        for source in filter(None, (*scores.data, scores.haystack)):
            next(perplexity.open_documents(source, encoder, scores.text_column), None)
        if scores.tasks:
            with TemporaryDirectory() as folder:
                harness.load_tasks(harness.plan_tasks(scores.tasks, scores.shots, Path(folder)), scores.include_path)

    def _lock(self, stack: ExitStack) -> None:
        folder = self._plan.folder
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(folder / LOCK, timeout=2))
        except Timeout:
            raise RunError(f"Another conversion is writing to {folder}. Stop it, or set another out.") from None

    def _is_out_of_time(self) -> bool:
        return self._deadline is not None and self._world.on_main(lambda: time.monotonic() > (self._deadline or 0))

    @property
    def _dtype(self) -> torch.dtype:
        return DTYPES[self._resolved["align"].train.precision]

    def _describe(self) -> str:
        plan, options = self._plan, self._plan.options
        lines = {
            "Teacher": f"{options.model}, with {len(plan.layers)} softmax layers",
            "Student": f"{len(plan.layers) - plan.kept_count} {options.mixer} layers and {plan.kept_count} of "
            f"{options.attention} attention, in {plan.out}",
            "Folder": str(plan.folder),
        }
        if plan.written_tokens:
            lines["write"] = " and ".join(f"{n:,} tokens of {kind}" for kind, n in plan.written_tokens.items())
        for run, config in self._resolved.items():
            steps = f"{config.train.steps:,} steps of {config.train.batch_size} x {config.train.seq_len:,}"
            rate = f"a peak learning rate of {config.optimizer.lr:.3g}"
            lines[run] = f"{planned_tokens(config, None):,} tokens of {config.objective.kind}: {steps}, at {rate}"
        if self._progress.stages:
            lines["Done"] = ", ".join(self._progress.stages)
        return "\n".join(f"{name}:".ljust(10) + text for name, text in lines.items())


def _warn_of_short_documents(mixture: Any, own_share: float, seq_len: int) -> None:
    """`mixture` is the user's text, if any, and `own_share` its share beside the teacher's, which is always short."""
    share = 0.0
    for name, corpus in mixture.corpora.items() if mixture else ():
        sizes = np.diff(corpus.document_edges())
        share += own_share * float(mixture.shares[name]) * sizes[sizes > seq_len].sum() / corpus.num_tokens
    if share < LEAST_LONG_SHARE:
        log.warning(
            "Only %.0f%% of the long run's text is in documents of over %d tokens, so it teaches little about long "
            "contexts. Set long.data.path to longer text, or context=%d to leave that run out.",
            *(100 * share, seq_len, seq_len),
        )
