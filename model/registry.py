"""Finds the class that a name in the config stands for. An export replaces this file with a table of its classes."""

import functools
import importlib
import pkgutil
from pathlib import Path
from typing import TypeVar

from ..common.errors import ConfigError
from ..common.plugins import import_class
from .feed_forward import FeedForward
from .mixer import Mixer

T = TypeVar("T")


def find_mixer(name: str) -> type[Mixer]:
    return _find(name, Mixer, folder="mixers", key="model.mixers")


def find_feed_forward(name: str) -> type[FeedForward]:
    return _find(name, FeedForward, folder="feed_forwards", key="model.feed_forward")


@functools.cache
def built_in(folder: str) -> tuple[str, ...]:
    """Returns the names of tnl's own `mixers` or `feed_forwards`."""
    return tuple(module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name(folder))]))


def _find(name: str, base: type[T], folder: str, key: str) -> type[T]:
    """Returns the class that is defined in the file of that name in `folder`, or the one at an import path."""
    if "." in name:
        return import_class(name, base, key)
    if name not in built_in(folder):
        raise ConfigError(
            f"{key} takes {', '.join(built_in(folder))}, or a class of your own as my_package.MyClass, not {name!r}."
        )
    module = importlib.import_module(f".{folder}.{name}", __package__)
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, base))
    [found] = (value for value in classes if value.__module__ == module.__name__)
    return found
