"""Implements `run.branch_from`, which continues another run's checkpoint in a new folder."""

import logging
from dataclasses import replace
from pathlib import Path

from ...artifacts.checkpoint.folder import Manifest
from ...artifacts.run_files import TOKENIZER
from ...common.errors import ConfigError, RunError
from ...configs.load import from_values
from ...configs.schema import Config, Schedule
from ...data.errors import DataError
from ..feeding.dataset import TrainingDataset, splits_long_conversations
from ..feeding.order import DataOffset, new_offset, remaining_mix, shuffles_rows
from ..feeding.text import TokenSource, open_text
from .finding import Start
from .inheriting import with_paths_found
from .same_run import check_branch, check_same_run, is_cut_into_rows

log = logging.getLogger(__name__)


def with_parent(config: Config, start: Start | None) -> Config:
    """Completes a branch's config with the parent's absolute path, the branching step, tokenizer and restart."""
    if start is None:
        return config
    run, data = config.run, config.data
    parent: str | None = str(start.run)
    step = start.manifest.step
    if not start.is_parent:
        parent, step = start.began_from("branch_from", run.branch_from), start.manifest.config["run"]["branch_step"]
        if parent is None:
            return config
        if run.branch_step not in (None, step):
            raise RunError(f"{start.run} holds another run, which branched at step {step}. Set a new run.dir.")
    if data.tokenizer is None and not data.recall_pairs:
        data = replace(data, tokenizer=str(start.run / TOKENIZER))
    run = replace(run, branch_from=parent, branch_step=step)
    return replace(config, data=data, schedule=_with_restart(config, start, step), run=run)


def _with_restart(config: Config, start: Start, branch_step: int) -> Schedule:
    """Restarts the schedule at the branch whose command sets a rewarmup. Its own branches keep that restart."""
    schedule, stored = config.schedule, start.manifest.config["schedule"]["restart_step"]
    is_asked_anew = start.is_parent and config.was_given("schedule.rewarmup_steps")
    if config.was_given("schedule.restart_step") or (schedule.restart_step and not is_asked_anew):
        return schedule
    if schedule.rewarmup_steps is None:
        return replace(schedule, restart_step=None)
    return replace(schedule, restart_step=branch_step if is_asked_anew else stored or branch_step)


def open_dataset(config: Config, mixture: TokenSource, start: Start | None) -> TrainingDataset:
    """Opens the dataset at the run's position, after checking the config against the checkpoint that it continues."""
    if start is None:
        return TrainingDataset(mixture, config, new_offset(config, mixture))
    saved = start.manifest
    splits_long = splits_long_conversations(saved)
    if not start.is_parent:
        check_same_run(start.run, saved, config, mixture)
        if config.run.skip_steps != saved.config["run"]["skip_steps"]:
            raise RunError("run.skip_steps cannot change after a branch begins. Branch again, into a new run.dir.")
        return TrainingDataset(mixture, config, DataOffset(**saved.origin), splits_long)

    check_branch(start.run, saved, config, mixture)
    if _is_same_stream(saved, config, mixture):
        return TrainingDataset(mixture, config, _with_skips(DataOffset(**saved.origin), saved, config), splits_long)
    if config.run.skip_steps:
        raise ConfigError(
            "With other data, the parent's batches never occur. Leave out run.skip_steps, or that change."
        )
    offset = new_offset(config, mixture, saved.step, saved.tokens)
    if config.train.length_mix == saved.config["train"]["length_mix"]:  # Its fractions are of the parent's steps.
        step_tokens = config.train.batch_size * config.train.seq_len
        offset = replace(offset, length_mix=remaining_mix(DataOffset(**saved.origin), saved.tokens, step_tokens))
    starts = saved.handover or _recount_source_offsets(start, mixture)
    dataset = TrainingDataset(mixture, config, replace(offset, starts=starts))
    _log_source_offsets(dataset, saved)
    return dataset


def _is_same_stream(saved: Manifest, config: Config, mixture: TokenSource) -> bool:
    data, train = saved.config["data"], saved.config["train"]
    depends_on_length = is_cut_into_rows(saved) or shuffles_rows(config, mixture)
    return (
        saved.corpus == mixture.fingerprint
        and (data["shuffle"], data["shuffle_rows"]) == (config.data.shuffle, config.data.shuffle_rows)
        and train["length_mix"] == config.train.length_mix
        and (train["seq_len"] == config.train.seq_len or not depends_on_length)
    )


def _with_skips(offset: DataOffset, saved: Manifest, config: Config) -> DataOffset:
    steps = sorted(set(config.run.skip_steps))
    if not steps:
        return offset
    step_tokens = config.train.batch_size * config.train.seq_len
    if step_tokens != saved.config["train"]["batch_size"] * saved.config["train"]["seq_len"]:
        raise ConfigError("run.skip_steps needs as many tokens in a step as the parent has. Keep its batch.")
    if steps[0] <= saved.step:
        raise ConfigError(f"The checkpoint has trained on step {steps[0]} already. Set an earlier run.branch_step.")
    return offset.skipping([saved.tokens + (step - 1 - saved.step) * step_tokens for step in steps], step_tokens)


def _recount_source_offsets(start: Start, mixture: TokenSource) -> dict[str, int]:
    """Counts the tokens that each source gave the parent, which checkpoints before format 3 do not record."""
    saved = start.manifest
    config = from_values(with_paths_found(saved.config, start))
    if not config.data.sources and not config.data.shuffle_rows:
        return {saved.corpus: saved.tokens}
    if mixture.fingerprint != saved.corpus:
        try:
            mixture = open_text(config.data, validating=False, trained_on=saved.corpus).mixture
        except DataError as error:
            raise RunError(f"Only the parent's own text tells how far it had read. Restore that: {error}") from error
    if mixture.fingerprint != saved.corpus:
        raise RunError("The parent's text has changed, so how far it had read each source is lost. Restore that text.")
    return TrainingDataset(mixture, config, splits_long=splits_long_conversations(saved)).source_offsets(saved.tokens)


def _log_source_offsets(dataset: TrainingDataset, saved: Manifest) -> None:
    for name, corpus in dataset.corpora.items():
        source = Path(corpus.manifest["source"] or name).name if len(dataset.corpora) == 1 else name
        if dataset.starts[name]:
            log.info("Branch:   %s goes on after its token %s", source, f"{dataset.starts[name]:,}")
        else:
            log.info("Branch:   %s starts at its beginning, as the parent read no corpus of the same tokens", source)
    if saved.origin.get("by_rows") and not dataset.continues_rows:
        log.info("Branch:   the rows have a new order, so each source skips the rest of the parent's shuffled window")
    window = saved.config["data"]["shuffle_rows"] * saved.config["train"]["seq_len"]
    if window and dataset.corpora and (unread := -DataOffset(**saved.origin).position(saved.tokens) % window):
        log.warning(
            "The parent was within a window of data.shuffle_rows. So that nothing repeats, its %s unread tokens are "
            "skipped. A branch at the end of a window skips none.",
            f"{unread:,}",
        )
