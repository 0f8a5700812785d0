"""Checks that need neither the hardware nor the data: each key's range, and whether the keys are compatible."""

import math
from itertools import groupby, pairwise

from ..common.errors import ConfigError
from ..common.options import check_values
from .schema import RETRIEVAL, Config, Data, Optimizer, Parallel, Schedule, Source, Train, Validation


def check(config: Config, ranks: int, is_resolved: bool = True) -> None:
    """Raises a `ConfigError` that names the first invalid setting and its fix.

    Args:
        is_resolved: if false, `run.init_from` or a checkpoint may still replace a dense model by one with experts.
    """
    check_values(config)
    _check_optimizer(config.optimizer)
    _check_restart(config.schedule, config.train)
    _check_sources(config.data, config.validation)
    _check_retrieval(config.data)
    _check_parallel(config.parallel, config.train, ranks)
    _check_experts(config, ranks, is_resolved)
    _check_lengths(config.train, split=config.parallel.sequence)
    _check_length_mix(config.train)
    _check_order(config.data, config.train)
    _check_recall(config.data, config.train)
    _check_batch(config.train, data_ranks=ranks // config.parallel.sequence)
    _check_mixers(config)


def _check_optimizer(optimizer: Optimizer) -> None:
    if len(optimizer.betas) != 2:
        raise ConfigError(f"optimizer.betas must be two numbers, such as [0.9,0.95], not {optimizer.betas}.")


def _check_restart(schedule: Schedule, train: Train) -> None:
    if schedule.restart_step is not None and schedule.restart_step >= train.steps:
        raise ConfigError(
            f"The schedule restarts after step {schedule.restart_step}, and train.steps={train.steps} leaves it no "
            "step. Raise train.steps or train.tokens, which in a branch include the parent's."
        )


def _check_sources(data: Data, validation: Validation) -> None:
    if not data.sources:
        return
    for key in ("path", "subset", "split", "max_tokens"):
        if getattr(data, key) != getattr(Data(), key):
            raise ConfigError(f"data.{key} does not apply beside data.sources. Set data.sources.NAME.{key} instead.")
    for name, source in data.sources.items():
        if not source.path:
            raise ConfigError(f"data.sources.{name} needs a path. Set data.sources.{name}.path.")
        if name in validation.sets:
            raise ConfigError(f"validation.sets.{name} and data.sources.{name} would share a metric. Rename one.")


def _check_retrieval(data: Data) -> None:
    synthetic = [name for name, source in data.sources.items() if source.path == RETRIEVAL]
    if data.path == RETRIEVAL or 0 < len(synthetic) == len(data.sources):
        raise ConfigError(
            f"{RETRIEVAL} plants facts in other text. Name that as data.sources.text.path=..., beside "
            f"data.sources.facts.path={RETRIEVAL} and data.sources.facts.weight=0.03."
        )
    if len(synthetic) > 1:
        raise ConfigError(f"The sources {' and '.join(synthetic)} are all {RETRIEVAL} Keep one of them.")
    for name in synthetic:
        source = data.sources[name]
        if source != Source(RETRIEVAL, source.weight):
            raise ConfigError(f"data.sources.{name} is synthetic, and takes only a weight. Remove its other keys.")
        of_text = sum(other.weight for other in data.sources.values() if other is not source)
        if source.weight >= of_text:
            raise ConfigError(
                f"Synthetic facts replace text, and must be less than half of it. Set data.sources.{name}.weight "
                f"below {of_text:g}: {0.03 * of_text:.2g} is about 3%."
            )


def _check_length_mix(train: Train) -> None:
    mix = train.length_mix
    are_triples = all(len(entry) == 3 and 0 <= entry[0] < 1 and 0 <= entry[2] <= 1 for entry in mix)
    if not are_triples or any(earlier[0] > later[0] for earlier, later in pairwise(mix)):
        raise ConfigError(
            "train.length_mix must be [fraction of the steps, length, share] triples in order, with a fraction from 0 "
            f"to below 1 and a share from 0 to 1, not {mix}."
        )
    for _, length, _ in mix:
        if not 1 <= length <= train.seq_len or length % 1 or train.seq_len % length:
            raise ConfigError(
                f"Each length in train.length_mix must divide train.seq_len={train.seq_len}, not {length:g}."
            )
    for fraction, stage in groupby(mix, lambda entry: entry[0]):
        if (total := round(sum(share for _, _, share in stage), 9)) > 1:
            raise ConfigError(f"The shares in train.length_mix from {fraction:g} on add up to {total:g}. Lower them.")


def _check_order(data: Data, train: Train) -> None:
    if data.shuffle_rows and data.shuffle != "auto":
        raise ConfigError("data.shuffle_rows takes the place of data.shuffle. Set it to 0, or data.shuffle=auto.")
    needs = {
        "data.reset_documents=true": data.reset_documents,  # This keeps the sequences of one row apart.
        "data.shuffle=auto": data.shuffle != "documents",
        "data.shuffle_rows=0": not data.shuffle_rows,
        "data.recall_pairs=null": not data.recall_pairs,
        "train.length_warmup=[]": not train.length_warmup,
    }
    if train.length_mix and (unmet := [setting for setting, holds in needs.items() if not holds]):
        raise ConfigError(f"train.length_mix needs {' and '.join(unmet)}. Set that, or train.length_mix=[].")


def _check_recall(data: Data, train: Train) -> None:
    pairs = data.recall_pairs
    if pairs is None:
        return
    for key in ("path", "sources", "validation_path"):
        if getattr(data, key):
            raise ConfigError(f"data.recall_pairs makes its own sequences, so data.{key} cannot apply. Leave one out.")
    if train.seq_len < 4 * pairs:
        raise ConfigError(f"data.recall_pairs={pairs} needs a train.seq_len of {4 * pairs} or more. Change either.")
    if any(length < 4 for _, length in train.length_warmup):
        raise ConfigError("A pair and its query take 4 tokens. Raise each length in train.length_warmup to that.")
    if data.recall_vocabulary < 2 * pairs + 4:
        raise ConfigError(f"{pairs} different keys need a data.recall_vocabulary of {2 * pairs + 4} or more.")


def _check_parallel(parallel: Parallel, train: Train, ranks: int) -> None:
    if train.segment_len and parallel.sequence > 1:
        raise ConfigError(
            "train.segment_len and parallel.sequence do not combine: a rank would wait for all segments of those "
            "before it. Use segments for a length that the ranks cannot hold, and otherwise parallel.sequence alone."
        )
    if ranks % parallel.sequence:
        raise ConfigError(
            f"parallel.sequence={parallel.sequence} must divide the number of ranks, {ranks}. Start a multiple of it."
        )
    sharing = parallel.sharing_ranks(ranks)
    if ranks % sharing:
        raise ConfigError(
            f"parallel.shard_ranks={sharing} must divide the number of ranks, {ranks}. "
            "Set it to the GPUs of one node, or to null."
        )
    if parallel.zero_stage == 3 and sharing % parallel.sequence:
        raise ConfigError(
            f"parallel.shard_ranks={sharing} must be a multiple of parallel.sequence={parallel.sequence}. "
            "Raise it, or set it to null."
        )
    if parallel.overlap_communication and parallel.zero_stage < 2:
        raise ConfigError(
            f"parallel.overlap_communication=true needs parallel.zero_stage 2 or 3, not {parallel.zero_stage}."
        )


def _check_experts(config: Config, ranks: int, is_resolved: bool) -> None:
    parallel, sharing, experts = config.parallel, config.parallel.experts, config.model.experts
    needs = {
        f"a number of ranks that it divides, not {ranks}": ranks % sharing == 0,
        f"a model.experts that it divides, not {experts}": experts % sharing == 0 if experts else not is_resolved,
        "a parallel.zero_stage from 1 to 3": parallel.zero_stage > 0,
        "parallel.shard_ranks=null": parallel.zero_stage < 3 or parallel.sharing_ranks(ranks) == ranks,
        "parallel.overlap_communication=false": not parallel.overlap_communication,
    }
    if sharing > 1 and (unmet := [setting for setting, holds in needs.items() if not holds]):
        raise ConfigError(f"parallel.experts={sharing} needs {' and '.join(unmet)}. Change that, or set it to 1.")


def _check_lengths(train: Train, split: int) -> None:
    stages = train.length_warmup
    are_pairs = all(len(stage) == 2 and min(stage) >= 1 for stage in stages)
    if not are_pairs or any(earlier[0] >= later[0] for earlier, later in pairwise(stages)):
        raise ConfigError(f"train.length_warmup must be [last step, length] pairs in order of steps, not {stages}.")
    for length in (*(length for _, length in stages), train.seq_len):
        if train.seq_len % length:
            raise ConfigError(
                f"Each length in train.length_warmup must divide train.seq_len={train.seq_len}, not {length}."
            )
        if length < split:
            raise ConfigError(f"A length of {length} is too short for parallel.sequence={split}. Lower the latter.")


def _check_batch(train: Train, data_ranks: int) -> None:
    batch, micro = train.batch_size, train.micro_batch_size
    unit = data_ranks * (micro or 1)
    if batch % unit == 0:
        return
    factors = []
    if micro:
        factors.append(f"train.micro_batch_size={micro}")
    if data_ranks > 1:
        factors.append(f"{data_ranks} data ranks")
    raise ConfigError(
        f"train.batch_size={batch} must be a multiple of {' x '.join(factors)}. "
        f"Set train.batch_size={math.ceil(batch / unit) * unit}{', or a smaller micro-batch' if micro else ''}."
    )


def _check_mixers(config: Config) -> None:
    """Asks the model's mixers whether they can do what the run needs."""
    # These import PyTorch, which the other checks need not wait for.
    from ..model.mixer import Use
    from ..model.stack import check_architecture, check_use, mixers_of

    model = config.model
    check_architecture(model)
    in_segments = config.train.segment_len is not None
    split = config.parallel.sequence > 1
    for name, mixer in mixers_of(model).items():
        if in_segments and not mixer.has_fixed_state(model):
            fix = "Use parallel.sequence instead" if mixer.can_split(model) else "Choose other model.mixers"
            raise ConfigError(
                f"train.segment_len needs a state of fixed size in every layer, which the mixer {name} lacks. "
                f"{fix}, or leave train.segment_len out."
            )
        if split and not (mixer.can_split(model) and mixer.has_slots(model)):  # Plans measure a state by its slots.
            fix = "Use train.segment_len instead" if mixer.has_fixed_state(model) else "Leave parallel.sequence out"
            raise ConfigError(f"The mixer {name} does not exchange states between ranks. {fix}.")
    check_use(model, Use(packed=config.data.reset_documents, sliced=in_segments or split))
