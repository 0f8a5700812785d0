"""Finds the settings that a run accepts, but that the rest of its config leaves without effect."""

from operator import attrgetter

from ..model.architecture import KERNEL_OPTIONS
from ..model.registry import built_in, find_mixer
from ..model.stack import mixers_of
from .keys import RUN_KEYS
from .schema import Config


def unused_settings(config: Config) -> list[str]:
    """Returns a warning for each setting that has no effect."""
    lacking = _keys_of_absent_mixers(config)
    warnings = []
    for name, key in RUN_KEYS.items():
        value = attrgetter(name)(config)
        if value == key.default or value == []:
            continue
        needs = key.option.needs
        if name in lacking:
            warnings.append(f"{name} has no effect without the mixer {lacking[name]}.")
        elif needs and not needs.holds(config):
            warnings.append(f"{name} has no effect without {needs.wording}.")
    return warnings


def _keys_of_absent_mixers(config: Config) -> dict[str, str]:
    """Maps each key that none of the model's mixers uses to the oldest built-in mixer that does."""
    owned = {key for mixer in mixers_of(config.model).values() for key in mixer.own_keys}
    owned.update(KERNEL_OPTIONS)  # A sweep sets these for all its models, so they deserve no warning.
    names = sorted(built_in("mixers"), key=lambda name: (find_mixer(name).format_version, name), reverse=True)
    return {f"model.{key}": name for name in names for key in find_mixer(name).own_keys if key not in owned}
