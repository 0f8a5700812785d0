"""Implements `run.init_from`, which takes the architecture, tokenizer and initial weights from a model or a run."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

from torch import Tensor

from ...artifacts.export.hub import is_hub_model
from ...artifacts.run_files import TOKENIZER, is_run_folder
from ...common.errors import ConfigError, RunError
from ...common.options import OnResume, keys_of
from ...common.paths import user_path
from ...configs.load import DEFAULT_MODEL
from ...configs.schema import Config
from ...data.store.shards import is_prepared
from ...data.tokenizer import Encoder
from ...model.architecture import Architecture
from ..feeding.text import TokenSource
from ..huggingface.conversion import run_architecture
from ..huggingface.stored_model import StoredModel
from .finding import Start

KEY = "run.init_from"
FREE_OPTIONS = [key.name for key in keys_of(Architecture) if key.option.on_resume is not OnResume.REFUSED]
OF_RANDOM_WEIGHTS = ("initializer_range", "embedding_std", "output_std")  # These do not affect loaded weights.
# In these, null stands for a value that follows from other keys.
EXPERT_DEFAULTS = ("expert_size", "router", "normalize_routing", "shared_gate", "dense_layers")


def with_export(config: Config, start: Start | None = None) -> Config:
    """Gives a config the architecture and tokenizer of `run.init_from`, or of its own checkpoint once it has one."""
    source = start.began_from("init_from", config.run.init_from) if start else config.run.init_from
    if source is None:
        return config
    step = config.run.init_step
    if start:
        architecture, tokenizer = run_architecture(start.manifest), start.run / TOKENIZER
        stored = start.manifest.config["run"]["init_step"]
        if step not in (None, stored):
            raise RunError(f"{start.run} holds another run: run.init_step was {stored}. Set a new run.dir.")
        step = stored
    elif step is not None and not is_run_folder(user_path(source, KEY)):
        raise ConfigError(f"run.init_step chooses among a run's checkpoints, and {source} is no run folder. Remove it.")
    else:
        model = StoredModel(source, KEY, step)
        architecture, tokenizer = model.architecture, model.tokenizer
        step = model.manifest.step if model.manifest else None
    if not is_hub_model(source):
        source = str(user_path(source, KEY).absolute())
    data = config.data
    brings_its_tokenizer = data.tokenizer or (data.path and is_prepared(user_path(data.path, "data.path")))
    if not brings_its_tokenizer:
        data = replace(data, tokenizer=str(tokenizer))
    name = Path(source).name if config.run.name == DEFAULT_MODEL else config.run.name
    run = replace(config.run, init_from=source, init_step=step, name=name)
    return replace(config, model=_with_given_options(architecture, config), data=data, run=run)


def _with_given_options(theirs: Architecture, config: Config) -> Architecture:
    """Applies the model options that the user set to a trained architecture, or refuses those that cannot change."""
    defaults = Architecture()
    options = {}
    for name in (field.name for field in fields(Architecture)):
        value = getattr(config.model, name)
        is_given = value != getattr(defaults, name) or config.was_given(f"model.{name}")
        if not is_given or name in OF_RANDOM_WEIGHTS or (name == "vocab_size" and value is None):
            continue
        if name not in FREE_OPTIONS and value != getattr(theirs, name):
            if name in EXPERT_DEFAULTS and replace(theirs, **{name: value}).expert_settings == theirs.expert_settings:
                continue
            raise ConfigError(
                f"model.{name} is {value}, but the model in run.init_from has {getattr(theirs, name)}. "
                "Leave out model= and its keys: that model supplies the architecture."
            )
        options[name] = value
    return replace(theirs, **options)


def initial_weights(config: Config, mixture: TokenSource) -> Mapping[str, Tensor] | None:
    """Returns the weights of `run.init_from` under our names, or None for a run that starts from random ones.

    Each weight is read from disk, in fp32, when it is asked for.
    """
    if config.run.init_from is None:
        return None
    model = StoredModel(config.run.init_from, KEY, config.run.init_step)
    fingerprint = model.manifest.tokenizer if model.manifest else Encoder(str(model.tokenizer)).fingerprint
    if fingerprint != mixture.tokenizer_fingerprint:
        raise ConfigError(
            f"The data's tokenizer is not that of {KEY}={config.run.init_from}. Leave data.tokenizer out for raw "
            f"text, or prepare the text again with tokenizer={model.tokenizer}."
        )
    return model.weights()
