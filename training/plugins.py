"""Finds the objective, optimizer and callbacks that a config names, and checks their options."""

from dataclasses import replace

from ..common.errors import ConfigError
from ..common.options import complete_options, declared_options
from ..common.plugins import import_class
from ..configs.schema import Config
from .callbacks.base import Callback
from .objectives.registry import find_objective
from .optimizers.registry import find_optimizer


def find_callbacks(names: list[str]) -> list[type[Callback]]:
    return [import_class(name, Callback, "callbacks.classes") for name in dict.fromkeys(names)]


def with_plugin_options(config: Config) -> Config:
    """Returns the config with a checked value for every option that its plug-ins declare.

    An option that none declares may be set to null, which removes it from a resumed run.
    """
    objective = find_objective(config.objective.kind)
    is_segmented = (config.train.segment_len or config.train.seq_len) < config.train.seq_len
    if is_segmented and objective.follows_split and not objective.is_per_token:
        raise ConfigError(
            f"The objective {config.objective.kind} needs whole sequences. Set parallel.sequence instead of "
            "train.segment_len."
        )
    if (is_segmented or config.parallel.sequence > 1) and not (objective.is_per_token or objective.follows_split):
        raise ConfigError(
            f"The objective {config.objective.kind} would see only slices of a sequence. Leave out train.segment_len "
            "and parallel.sequence or, if a token's loss needs no other token, set is_per_token = True in its class."
        )
    plugins: dict[str, list] = {
        "objective": [objective],
        "optimizer": [find_optimizer(config.optimizer.kind)],
        "callbacks": find_callbacks(config.callbacks.classes),
    }
    for name, classes in plugins.items():
        section = getattr(config, name)
        given = {
            key: value
            for key, value in section.options.items()
            if value is not None or key in declared_options(classes)
        }
        options = complete_options(classes, given, prefix=f"{name}.options.")
        config = replace(config, **{name: replace(section, options=options)})
    return config
