"""Turns the command of a conversion into the student's architecture and the configs of its three runs."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import xxhash

from ..common.errors import ConfigError
from ..common.paths import output_folder
from ..configs.counts import read_count
from ..configs.load import compose
from ..configs.schema import Config, Run
from ..model.architecture import Architecture
from ..model.convert.linearize import ADJUSTABLE, hybrid_architecture
from ..model.convert.native import native_architecture
from ..training.huggingface.lineage import Lineage, inherited_lineage
from ..training.huggingface.stored_model import StoredModel
from ..training.objectives.registry import find_objective
from ..training.objectives.teacher import TeacherObjective
from ..training.planning.plan import resolve
from ..training.reporting.summary import planned_tokens
from ..training.start.init_from import FREE_OPTIONS
from ..training.world import World
from .keys import Keys, TypedKeys, as_words, changes_the_result, overridden, size_or
from .options import CHAT_SHARE, RUNS, ConvertOptions
from .text import takes_conversations, with_written_text, written_shares

log = logging.getLogger(__name__)

COPIED, CHOSEN, TEXT = "copied", "chosen", "text"  # These are folders of a conversion, beside those of its runs.
MIXERS = {"lightning": "linear", "full": "softmax"}  # A config has other names for these.
SEQ_LEN, CONTEXT = 2048, 16_384
TOKEN_SHARES = {"align": 1, "distill": 3, "long": 1}
# Each run's peak learning rate is this multiple of the RMS of the teacher's attention weights. That differs tenfold
# between published models, and Adam's steps do not scale with it.
RELATIVE_RATES = {"align": 0.03, "distill": 0.004, "long": 0.001}
STEPS, BATCH_TOKENS = 2000, (2**14, 2**20)  # A run's batch is sized for about this many steps, within these bounds.
SHARED_KEYS = {
    "optimizer.weight_decay": 0, "schedule.warmup_fraction": 0.05, "schedule.final_ratio": 0.02,
    "checkpoint.every": 500, "validation.every": 500,
}  # fmt: skip


class Plan:
    """Everything about a conversion that follows from its command and its teacher. Making one writes no file.

    Args:
        words: the `key=value` arguments for the runs.
    """

    def __init__(self, options: ConvertOptions, words: Sequence[str], world: World) -> None:
        self.options, self.world = options, world
        self._keys = TypedKeys(words)
        self._tokens = read_count("tokens", options.tokens)
        if not 0 < self._tokens < 2**62:
            raise ConfigError(f"tokens must be positive, and a count that a run can reach, not {options.tokens}.")
        self.out = output_folder(options.out, "out").resolve()
        of_all = compose(as_words(self._keys.of_conversion), ranks=1).run
        self.is_dry, self.max_hours = of_all.dry, of_all.max_hours
        self.folder = output_folder(of_all.dir or f"{self.out}-conversion", "run.dir").resolve()
        if self.folder.is_relative_to(self.out):
            raise ConfigError(f"run.dir={of_all.dir} lies in out, which must hold only the export. Set another one.")

        self.teacher = StoredModel(options.model, "model")
        if others := sorted(set(self.teacher.architecture.layer_mixers) - {"softmax"}):
            raise ConfigError(f"model={options.model} has {others[0]} layers. Name a transformer of softmax layers.")
        if self.teacher.architecture.value_embeddings:
            raise ConfigError(f"model={options.model} has value embeddings, which linear layers lack. Name another.")
        self.lineage = Lineage(**inherited_lineage(Run(init_from=str(self.teacher.folder)), None, None))
        if not self.lineage.chat_template and (options.chat_share or options.prompts):
            raise ConfigError(f"model={options.model} has no chat template. Leave out chat_share and prompts.")
        self._teacher_context = self.lineage.context or SEQ_LEN
        self.layers = range(self.teacher.architecture.num_hidden_layers)
        self.named_layers = self._named_layers()
        by_share = min(int(options.softmax_share * len(self.layers) + 1e-9), len(self.layers) - 1)
        self.kept_count = by_share if self.named_layers is None else len(self.named_layers)
        self.context = options.context or min(CONTEXT, self._teacher_context)
        self.runs = RUNS if self.context > self._seq_len("distill") else RUNS[:-1]
        if self._keys.own["long"] and "long" not in self.runs:
            raise ConfigError(f"There is no long run at a context of {self.context:,}. Raise context for long.* keys.")
        self.configs = {name: self._config(name) for name in self.runs}
        self.written_tokens: Counter[str] = Counter()  # of each kind of text that the teacher writes
        for config in self.configs.values():
            for kind, share in written_shares(config.data, self.folder / TEXT).items():
                self.written_tokens[kind] += math.ceil(share * planned_tokens(config, None) / options.written_epochs)
        if options.format == "native":
            native_architecture(self.student(self.layers[: self.kept_count]), max_length=self.context)
            if self.named_layers is None:
                log.warning("llama.cpp and SGLang need every n-th layer to be softmax. For them, set softmax_layers.")

    def student(self, kept: Collection[int]) -> Architecture:
        """Returns the student's architecture if these layers stay softmax."""
        linear, softmax = (MIXERS.get(name, name) for name in (self.options.mixer, self.options.attention))
        mixers = [softmax if layer in kept else linear for layer in self.layers]
        return hybrid_architecture(self.teacher.architecture, mixers, self._student_options)

    def resolved(self, run: str) -> Config:
        """Resolves a run's config before its initial weights exist, and so refuses now what the run would refuse."""
        config = self.configs[run]
        kept = self.named_layers or (() if run == "align" else self.layers[: self.kept_count])
        given = {name: getattr(config.model, name) for name in FREE_OPTIONS if config.was_given(f"model.{name}")}
        model = replace(self.student(kept), **given)
        return resolve(replace(config, model=model, run=replace(config.run, init_from=None)), self.world)

    def settings(self, stage: str) -> Keys:
        """Returns what the command says about a stage's result. A command that changes it is another conversion."""
        options = self.options
        if stage in RUNS:
            train = self.configs[stage].train
            typed = {key: value for key, value in self._keys.of_run(stage).items() if changes_the_result(key)}
            of_long = {"context": self.context} if stage == "long" else {}
            return typed | of_long | {f"{stage}.train.tokens": train.tokens}
        of_others: dict[str, Keys] = {
            "write": {"chat_share": options.chat_share, "prompts": options.prompts}
            | {"the teacher's text": sorted(self.written_tokens), "written_epochs": options.written_epochs}
            | {f"{run}.train.tokens": config.train.tokens for run, config in self.configs.items()},
            "copy": {"mixer": options.mixer, "softmax_layers": self.named_layers, "format": options.format}
            | {f"model.{name}": value for name, value in self._student_options.items() if name in ADJUSTABLE},
            "choose": {"attention": options.attention, "softmax_share": f"{self.kept_count} layers"}
            | {f"model.{name}": value for name, value in self._student_options.items()},
        }
        return of_others[stage]

    def _named_layers(self) -> list[int] | None:
        if self.options.softmax_layers is None:
            return None
        named = sorted(set(self.options.softmax_layers))
        if not set(named) < set(self.layers):
            raise ConfigError(f"softmax_layers must be some of the layers from 0 to {self.layers[-1]}, and not all.")
        return named

    @cached_property
    def _student_options(self) -> dict[str, Any]:
        """The `model.*` keys of the command, which become part of the student's config."""
        typed = self._keys.of_student
        model = compose(["model=llama_tiny", *as_words(typed)], ranks=1).model
        names = [key.removeprefix("model.") for key in typed]
        if fixed := [name for name in names if name not in (*ADJUSTABLE, *FREE_OPTIONS)]:
            raise ConfigError(f"model.{fixed[0]} follows from the teacher. Leave it out.")
        is_qwen35 = (self.options.format, self.options.mixer) == ("native", "delta")  # That class needs the gate.
        return ({"softmax_gate": True} if is_qwen35 else {}) | {name: getattr(model, name) for name in names}

    @cached_property
    def teacher_fingerprint(self) -> str:
        """A digest of the teacher's weights. A folder or a hub name may hold other weights tomorrow."""
        digest, weights = xxhash.xxh3_128(), self.teacher.weights()
        for name in sorted(weights):
            digest.update(weights[name].contiguous().numpy().data)
        return digest.hexdigest()

    @cached_property
    def _weight_rms(self) -> float:
        weight = self.teacher.weights()[f"model.layers.{len(self.layers) // 2}.mixer.qkv.weight"]
        return float(weight.double().square().mean().sqrt())

    def _seq_len(self, run: str) -> int:
        default = self.context if run == "long" else min(SEQ_LEN, self._teacher_context)
        return size_or(self._keys.of_run(run).get("train.seq_len"), default)

    def _config(self, run: str) -> Config:
        typed, seq_len = self._keys.of_run(run), self._seq_len(run)
        tokens = max(1, self._tokens * TOKEN_SHARES[run] // sum(TOKEN_SHARES[name] for name in self.runs))
        if typed.get("train.tokens", "null") != "null":
            tokens = max(1, read_count("train.tokens", typed["train.tokens"]))
        is_beyond_teacher = run == "long" and seq_len > self._teacher_context
        keys = SHARED_KEYS | {
            "objective.kind": "alignment" if run == "align" else "next_token" if is_beyond_teacher else "distillation",
            "train.tokens": tokens,
            "train.seq_len": seq_len,
            "train.batch_size": self._batch_size(typed, tokens, seq_len),
            "optimizer.lr": f"{RELATIVE_RATES[run] * self._weight_rms:.1e}",
        }
        keys = overridden(keys | (self._stretched_positions(seq_len) if is_beyond_teacher else {}), typed)
        if run == "align" and keys.get("train.precision") == "fp8":
            keys["train.precision"] = "bf16"
        config = compose(as_words(keys), self.world.size)

        objective = dict(config.objective.options)
        if issubclass(find_objective(config.objective.kind), TeacherObjective):
            objective.setdefault("teacher", self.options.model)
        else:
            objective.pop("shard_teacher", None)
        origin = {"align": COPIED, "distill": CHOSEN, "long": "distill"}[run]
        return replace(
            config,
            data=with_written_text(
                replace(config.data, tokenizer=str(self.teacher.tokenizer)),
                self.folder / TEXT,
                self._chat_share(config),
            ),
            objective=replace(config.objective, options=objective),
            run=replace(
                config.run,
                name=f"{config.run.name if 'run.name' in typed else self.out.name}-{run}",
                dir=str(self.folder / run),
                init_from=str(self.folder / origin),
                seed=config.run.seed + RUNS.index(run),  # Each run then reads the text in another order.
            ),
        )

    def _batch_size(self, typed: Keys, tokens: int, seq_len: int) -> int:
        least, most = BATCH_TOKENS
        batch_tokens = min(max(2 ** round(math.log2(tokens / STEPS)), least), most, tokens)
        data_ranks = max(1, self.world.size // size_or(typed.get("parallel.sequence"), 1))
        unit = data_ranks * size_or(typed.get("train.micro_batch_size"), 1)
        return math.ceil(batch_tokens / seq_len / unit) * unit

    def _stretched_positions(self, length: int) -> Keys:
        """Returns the keys that stretch the kept layers' rotary embeddings beyond the teacher's context."""
        student = self.student(self.layers[: self.kept_count])
        needs_none = not self.kept_count or not student.rotary_fraction or student.window
        if needs_none or "model.rope_factor" in self._keys.shared:
            return {}
        return {
            "model.rope_factor": student.rope_factor * length / self._teacher_context,
            "model.rope_original_length": student.rope_original_length or self._teacher_context,
        }

    def _chat_share(self, config: Config) -> float:
        """By default, a teacher that chats adds conversations to each run that can take them."""
        if self.options.chat_share is not None:
            return self.options.chat_share
        chats = self.lineage.is_chat or self.options.prompts is not None
        return CHAT_SHARE if chats and takes_conversations(config) else 0.0
