"""The summary, the warnings and the advice that a run prints."""

from collections import Counter
from collections.abc import Mapping

import torch

from ...artifacts.checkpoint.folder import DamagedCheckpoint
from ...artifacts.checkpoint.run_weights import RunWeights
from ...configs.schema import RECOMPUTE_LEVELS, STANDARD_LIBRARY, Config, optimizer_name, recompute_levels
from ...data.sampling.recall import RecallTask
from ...kernels.backend import BACKEND_NAMES, resolve_backend, triton_obstacle
from ...model.convert.llama import nearest_kind
from ...model.convert.native import NotNative, native_architecture, of_architecture
from ...model.modeling import TnlForCausalLM
from ...model.parts.fused import TUNED_GENERATION, misfit_widths
from ...model.parts.sublayer import is_fused
from ...model.stack import has_fixed_state
from ..feeding.dataset import TrainingDataset
from ..feeding.text import sources_of
from ..hardware import DTYPES, describe_mfu_peak, device_name, has_fp8
from ..huggingface.stored_model import StoredModel
from ..objectives.registry import find_objective, objective_gib
from ..planning.graphs import why_no_graph
from ..planning.memory import budget_gib, meta_model, peak_gib
from ..planning.plan import plans_for_a_gpu
from ..start.finding import Start
from ..world import World

LABEL_WIDTH = 10
MOST_EPOCHS = 4  # Up to this many, repeated text is nearly as good as new text (arXiv 2305.16264).
FP8_GAIN = "trains the 0.4B to 3B presets 1.3 to 1.6 times as fast"  # See docs/results/training-speed.md.


def describe(asked: Config, config: Config, world: World, dataset: TrainingDataset, start: Start | None) -> str:
    """Returns the lines that open a run. `asked` is the user's config, and `config` the resolved one."""
    model = meta_model(config.model)
    tokens = planned_tokens(config, start)
    lines = {
        "Model": f"{config.run.name}, {_parameters(model)}, from {_initial_weights(config, start)}",
        "Data": f"\n{' ' * LABEL_WIDTH}".join(_data(config, dataset, tokens)),
        "Training": _training(config, tokens),
        "Hardware": _hardware(config, world),
        "Kernels": _kernels(model, config, world),
        "Memory": _memory(config, world, was_chosen=asked.train.recompute == "auto"),
    }
    if world.is_main:  # This may read all the weights, and the other ranks do not print it.
        lines["Export"] = native_export(config, start)
    if config.objective.kind != "next_token":
        lines["Loss"] = find_objective(config.objective.kind).describe(config, world)
    if advice := _fp8_advice(config, world):
        lines["FP8"] = advice
    return "\n".join(f"{name}:".ljust(LABEL_WIDTH) + text for name, text in lines.items())


def _parameters(model: TnlForCausalLM) -> str:
    total, active = model.num_parameters(), model.active_parameters()
    return f"{total:,} parameters" + (f" of which {active:,} are active" if active < total else "")


def data_warnings(config: Config, dataset: TrainingDataset, start: Start | None) -> list[str]:
    """Warns of each source that the run repeats more than `MOST_EPOCHS` times."""

    def called(name: str) -> str:
        return f"the source {name}" if config.data.sources else "its data"

    return [
        f"This run reads {called(name)} {epochs:,.1f} times. After about {MOST_EPOCHS}, a model memorises it "
        "and gains little. Add text, or train on fewer tokens."
        for name, epochs in dataset.epochs(planned_tokens(config, start)).items()
        if epochs > MOST_EPOCHS
    ]


def planned_tokens(config: Config, start: Start | None) -> int:
    """Counts the tokens at the run's end, including those that it has already read in batches of any size."""
    step, tokens = (start.manifest.step, start.manifest.tokens) if start else (0, 0)
    return tokens + max(0, config.train.steps - step) * config.train.batch_size * config.train.seq_len


def _initial_weights(config: Config, start: Start | None) -> str:
    if start:
        return f"step {start.manifest.step:,} of {start.run}"
    if config.run.init_from and config.run.init_step:
        return f"the weights of step {config.run.init_step:,} of {config.run.init_from}"
    return f"the weights of {config.run.init_from}" if config.run.init_from else "random weights"


def _data(config: Config, dataset: TrainingDataset, tokens: int) -> list[str]:
    mixture = dataset.mixture
    if isinstance(mixture, RecallTask):
        return [f"associative recall of {mixture.pairs:,} pairs, in a vocabulary of {mixture.vocab_size:,}"]
    epochs = dataset.epochs(tokens)
    lines = []
    for name, corpus in mixture.corpora.items():
        label = f"{name}: " if config.data.sources else ""
        path = sources_of(config.data)[name].path
        source = "Python's standard library" if path in (None, STANDARD_LIBRARY) else path
        documents = f"{corpus.num_documents:,} documents"
        if name in dataset.packed:
            rows = dataset.packed[name].tokens_per_epoch // config.train.seq_len
            documents = f"{corpus.num_documents:,} conversations, packed into {rows:,} rows"
        lines.append(f"{label}{corpus.num_tokens:,} tokens in {documents}, {epochs[name]:.2f} epochs of {source}")
    if facts := dataset.retrieval:
        lines.append(f"{facts.name}: synthetic facts, in place of {float(facts.share):.1%} of those tokens")
    if dataset.offset.by_rows:
        lines.append("each epoch shuffles rows, so that a step reads many documents")
    for position, length, share in dataset.offset.length_mix:
        lines.append(f"after {dataset.offset.tokens + position:,} tokens, {share:.0%} is in sequences of {length:,}")
    before = dataset.epochs(dataset.offset.tokens)
    after = dataset.epochs(dataset.offset.tokens + config.data.shuffle_rows * config.train.seq_len)
    if any(after[name] - before[name] > 1 for name in epochs):
        lines.append("data.shuffle_rows spans more than an epoch, so text may repeat before all of it is seen")
    return lines


def _training(config: Config, tokens: int) -> str:
    train = config.train
    parts = [
        f"{tokens:,} tokens: {train.steps:,} steps of {train.batch_size} x {train.seq_len:,}",
        f"in micro-batches of {train.micro_batch_size}",
    ]
    if train.segment_len:
        parts.append(f"in segments of {train.segment_len:,}")
    if config.parallel.sequence > 1:
        parts.append(f"each sequence over {config.parallel.sequence} ranks")
    return ", ".join(
        [*parts, f"by {optimizer_name(config.optimizer.kind)} at a peak learning rate of {config.optimizer.lr:.3g}"]
    )


def _hardware(config: Config, world: World) -> str:
    line = f"{world.size} x {device_name(world.device)}, {config.train.precision}, ZeRO-{config.parallel.zero_stage}"
    if (sharing := config.parallel.sharing_ranks(world.size)) < world.size and config.parallel.zero_stage == 3:
        line += f" in {world.size // sharing} copies of {sharing} ranks"
    if config.parallel.experts > 1:
        line += f", the experts shared by {config.parallel.experts} ranks"
    if world.size > 1 and config.train.precision != "fp32":
        line += f", gradients sent in {config.parallel.gradient_precision}"
    if plans_for_a_gpu(config, world):
        return f"{line}, planned for a GPU"
    peak = describe_mfu_peak(world.device, config.train.precision)
    return f"{line}. MFU is of {peak}" if peak else line


def _kernels(model: TnlForCausalLM, config: Config, world: World) -> str:
    dtype = DTYPES[config.train.precision]
    parts = model.kernel_names(world.device, dtype)
    if config.train.fused or config.train.precision == "fp8":
        parts.append(_fused_sublayers(model, config, world))
    parts.append("compiled" if config.train.compile else "not compiled")
    if world.on_gpu:
        reason = why_no_graph(config, world) or "train.cuda_graph=false"
        parts.append("replayed as a CUDA graph" if config.train.cuda_graph else f"no CUDA graph ({reason})")
    line = ", ".join(parts)
    if world.on_gpu and config.model.backend == "auto" and (obstacle := triton_obstacle(world.device, dtype)):
        line += f". Not Triton, because {obstacle}"
    return line


def _fused_sublayers(model: TnlForCausalLM, config: Config, world: World) -> str:
    precision = config.train.precision
    backend = BACKEND_NAMES[resolve_backend(config.model.backend, world.device, DTYPES[precision])]
    layers = [layer for block in model.model.layers for layer in (block.mixer, block.mlp)]
    others = " and ".join(sorted({type(layer).__name__ for layer in layers if not is_fused(layer)}))
    if precision == "fp8":
        return f"FP8 sublayers ({backend})" + (f" beside {others} in bf16" if others else "")
    return f"fused sublayers ({backend})" + (f" except in {others}" if others else "")


def native_export(config: Config, start: Start | None = None) -> str:
    """Says which layout `format=native` gives the model, or which of its options or weights prevent one."""
    try:
        native = native_architecture(config.model, max_length=config.train.seq_len)
    except NotNative as refusal:
        return f"only with its own code, as it {refusal.reason}"
    foreign = of_architecture(native)
    title = (foreign or nearest_kind(native)).title
    try:
        if foreign and not foreign.has_balancing_bias and _starts_with_balancing_bias(config, start):
            return f"only with its own code, as {title} has no balancing bias, and its weights have learnt one"
    except DamagedCheckpoint as damage:  # A resume goes on to look for an earlier checkpoint, so this must not stop it.
        return f"not known, as {damage}"
    limit = f", up to max_length={config.model.window}" if config.model.window != native.window else ""
    return f"format=native saves it as {title}{limit}"


def _starts_with_balancing_bias(config: Config, start: Start | None) -> bool:
    """Tells whether the weights that a run starts from hold a balancing bias, which a `balance_rate` of 0 keeps."""
    weights: Mapping[str, torch.Tensor] = {}
    if start:
        weights = RunWeights(start.folder)
    elif config.run.init_from:
        weights = StoredModel(config.run.init_from, "run.init_from", config.run.init_step).weights()
    return any(weights[name].any() for name in weights if name.endswith(".balancing_bias"))


def _fp8_advice(config: Config, world: World) -> str | None:
    if not has_fp8(world.device) or misfit_widths(config.model):
        return None
    is_tuned = torch.cuda.get_device_capability(world.device)[0] == TUNED_GENERATION
    if config.train.precision == "fp8" and not is_tuned:
        return "its kernels are tuned for Hopper. On this GPU, check that they beat train.precision=bf16"
    if config.train.precision == "bf16" and is_tuned:
        return f"train.precision=fp8 {FP8_GAIN}, and a run can switch when it resumes"
    return None


def _memory(config: Config, world: World, was_chosen: bool) -> str:
    train = config.train
    needed = peak_gib(config.model, train, config.parallel, world.size)[train.recompute] + objective_gib(config, world)
    line = f"about {needed:.1f} GiB a rank with recompute={train.recompute}"
    levels = Counter(recompute_levels(train.recompute, config.model.num_hidden_layers))
    if len(levels) > 1:
        line += f" ({' and '.join(f'{level} in {count}' for level, count in levels.items())} blocks)"
    if not was_chosen:
        return line
    budget = budget_gib(train.memory_limit_gib, world.device, config.run.dry)
    return f"{line}, {'the fastest that fits' if needed <= budget else 'which may not fit'} in {budget:.3g} GiB"


def memory_advice(config: Config, world: World) -> str:
    """Returns the message for a run that is out of memory, which lists the cheapest fixes first."""
    train, parallel = config.train, config.parallel
    fixes = []
    fastest = min(map(RECOMPUTE_LEVELS.index, recompute_levels(train.recompute, config.model.num_hidden_layers)))
    if leaner := RECOMPUTE_LEVELS[fastest + 1 :]:
        fixes.append(f"train.recompute={' or '.join(leaner)}")
    if train.micro_batch_size != 1:
        fixes.append(f"a train.micro_batch_size below {train.micro_batch_size}")
    if world.size > 1 and parallel.zero_stage < 3:
        fixes.append(f"parallel.zero_stage={parallel.zero_stage + 1}")
    if parallel.sequence > 1:
        fixes.append(f"a parallel.sequence above {parallel.sequence}")
    elif not has_fixed_state(config.model):
        fixes.append(f"a train.seq_len below {train.seq_len:,}")
    else:
        segment_len = min(train.segment_len or train.seq_len, train.seq_len)
        fixes.append(f"train.segment_len={max(1, segment_len // 2)}")
    return f"The GPU ran out of memory. Try, in this order: {'; '.join(fixes)}."
