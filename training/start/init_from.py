"""Implements `run.init_from`, which takes the architecture, tokenizer and initial weights from a model's folder."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

import torch
from torch import Tensor

from ...artifacts.export.record import check_settings_files, read_record
from ...artifacts.export.weights import FolderWeights, folder_architecture
from ...artifacts.run_files import TOKENIZER
from ...common.errors import ConfigError
from ...common.paths import user_path
from ...configs.load import DEFAULT_MODEL
from ...configs.schema import Config
from ...data.store.shards import is_prepared
from ...data.tokenizer import Encoder
from ...model.architecture import KERNEL_OPTIONS, Architecture
from ..feeding.text import TokenSource
from ..huggingface.conversion import run_architecture
from .finding import Start

FREE_OPTIONS = (*KERNEL_OPTIONS, "rope_base", "window")  # A longer context may need another RoPE base and window.
OF_RANDOM_WEIGHTS = ("initializer_range", "embedding_std", "output_std")  # These do not affect loaded weights.


def with_export(config: Config, start: Start | None = None) -> Config:
    """Gives a config the export's architecture and tokenizer. Once there is a checkpoint, they come from that."""
    source = start.began_from("init_from", config.run.init_from) if start else config.run.init_from
    if source is None:
        return config
    export = user_path(source, "run.init_from").absolute()
    data = config.data
    brings_its_tokenizer = data.tokenizer or (data.path and is_prepared(user_path(data.path, "data.path")))
    if not brings_its_tokenizer:
        data = replace(data, tokenizer=str(start.run / TOKENIZER if start else export))
    name = export.name if config.run.name == DEFAULT_MODEL else config.run.name
    architecture = run_architecture(start.manifest) if start else _architecture(export)
    run = replace(config.run, init_from=str(export), name=name)
    return replace(config, model=_with_given_options(architecture, config), data=data, run=run)


def _with_given_options(theirs: Architecture, config: Config) -> Architecture:
    """Applies the model options that the user set to the export's architecture, or refuses those that cannot change."""
    defaults = Architecture()
    options = {}
    for name in (field.name for field in fields(Architecture)):
        value = getattr(config.model, name)
        is_given = value != getattr(defaults, name) or config.was_given(f"model.{name}")
        if not is_given or name in OF_RANDOM_WEIGHTS or (name == "vocab_size" and value is None):
            continue
        if name not in FREE_OPTIONS and value != getattr(theirs, name):
            raise ConfigError(
                f"model.{name} is {value}, but the export in run.init_from has {getattr(theirs, name)}. "
                "Leave out model= and its keys: the export supplies the architecture."
            )
        options[name] = value
    return replace(theirs, **options)


def initial_weights(config: Config, mixture: TokenSource) -> Mapping[str, Tensor] | None:
    """Returns the export's weights under our names, or None for a run that starts from random ones.

    All checks are made here. Each weight is read from disk, in fp32, when it is asked for.
    """
    if (export := config.run.init_from) is None:
        return None
    if Encoder(export).fingerprint != mixture.tokenizer_fingerprint:
        raise ConfigError(
            f"The data's tokenizer is not that of run.init_from={export}. Leave data.tokenizer out for raw text, "
            f"or prepare the text again with tokenizer={export}."
        )
    folder = user_path(export, "run.init_from")
    check_settings_files(folder)
    return FolderWeights(folder, torch.float32)


def _architecture(export: Path) -> Architecture:
    if not (export / "config.json").is_file():
        raise ConfigError(f"run.init_from={export} has no config.json. Name a folder that `tnl export` wrote.")
    read_record(export)
    try:
        return folder_architecture(export)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"A run cannot start from run.init_from={export}: {error}") from None
