"""Every key of a run config, declared once. The `model` keys are those of `Architecture`.

A key's declaration supplies its validation, its entries in `tnl train --help` and docs/reference/keys.md, and whether a
resumed run may change it.
"""

import re
from dataclasses import InitVar, asdict, dataclass, field
from functools import partial
from typing import Any

from ..common.options import BELOW_ONE, FRACTION, NOT_NEGATIVE, POSITIVE, Allowed, OnResume, between, one_of, option
from ..model.architecture import Architecture

RECOMPUTE_LEVELS = ("none", "elementwise", "mlp", "full")  # These go from the fastest to the one with least memory.
_RECOMPUTE = re.compile(r"(?:({0}):([0-9]{{1,9}})\+)?({0})".format("|".join(RECOMPUTE_LEVELS)))
STANDARD_LIBRARY = "stdlib:"  # As a path, this names the source code of Python's standard library.
RETRIEVAL = "retrieval:"  # As a source's path, this names synthetic facts that are planted in the other sources.
SINGLE_SOURCE = "train"  # This is the name of the only source when `data.path` is used.

# A resumed run may change a plain `option` freely. The others warn, are refused, need a branch, or keep the tokens.
warned = partial(option, on_resume=OnResume.WARNS)
fixed = partial(option, on_resume=OnResume.REFUSED)
of_branch = partial(option, on_resume=OnResume.IN_BRANCH)
of_corpus = partial(option, on_resume=OnResume.SAME_TOKENS)

# Some keys take effect only under one of these conditions. A run warns if such a key is set without it.
SAVING = Allowed("checkpoint.enabled=true", lambda config: config.checkpoint.enabled)
VALIDATING = Allowed("a validation.every above 0", lambda config: config.validation.every > 0)
HOLDING_OUT = Allowed("data.validation_path=null", lambda config: not config.data.validation_path)
MUON = Allowed("optimizer.kind=muon", lambda config: config.optimizer.kind == "muon")
WSD = Allowed("schedule.kind=wsd", lambda config: config.schedule.kind == "wsd")
TRACKING = Allowed("wandb, which is disabled", lambda config: config.wandb.mode != "disabled")
SHARDED_WEIGHTS = Allowed("parallel.zero_stage=3", lambda config: config.parallel.zero_stage == 3)
RECALLING = Allowed("data.recall_pairs", lambda config: config.data.recall_pairs is not None)
NEXT_TOKEN = Allowed("objective.kind=next_token", lambda config: config.objective.kind == "next_token")
LONGER_ROWS = Allowed("a longer train.seq_len", lambda config: config.train.seq_len > config.train.segment_len)
SCORING = Allowed("validation.tasks", lambda config: bool(config.validation.tasks))
BRANCHING = Allowed("run.branch_from", lambda config: config.run.branch_from is not None)
RESTARTING = Allowed("run.branch_from", lambda config: config.schedule.restart_step is not None)
INITIALISING = Allowed("run.init_from", lambda config: config.run.init_from is not None)
LATER_END = Allowed("as many train.steps", lambda config: config.train.steps >= config.run.stop_at_step)


def recompute_levels(choice: str, blocks: int) -> list[str]:
    """Returns the level of each block, for a value of `train.recompute` other than auto."""
    match = _RECOMPUTE.fullmatch(choice)
    assert match is not None, f"train.recompute={choice} has not been resolved"
    first, count, others = match.groups(default="0")
    return [first if block < int(count) else others for block in range(blocks)]


@dataclass
class Source:
    path: str | None = of_corpus(
        None, "This source's text, in any form that data.path takes, or retrieval: for synthetic facts"
    )
    weight: float = of_corpus(1.0, "This source's relative share of the tokens", POSITIVE)
    text_column: str | None = of_corpus(None, "data.text_column for this source")
    subset: str | None = of_corpus(None, "data.subset for this source")
    split: str = of_corpus("train", "data.split for this source")
    max_tokens: int | None = of_corpus(None, "data.max_tokens for this source", POSITIVE)


@dataclass
class Data:
    path: str | None = of_corpus(
        None, "A file, folder, glob, hub name or prepared folder. A short trial defaults to stdlib:, Python's own code"
    )
    sources: dict[str, Source] = of_corpus({}, "A mixture, instead of data.path. NAME=null removes a source")
    validation_path: str | None = option(None, "Separate text to validate on", needs=VALIDATING)
    tokenizer: str | None = of_corpus(
        None, "bytes, a hub name or a folder. By default a prepared folder's own, and bytes for raw text"
    )
    text_column: str | None = of_corpus(None, "The column that holds the text in a table or a hub dataset")
    subset: str | None = of_corpus(None, "The subset (configuration) of a hub dataset")
    split: str = of_corpus("train", "The split of a hub dataset, or of a folder's files")
    max_tokens: int | None = of_corpus(None, "Read at most this many tokens of the source", POSITIVE)
    validation_fraction: float = of_corpus(
        0.005,
        "The fraction of raw text's documents to hold out, unless data.validation_path is set",
        BELOW_ONE,
        needs=HOLDING_OUT,
    )
    reset_documents: bool = warned(True, "Reset the state, and mask attention, between packed documents")
    shuffle: str = of_branch(
        "auto",
        "What each epoch shuffles. auto is rows if a source has long documents, or with train.length_mix",
        one_of("auto", "documents", "rows"),
    )
    shuffle_rows: int = of_branch(
        0, "Instead of data.shuffle, shuffle windows of this many sequences of the mixture. 0 is off", NOT_NEGATIVE
    )
    recall_pairs: int | None = of_branch(
        None, "Train on associative recall instead of text, with this many key-value pairs per sequence", POSITIVE
    )
    recall_vocabulary: int = of_branch(
        8192, "The number of recall keys plus values", between(6, 2**18), needs=RECALLING
    )
    end_token: str | None = of_corpus(None, "The token that ends a document, for a tokenizer that names none")
    chat_template: str | None = of_corpus(None, "A Jinja file for raw conversations. By default the tokenizer's own")


@dataclass
class Train:
    steps: int = warned(200, "The number of optimizer steps. Raising it stretches the schedule", POSITIVE)
    seq_len: int = warned(256, "Tokens per sequence. With shuffled rows, only a branch can change it", POSITIVE)
    batch_size: int = warned(8, "Sequences per optimizer step, over all ranks", POSITIVE)
    micro_batch_size: int | None = option(
        None, "Sequences per forward pass on one rank. By default as many as fit in 32,768 tokens", POSITIVE
    )
    segment_len: int | None = option(
        None, "Backpropagate through this many tokens of a sequence at a time", POSITIVE, needs=LONGER_ROWS
    )
    length_warmup: list[list[int]] = warned(
        [], "Shorter sequences for the first steps, as [last step, length] pairs", example="[[100,512],[200,1024]]"
    )
    length_mix: list[list[float]] = of_branch(
        [],
        "Fill a share of the rows with shorter sequences, as [from this fraction of the steps, length, share]",
        example="[[0,2048,1],[0.7,2048,0.5]]",
    )
    precision: str = warned(
        "auto",
        "auto is bf16 on a GPU and fp32 on a CPU. fp8 is bf16 with the large matmuls in FP8, and a run may switch "
        "between those two",
        one_of("auto", "bf16", "fp8", "fp32"),
    )
    recompute: str = option(
        "auto",
        "The level of activation recomputation. mlp:5+none is mlp in the first 5 blocks and none in the others. auto "
        "recomputes as little as fits in memory",
        Allowed(
            f"one of auto, {', '.join(RECOMPUTE_LEVELS)}, or two levels as in mlp:5+none",
            lambda choice: choice == "auto" or _RECOMPUTE.fullmatch(str(choice)) is not None,
        ),
    )
    fused: bool | None = option(
        None,
        "Run bf16 passes on tnl's fused matmuls, as FP8 passes always do. It is on by default on a Hopper GPU, if the "
        "model's widths are multiples of 32, unless compiling whole blocks suits its mixers better",
    )
    compile: bool | None = option(
        None,
        "Apply torch.compile to each block or, beside fused matmuls, to the layers that gain from it. It is on by "
        "default on a GPU, except with parallel.overlap_communication or if no layer gains",
    )
    memory_limit_gib: float | None = option(
        None, "A hard limit on each GPU's memory, which auto plans for. By default all of it", POSITIVE
    )
    max_skipped_steps: int = option(5, "Stop after this many consecutive non-finite gradients", POSITIVE)
    profile: bool = option(False, "Trace the fourth step to trace.json.gz in the run folder")
    max_diverged_steps: int = option(
        100, "Stop after this many consecutive steps with a diverged loss. 0 is never", NOT_NEGATIVE
    )
    cuda_graph: bool | None = option(
        None, "Replay the forward and backward pass as a CUDA graph. By default wherever it helps and fits"
    )
    tokens: int | None = option(None, "Tokens to train on, such as 300e9 or 300B, instead of train.steps", POSITIVE)
    batch_tokens: int | None = option(
        None, "Tokens per step, such as 4194304 or 4M, instead of train.batch_size. Here 1K is 1,024", POSITIVE
    )
    z_loss: float = warned(
        0.0, "The weight of the z-loss, logsumexp(logits) squared. 1e-4 is usual", between(0, 0.01), needs=NEXT_TOKEN
    )
    profile_step: int | None = option(None, "Trace this step instead of the one that train.profile picks", POSITIVE)
    diagnostics_every: int = option(
        200, "Steps between logs of per-layer norms, the largest state and per-source losses. 0 is never", NOT_NEGATIVE
    )


@dataclass
class Optimizer:
    kind: str = fixed(
        "adamw", "adamw, muon (for the blocks' matrices, with AdamW for the rest), or a class such as my_package.Lion"
    )
    options: dict[str, Any] = warned({}, "The keys that your own optimizer declares, as optimizer.options.NAME")
    lr: float | None = warned(
        None,
        "The peak learning rate. By default 0.6 over model.base_width or else model.hidden_size, and a tenth of that "
        "with run.init_from",
        NOT_NEGATIVE,
    )
    betas: list[float] = warned([0.9, 0.95], "AdamW's beta1 and beta2", BELOW_ONE, example="[0.9,0.95]")
    eps: float = warned(1e-8, "AdamW's epsilon", POSITIVE)
    momentum: float = warned(0.95, "Muon's momentum", BELOW_ONE, needs=MUON)
    weight_decay: float = warned(0.1, "The weight decay, which applies only to matrices", NOT_NEGATIVE)
    clip: float = warned(1.0, "Clip the gradient to this norm. 0 turns clipping off", NOT_NEGATIVE)
    split_matrices: bool | None = option(
        None,
        "Muon orthogonalises q, k, v and the GLU's two input matrices separately. On, unless the run began without it",
        needs=MUON,
    )
    embedding_lr_ratio: float = fixed(1.0, "The embedding's and head's learning rate, as a multiple of lr", POSITIVE)
    vector_lr_ratio: float = fixed(
        1.0, "The learning rate of norms, convolution filters and decays, as a multiple of lr", POSITIVE
    )


@dataclass
class Objective:
    kind: str = fixed(
        "next_token", "The training loss: next_token, distillation, alignment, or a class such as my_package.MyLoss"
    )
    options: dict[str, Any] = warned({}, "The keys that the objective declares, as objective.options.NAME")


@dataclass
class Schedule:
    kind: str = warned(
        "cosine",
        "How the learning rate decays. wsd (warmup-stable-decay) holds the peak, and then decays linearly",
        one_of("cosine", "linear", "wsd"),
    )
    warmup_steps: int = warned(20, "The steps of linear learning rate warmup", NOT_NEGATIVE)
    final_ratio: float = warned(0.1, "The final learning rate, as a fraction of the peak", FRACTION)
    decay_fraction: float = warned(0.2, "The fraction of all steps that wsd decays over", FRACTION, needs=WSD)
    warmup_fraction: float | None = option(
        None, "The warmup as a fraction of all steps, instead of warmup_steps", FRACTION
    )
    decay_steps: int | None = option(
        None, "The steps that wsd decays over, instead of decay_fraction", NOT_NEGATIVE, needs=WSD
    )
    rewarmup_steps: int | None = warned(
        None,
        "Restart the schedule where a branch begins: warm up for this many steps, and decay over the rest",
        NOT_NEGATIVE,
        needs=RESTARTING,
    )
    restart_step: int | None = warned(
        None, "The step after which the schedule restarts. By default where rewarmup_steps was set", POSITIVE
    )


@dataclass
class Validation:
    every: int = option(100, "Validate every this many steps, and at the last. 0 is never", NOT_NEGATIVE)
    tokens: int = option(
        131_072, "Tokens to validate on, in sequences spread evenly over the held-out text", POSITIVE, needs=VALIDATING
    )
    sets: dict[str, str] = option({}, "Further texts to validate on, by name", needs=VALIDATING)
    tasks: list[str] = option([], "Tasks of `tnl eval` to score during training", example="[hellaswag,mine.jsonl]")
    tasks_every: int = option(1000, "Score the tasks every this many steps, and at the last", POSITIVE, needs=SCORING)
    tasks_limit: int | None = option(None, "Score only this many items of each task", POSITIVE, needs=SCORING)


@dataclass
class Callbacks:
    classes: list[str] = option([], "Your own classes to call after each step", example="[my_package.EarlyStopping]")
    options: dict[str, Any] = option({}, "The keys that those classes declare, as callbacks.options.NAME")


@dataclass
class Checkpoint:
    enabled: bool = option(True, "Whether to save checkpoints")
    every: int = option(
        100, "Save every this many steps, and when the run stops. 0 saves only then", NOT_NEGATIVE, needs=SAVING
    )
    keep_last: int = option(2, "Keep this many of the newest checkpoints", POSITIVE, needs=SAVING)
    keep_every: int = option(
        0, "Also save every this many steps, and never delete those checkpoints", NOT_NEGATIVE, needs=SAVING
    )
    background: bool = option(
        True, "Write asynchronously, from a copy in CPU memory. false needs no such copy", needs=SAVING
    )
    keep_steps: list[int] = option(
        [], "Also save at these steps, and never delete them", POSITIVE, example="[1000,8000]", needs=SAVING
    )
    weights_every: int = option(
        0, "Also save every this many steps, and keep only the weights permanently", NOT_NEGATIVE, needs=SAVING
    )

    def is_milestone(self, step: int) -> bool:
        return step in self.keep_steps or (self.keep_every > 0 and step % self.keep_every == 0)

    def keeps_weights(self, step: int) -> bool:
        return self.weights_every > 0 and step % self.weights_every == 0


@dataclass
class Parallel:
    zero_stage: int = option(
        1, "1 shards the optimizer's state between ranks, 2 also the gradients, 3 also the weights", one_of(0, 1, 2, 3)
    )
    sequence: int = option(1, "The number of ranks that each sequence is split over", POSITIVE)
    experts: int = option(1, "The number of consecutive ranks that share one copy of the experts", POSITIVE)
    overlap_communication: bool = option(
        False, "Overlap communication with computation at ZeRO stages 2 and 3. Stage 1 always does"
    )
    timeout_minutes: float = option(
        30.0,
        "A rank that hangs or dies ends the job within this time",
        Allowed("above 0 and up to a year", lambda x: 0 < x <= 525_600),
    )
    gradient_precision: str = warned(
        "bf16", "The communication dtype of gradients in a bf16 or FP8 run", one_of("bf16", "fp32")
    )
    shard_ranks: int | None = option(
        None,
        "At ZeRO-3, shard each replica of the model over this many consecutive ranks, usually a node. By default all",
        POSITIVE,
        needs=SHARDED_WEIGHTS,
    )

    def sharing_ranks(self, ranks: int) -> int:
        """Returns how many of `ranks` one copy of the optimizer's state is sharded over."""
        if self.zero_stage == 0:
            return 1
        return min(self.shard_ranks or ranks, ranks) if self.zero_stage == 3 else ranks


@dataclass
class Run:
    name: str = option("tnl", "The name of the new run folder and its curves. By default the model preset's")
    dir: str | None = option(None, "The run folder. An existing run resumes. By default a new folder in runs/")
    seed: int = fixed(0, "The seed of the initial weights and the data order", NOT_NEGATIVE)
    init_from: str | None = option(
        None, "A model's folder or hub name, or a run. It supplies the architecture, tokenizer and initial weights"
    )
    init_step: int | None = option(
        None, "The step of the run in run.init_from. By default its newest checkpoint", POSITIVE, needs=INITIALISING
    )
    dry: bool = option(False, "Describe the run, and do not train")
    max_hours: float | None = option(None, "Save and exit after this process has run for so long", POSITIVE)
    stop_at_step: int | None = option(
        None, "Save and exit at this step, keeping the schedule of train.steps", POSITIVE, needs=LATER_END
    )
    branch_from: str | None = option(
        None, "A run to continue from, with its weights, optimizer state, data position and settings"
    )
    branch_step: int | None = option(
        None, "The step to branch at. By default the parent's newest checkpoint", POSITIVE, needs=BRANCHING
    )
    skip_steps: list[int] = option(
        [], "Steps of the parent whose batches the branch skips", POSITIVE, example="[811,812]", needs=BRANCHING
    )


@dataclass
class Wandb:
    mode: str = option(
        "auto",
        "auto follows WANDB_MODE and `wandb offline`, and is otherwise online if you are logged in. It never prompts",
        one_of("auto", "online", "offline", "disabled"),
    )
    project: str = option("tnl", "The wandb project", needs=TRACKING)
    entity: str | None = option(None, "The wandb user or team. By default your own", needs=TRACKING)


@dataclass
class Config:
    model: Architecture = field(default_factory=Architecture)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    objective: Objective = field(default_factory=Objective)
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    validation: Validation = field(default_factory=Validation)
    callbacks: Callbacks = field(default_factory=Callbacks)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    parallel: Parallel = field(default_factory=Parallel)
    run: Run = field(default_factory=Run)
    wandb: Wandb = field(default_factory=Wandb)
    given: InitVar[frozenset[str]] = frozenset()  # A command or a preset set these keys, perhaps to their defaults.

    def __post_init__(self, given: frozenset[str]) -> None:
        self.given = given  # type: ignore[attr-defined]

    def was_given(self, key: str) -> bool:
        return key in self.given  # type: ignore[attr-defined]

    @property
    def last_step(self) -> int:
        """The step after which this process stops training."""
        return min(self.train.steps, self.run.stop_at_step or self.train.steps)


def optimizer_name(kind: str) -> str:
    return {"adamw": "AdamW", "muon": "Muon"}.get(kind, kind)


def with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored config with defaults for the keys that were added after it was saved."""
    return {section: defaults | stored.get(section, {}) for section, defaults in asdict(Config()).items()}
