"""The base class of the objectives that learn from a teacher."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ...common.errors import ConfigError
from ...common.options import REQUIRED, option, options_of
from ...configs.schema import Config
from ...data.tokenizer import PADDING_TOKEN, load_tokenizer
from ...model.architecture import Architecture
from ...model.mixer import Use
from ...model.stack import check_device, check_use, components_of, mixers_of
from ..feeding.text import data_tokenizer
from ..hardware import DTYPES, GIB, memory_gib
from ..huggingface.stored_model import StoredModel
from ..sharded.frozen import ResidentModel, frozen_bytes
from ..world import World
from .base import Objective
from .teacher_inputs import TeacherInputs

KEY = "objective.options.teacher"
WHOLE_SHARE = 0.25  # By default a teacher is sharded if it would take more than this share of a GPU's memory.


class TeacherObjective(Objective):
    """Has a frozen `teacher`, which runs in the run's dtype and is no part of a checkpoint."""

    follows_split = True
    teacher: ResidentModel
    teacher_inputs: TeacherInputs

    @dataclass
    class Options:
        teacher: str = option(REQUIRED, "A model's folder or hub name, or a run, with the tokenizer of the data")
        shard_teacher: bool | None = option(
            None, "Shard the teacher over the ranks. By default at ZeRO-3, or if it needs a quarter of a GPU's memory"
        )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._config = config

    def connect(self, world: World, ranks: ProcessGroup) -> None:
        config, stored = self._config, StoredModel(self.options.teacher, KEY)
        architecture = replace(stored.architecture, backend=config.model.backend)
        dtype = DTYPES[config.train.precision]
        is_sharded = any(world.on_all(lambda: self._shards(config, architecture, world) > 1))  # GPUs may differ.
        if is_sharded and any(world.on_all(lambda: config.train.cuda_graph)):
            raise ConfigError(
                "Some ranks must shard the teacher, and others have planned a CUDA graph with all of it. "
                "Set objective.options.shard_teacher=true."
            )
        self.teacher = ResidentModel(architecture, stored.weights(), world.device, dtype, ranks if is_sharded else None)
        self.teacher_inputs = TeacherInputs(stored, config.data)
        self.frozen_fingerprint = self.teacher.fingerprint

    @classmethod
    def check(cls, config: Config, world: World) -> None:
        stored = cls._stored(config)
        _check_tokenizer(config, stored)
        is_split = config.parallel.sequence > 1
        try:
            check_use(stored.architecture, Use(packed=config.data.reset_documents, sliced=is_split))
            check_device(stored.architecture, world.device, DTYPES[config.train.precision])
        except ConfigError as error:
            raise ConfigError(f"The teacher cannot take part in this run. {error}") from None
        for name, mixer in mixers_of(stored.architecture).items():
            if is_split and not mixer.can_split(stored.architecture):
                raise ConfigError(f"The teacher's mixer {name} cannot be split. Leave parallel.sequence out.")

    @classmethod
    def why_no_replay(cls, config: Config, world: World) -> str | None:
        teacher = cls._stored(config).architecture
        if cls._shards(config, teacher, world) > 1:
            return "the teacher is sharded"
        for name, component in components_of(teacher).items():
            if not component.can_replay(teacher):
                return f"the teacher's layer {name} does not say that it can be replayed"
        return super().why_no_replay(config, world)

    @classmethod
    def extra_gib(cls, config: Config, world: World) -> float:
        """Counts the teacher's weights, and what its pass through one feed-forward layer holds."""
        architecture, train = cls._stored(config).architecture, config.train
        dtype = DTYPES[train.precision]
        tokens = (train.micro_batch_size or 1) * train.seq_len / config.parallel.sequence
        values = tokens * (3 * architecture.intermediate_size + 4 * architecture.hidden_size)
        weights = frozen_bytes(architecture, dtype, cls._shards(config, architecture, world))
        return (weights + values * dtype.itemsize) / GIB

    @classmethod
    def describe(cls, config: Config, world: World) -> str:
        shards = cls._shards(config, cls._stored(config).architecture, world)
        place = f"sharded over {shards} ranks" if shards > 1 else "whole on each rank"
        return f"{config.objective.kind} from the teacher {cls._options(config).teacher}, which is {place}"

    @classmethod
    def _options(cls, config: Config) -> Any:
        return options_of(cls, config.objective.options)

    @classmethod
    def _stored(cls, config: Config) -> StoredModel:
        return StoredModel(cls._options(config).teacher, KEY)

    @classmethod
    def _shards(cls, config: Config, teacher: Architecture, world: World) -> int:
        """Returns how many ranks share one copy of the teacher."""
        is_sharded = cls._options(config).shard_teacher
        if is_sharded is None:
            is_sharded = _must_be_sharded(teacher, config, world.device)
        if not is_sharded:
            return 1
        return config.parallel.sharing_ranks(world.size) if config.parallel.zero_stage else world.size


def _must_be_sharded(teacher: Architecture, config: Config, device: torch.device) -> bool:
    """Tells whether a run shards a frozen model of this size by default."""
    memory = GIB * (config.train.memory_limit_gib or memory_gib(device))
    size = frozen_bytes(teacher, DTYPES[config.train.precision], shards=1)
    return config.parallel.zero_stage == 3 or size > WHOLE_SHARE * memory


def _check_tokenizer(config: Config, teacher: StoredModel) -> None:
    """Refuses a teacher to whom an id of the data means something else. It may have further tokens."""
    if config.data.recall_pairs:
        raise ConfigError("A teacher needs text in its own tokenizer. Leave data.recall_pairs out.")
    theirs = load_tokenizer(str(teacher.tokenizer)).get_vocab()
    ours = load_tokenizer(data_tokenizer(config.data), config.data.end_token).get_vocab()
    for name, token in sorted(ours.items(), key=lambda item: item[1]):
        if theirs.get(name) != token and name != PADDING_TOKEN.format(token):
            raise ConfigError(
                f"The teacher has another tokenizer than the data, as at the id {token}. Set "
                f"data.tokenizer={teacher.tokenizer} for raw text, or prepare the text again with that tokenizer."
            )
