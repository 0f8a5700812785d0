"""Classes that a config names by their import path, and the options that they declare."""

import importlib
import sys
from dataclasses import dataclass

import pytest

from tnl.common.errors import ConfigError, UserError
from tnl.common.options import POSITIVE, REQUIRED, complete_options, option, options_of
from tnl.common.plugins import import_class

PLUGIN = "from tnl.common.errors import UserError\nclass Mine(UserError): ...\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into a folder on the import path. Each module leaves the file `ran` if it is imported."""
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)

    def files(texts):
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\nopen({str(tmp_path / 'ran')!r}, 'w').close()")
        importlib.invalidate_caches()

    yield files
    for name in [name for name in sys.modules.keys() - before if name.startswith("mine")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("mine.Mine", {"mine.py": PLUGIN}),
        ("mine.Mine", {"mine/__init__.py": "from .inner import Mine", "mine/inner.py": PLUGIN}),
        ("mine.inner.Mine", {"mine/inner.py": PLUGIN}),
    ],
)
def test_a_plugin_is_imported(write, tmp_path, path, files):
    write(files)
    assert import_class(path, UserError, "some.key").__name__ == "Mine"
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("path", "files", "message"),
    [
        ("mine.Mine", {"mine.py": ""}, "no file of mine imports tnl"),
        ("mine.__main__.Mine", {"mine/__main__.py": PLUGIN}, "by its import path"),
        ("mine.Mine", {"mine/__init__.py": PLUGIN, "mine/config.json": ""}, "saved model"),
        ("mine.Mine", {"mine/__init__.py": PLUGIN, "mine/checkpoints/step/manifest.json": ""}, "saved model"),
        ("mine.export.code.Mine", {"mine/export/code.py": PLUGIN, "mine/export/config.json": ""}, "saved model"),
        ("mine.Mine", {}, "No module named 'mine'. Install its package"),
    ],
)
def test_no_code_runs_that_is_no_plugin_or_came_with_a_model(write, tmp_path, path, files, message):
    write(files)
    with pytest.raises(ConfigError, match=message):
        import_class(path, UserError, "some.key")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", ["os.getcwd", "pathlib.Path"])
def test_only_a_subclass_of_the_base_is_returned(path):
    with pytest.raises(ConfigError, match=r"must be a subclass of tnl\.common\.errors\.UserError"):
        import_class(path, UserError, "some.key")


class Router:
    @dataclass
    class Options:
        experts: int = option(4, "The number of experts", POSITIVE)
        weight: "float" = 0.5
        layers: list[int] | None = None


class Teacher:
    @dataclass
    class Options:
        name: str = option(REQUIRED, "Its folder")
        experts: int = 4


def test_each_plugin_gets_its_own_options_with_their_types_and_defaults():
    values = complete_options([Router, Teacher, object], {"weight": 1, "name": "a", "layers": [2]}, "x.")
    assert values == {"experts": 4, "weight": 1.0, "layers": [2], "name": "a"}
    assert type(values["weight"]) is float
    assert options_of(Teacher, values) == Teacher.Options("a", 4)
    assert options_of(object, values) is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"expert": 2}, r"no key x\.expert\. Did you mean x\.experts\?.*\n  x\.experts=4  The number of experts"),
        ({"experts": 0}, r"x\.experts must be positive"),
        ({"experts": 2.5}, "must have the type int, not 2.5"),
        ({"experts": True}, "must have the type int, not True"),
        ({"layers": ["a"]}, r"must have the type list\[int\] \| None"),
    ],
)
def test_a_wrong_option_is_refused_with_its_fix(given, message):
    with pytest.raises(ConfigError, match=message):
        complete_options([Router], given, "x.")


def test_a_missing_option_and_two_meanings_of_one_name_are_refused():
    class Other:
        @dataclass
        class Options:
            experts: int = 8

    with pytest.raises(ConfigError, match=r"x\.name has no default"):
        complete_options([Teacher], {}, "x.")
    with pytest.raises(ConfigError, match="both declare the option experts"):
        complete_options([Router, Other], {}, "x.")
