"""Every key of a run config, declared once. The `model` keys are those of `Architecture`.

A key's check, its line in `tnl train --help`, its row in docs/keys.md and what a resumed run makes of it all come from
its declaration here.
"""

from dataclasses import InitVar, asdict, dataclass, field
from functools import partial
from typing import Any

from ..common.options import BELOW_ONE, FRACTION, NOT_NEGATIVE, POSITIVE, Allowed, OnResume, between, one_of, option
from ..model.architecture import Architecture

RECOMPUTE_LEVELS = ("none", "elementwise", "mlp", "full")  # from the fastest to the smallest
OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}
STANDARD_LIBRARY = "stdlib:"  # As a path, this names the source code of Python's standard library.
SINGLE_SOURCE = "train"  # the name of the source that `data.path` gives

# A resumed run may change a plain `option` freely. For the others:
warned = partial(option, on_resume=OnResume.WARNS)
fixed = partial(option, on_resume=OnResume.REFUSED)
of_corpus = partial(option, on_resume=OnResume.SAME_TOKENS)

# What some keys need to have an effect. A run warns if one is set without it.
SAVING = Allowed("checkpoint.enabled=true", lambda config: config.checkpoint.enabled)
VALIDATING = Allowed("a validation.every above 0", lambda config: config.validation.every > 0)
HOLDING_OUT = Allowed("data.validation_path=null", lambda config: not config.data.validation_path)
MUON = Allowed("optimizer.kind=muon", lambda config: config.optimizer.kind == "muon")
WSD = Allowed("schedule.kind=wsd", lambda config: config.schedule.kind == "wsd")
TRACKING = Allowed("wandb, which is disabled", lambda config: config.wandb.mode != "disabled")
SHARDED_WEIGHTS = Allowed("parallel.zero_stage=3", lambda config: config.parallel.zero_stage == 3)
RECALLING = Allowed("data.recall_pairs", lambda config: config.data.recall_pairs is not None)
LONGER_ROWS = Allowed("a longer train.seq_len", lambda config: config.train.seq_len > config.train.segment_len)
SCORING = Allowed("validation.tasks", lambda config: bool(config.validation.tasks))
BRANCHING = Allowed("run.branch_from", lambda config: config.run.branch_from is not None)
LATER_END = Allowed("as many train.steps", lambda config: config.train.steps >= config.run.stop_at_step)


@dataclass
class Source:
    path: str | None = of_corpus(None, "As data.path")
    weight: float = of_corpus(1.0, "Its share of the tokens, in any unit", POSITIVE)
    text_column: str | None = of_corpus(None, "As data.text_column")
    subset: str | None = of_corpus(None, "As data.subset")
    split: str = of_corpus("train", "As data.split")
    max_tokens: int | None = of_corpus(None, "As data.max_tokens", POSITIVE)


@dataclass
class Data:
    path: str | None = of_corpus(
        None, "A file, folder, glob, hub name or prepared folder. A short trial defaults to stdlib:, Python's own code"
    )
    sources: dict[str, Source] = of_corpus({}, "A mixture, in the place of data.path. NAME=null removes a source")
    validation_path: str | None = option(None, "Separate text to validate on", needs=VALIDATING)
    tokenizer: str | None = of_corpus(
        None, "bytes, a hub name or a folder. By default a prepared folder's own, and bytes for raw text"
    )
    text_column: str | None = of_corpus(None, "The column with the text, in a table or a hub data set")
    subset: str | None = of_corpus(None, "Of a hub data set")
    split: str = of_corpus("train", "Of a hub data set, or among a folder's files")
    max_tokens: int | None = of_corpus(None, "Read no more of the source than this", POSITIVE)
    validation_fraction: float = of_corpus(
        0.005,
        "The share of raw text's documents to hold out, unless there is a data.validation_path",
        BELOW_ONE,
        needs=HOLDING_OUT,
    )
    reset_documents: bool = warned(True, "Keep packed documents apart. false lets the state, or attention, cross them")
    shuffle_rows: int = fixed(
        0, "Shuffle this many sequences at a time, for documents as long as a step. 0 is off", NOT_NEGATIVE
    )
    recall_pairs: int | None = fixed(
        None, "Train on associative recall in the place of text, with this many pairs in a sequence", POSITIVE
    )
    recall_vocabulary: int = fixed(8192, "Its keys and values together", between(6, 2**18), needs=RECALLING)
    end_token: str | None = of_corpus(None, "The token that ends a document, for a tokenizer that names none")
    chat_template: str | None = of_corpus(None, "A Jinja file for raw conversations. By default the tokenizer's own")


@dataclass
class Train:
    steps: int = warned(200, "Optimizer steps. More of them stretch the schedule", POSITIVE)
    seq_len: int = warned(256, "Tokens in a sequence. With data.shuffle_rows, a run must keep it", POSITIVE)
    batch_size: int = warned(8, "Sequences per optimizer step, over all ranks", POSITIVE)
    micro_batch_size: int | None = option(
        None, "Sequences per forward pass on one rank. By default as many as fit in 32,768 tokens", POSITIVE
    )
    segment_len: int | None = option(
        None, "Backpropagate through this many tokens of a sequence at a time", POSITIVE, needs=LONGER_ROWS
    )
    length_warmup: list[list[int]] = warned(
        [], "Pairs of a last step and a shorter length, for the first steps", example="[[100,512],[200,1024]]"
    )
    precision: str = warned(
        "auto",
        "auto is bf16 on a GPU and fp32 on a CPU. fp8 is bf16 with the large products in FP8, and a run may change "
        "between those two",
        one_of("auto", "bf16", "fp8", "fp32"),
    )
    recompute: str = option(
        "auto",
        "What the backward pass computes again. auto is the fastest level that fits",
        one_of("auto", *RECOMPUTE_LEVELS),
    )
    compile: bool | None = option(
        None,
        "torch.compile for each block. By default on a GPU, except with parallel.overlap_communication, or FP8 "
        "mixers that do not need it",
    )
    memory_limit_gib: float | None = option(
        None, "A hard limit on a GPU's memory, which auto plans for. By default the whole card", POSITIVE
    )
    max_skipped_steps: int = option(5, "This many non-finite steps in a row stop the run", POSITIVE)
    profile: bool = option(False, "Trace the fourth step to trace.json.gz in the run folder")
    max_diverged_steps: int = option(
        100, "This many steps in a row with a ruined loss stop the run. 0 is never", NOT_NEGATIVE
    )
    cuda_graph: bool | None = option(
        None, "Replay the forward and backward pass as a CUDA graph. By default wherever it helps and fits"
    )
    tokens: int | None = option(None, "The run's length, in the place of train.steps: 300e9 or 300B", POSITIVE)
    batch_tokens: int | None = option(
        None, "A step's tokens, in the place of train.batch_size: 4194304 or 4M. Here 1K is 1,024", POSITIVE
    )
    z_loss: float = warned(
        0.0, "Adds this times the square of logsumexp(logits) to what is minimised. 1e-4 is usual", between(0, 0.01)
    )
    profile_step: int | None = option(None, "Trace this step, in the place of train.profile's", POSITIVE)
    diagnostics_every: int = option(
        200, "Log norms by layer, the largest state and the loss by source this often. 0 is never", NOT_NEGATIVE
    )


@dataclass
class Optimizer:
    kind: str = fixed("adamw", "muon takes the blocks' matrices, and leaves the rest to AdamW", one_of(*OPTIMIZERS))
    lr: float | None = warned(
        None,
        "The peak learning rate. By default 0.6 / model.hidden_size, and a tenth of that with run.init_from",
        NOT_NEGATIVE,
    )
    betas: list[float] = warned([0.9, 0.95], "AdamW's two", BELOW_ONE, example="[0.9,0.95]")
    eps: float = warned(1e-8, "AdamW's epsilon", POSITIVE)
    momentum: float = warned(0.95, "Muon's", BELOW_ONE, needs=MUON)
    weight_decay: float = warned(0.1, "On matrices", NOT_NEGATIVE)
    clip: float = warned(1.0, "The largest gradient norm. 0 turns clipping off", NOT_NEGATIVE)
    split_matrices: bool | None = option(
        None,
        "Muon takes q, k, v and the two gated factors each on its own. By default, unless the run began without",
        needs=MUON,
    )
    embedding_lr_ratio: float = fixed(1.0, "The embedding's and the head's rate, as a multiple of lr", POSITIVE)
    vector_lr_ratio: float = fixed(
        1.0, "The same for the blocks' other weights that are no matrix: norms, taps and decays", POSITIVE
    )


@dataclass
class Schedule:
    kind: str = warned(
        "cosine",
        "How the rate falls. wsd holds the peak, and then falls linearly",
        one_of("cosine", "linear", "wsd"),
    )
    warmup_steps: int = warned(20, "The rate rises linearly over these", NOT_NEGATIVE)
    final_ratio: float = warned(0.1, "The rate ends at this share of the peak", FRACTION)
    decay_fraction: float = warned(0.2, "For wsd, the share of all steps in which the rate falls", FRACTION, needs=WSD)
    warmup_fraction: float | None = option(None, "A share of all steps, in the place of warmup_steps", FRACTION)
    decay_steps: int | None = option(None, "For wsd, in the place of decay_fraction", NOT_NEGATIVE, needs=WSD)


@dataclass
class Validation:
    every: int = option(100, "Validate at multiples of this step, and at the last. 0 is never", NOT_NEGATIVE)
    tokens: int = option(
        131_072, "To validate on, in rows that are spread evenly over the held-out text", POSITIVE, needs=VALIDATING
    )
    sets: dict[str, str] = option({}, "Further texts to validate on, by name", needs=VALIDATING)
    tasks: list[str] = option([], "To score as the run goes, as in `tnl eval`", example="[hellaswag,mine.jsonl]")
    tasks_every: int = option(1000, "Score them at multiples of this step, and at the last", POSITIVE, needs=SCORING)
    tasks_limit: int | None = option(None, "Score only the first items of each", POSITIVE, needs=SCORING)


@dataclass
class Checkpoint:
    enabled: bool = option(True, "false saves nothing")
    every: int = option(
        100, "Save at multiples of this step, and whenever the run ends. 0 is only then", NOT_NEGATIVE, needs=SAVING
    )
    keep_last: int = option(2, "Keep this many of the newest", POSITIVE, needs=SAVING)
    keep_every: int = option(
        0, "Also save at multiples of this step, and keep those for good", NOT_NEGATIVE, needs=SAVING
    )
    background: bool = option(
        True, "Write while training goes on, from a copy in the host's memory. false needs no such copy", needs=SAVING
    )
    keep_steps: list[int] = option(
        [], "Also save at these steps, and keep those for good", POSITIVE, example="[1000,8000]", needs=SAVING
    )
    weights_every: int = option(
        0, "Also save at multiples of this step, and keep their weights alone for good", NOT_NEGATIVE, needs=SAVING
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
    sequence: int = option(1, "Ranks that share each sequence", POSITIVE)
    overlap_communication: bool = option(
        False, "At stages 2 and 3, DeepSpeed communicates on a stream of its own. Stage 1 always overlaps"
    )
    timeout_minutes: float = option(
        30.0,
        "A rank that hangs or dies ends the job within this time",
        Allowed("above 0 and up to a year", lambda x: 0 < x <= 525_600),
    )
    gradient_precision: str = warned(
        "bf16", "In which the ranks of a bf16 or FP8 run send gradients to each other", one_of("bf16", "fp32")
    )
    shard_ranks: int | None = option(
        None,
        "At ZeRO-3, this many neighbouring ranks share one copy of the model: usually a node's. By default all",
        POSITIVE,
        needs=SHARDED_WEIGHTS,
    )

    def sharing_ranks(self, ranks: int) -> int:
        """How many of `ranks` hold one copy of the optimizer's state between them."""
        if self.zero_stage == 0:
            return 1
        return min(self.shard_ranks or ranks, ranks) if self.zero_stage == 3 else ranks


@dataclass
class Run:
    name: str = option("tnl", "Names the new folder and the run's curves. Unless it is set, the model preset's")
    dir: str | None = option(None, "The run folder. The same one again resumes. By default a new one under runs/")
    seed: int = fixed(0, "Of the first weights and the data's order", NOT_NEGATIVE)
    init_from: str | None = option(
        None, "An export, which supplies the architecture, the tokenizer and the first weights"
    )
    dry: bool = option(False, "Describe the run, and do not train")
    max_hours: float | None = option(None, "Save and exit after this process has run for so long", POSITIVE)
    stop_at_step: int | None = option(
        None, "Save and exit there, on the schedule of all train.steps", POSITIVE, needs=LATER_END
    )
    branch_from: str | None = option(
        None, "A run to go on from, with its weights, its optimizer's state, its place in the data and its settings"
    )
    branch_step: int | None = option(None, "Its checkpoint. By default the newest", POSITIVE, needs=BRANCHING)
    skip_steps: list[int] = option(
        [], "Steps of the parent whose data the branch leaves out", POSITIVE, example="[811,812]", needs=BRANCHING
    )


@dataclass
class Wandb:
    mode: str = option(
        "auto",
        "auto follows WANDB_MODE and `wandb offline`, and is else online if you are logged in. It never prompts",
        one_of("auto", "online", "offline", "disabled"),
    )
    project: str = option("tnl", "The wandb project", needs=TRACKING)
    entity: str | None = option(None, "The wandb user or team. By default your own", needs=TRACKING)


@dataclass
class Config:
    model: Architecture = field(default_factory=Architecture)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    validation: Validation = field(default_factory=Validation)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    parallel: Parallel = field(default_factory=Parallel)
    run: Run = field(default_factory=Run)
    wandb: Wandb = field(default_factory=Wandb)
    given: InitVar[frozenset[str]] = frozenset()  # the keys that a command or a preset has set, even to their defaults

    def __post_init__(self, given: frozenset[str]) -> None:
        self.given = given  # type: ignore[attr-defined]

    def was_given(self, key: str) -> bool:
        return key in self.given  # type: ignore[attr-defined]

    @property
    def last_step(self) -> int:
        """Of this process."""
        return min(self.train.steps, self.run.stop_at_step or self.train.steps)


def with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored config, in which the keys that were added since have their defaults."""
    return {section: defaults | stored.get(section, {}) for section, defaults in asdict(Config()).items()}
