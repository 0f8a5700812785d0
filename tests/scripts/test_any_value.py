"""Feeds every verb's declared options with values drawn from a seed. TNL_DRAWS=20 draws more than the usual one."""

import importlib
import itertools
import json
import os
import random
import shutil
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import NoneType, SimpleNamespace
from typing import get_args, get_origin
from unittest import mock

import datasets
import huggingface_hub
import pytest
import yaml
from exports import exported
from helpers import slow
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from tnl.benchmarks.decoding import measure as decoding
from tnl.benchmarks.kernels import studies
from tnl.benchmarks.scaling import measure as scaling
from tnl.benchmarks.scan import measure as scan
from tnl.benchmarks.serving import measure as serving
from tnl.benchmarks.tgs import measure as tgs
from tnl.common import figures
from tnl.common.errors import UserError
from tnl.common.options import LARGEST_INTEGER, keys_of
from tnl.configs.keys import all_keys
from tnl.configs.load import compose
from tnl.eval.scaling import law
from tnl.inference.server import running
from tnl.scripts import bench, cli
from tnl.training.huggingface import export
from tnl.training.world import World

DRAWS = int(os.environ.get("TNL_DRAWS", 1))  # for each option
MOST_CASES = 12  # of one kind for one verb, in each draw: train has many keys, and composes slowly

PIECES = [
    *("$5", "$x^2$", "${x}", "$(x)", "|", "*a*", "_b_", "`", "[red]", "<i>", "&amp;", "#", "%s", "{0}", "\\"),
    *("'", '"', " ", ",", "=", ": ", ";", "(2)", "?", "~", "bücher", "数据", "🙂"),
]
LOOKALIKES = ["007", "1e3", "true", "1969-07-20", "???", "${x}", "[a]", "-x", "cost_$5_vs_$10"]
NO_NAMES = ["", " ", "~nobody_here/x", "./~x", "x" * 300, "a\nb", "\udcff", "text.jsonl/x", "'", "null", "."]
NUMBERS = {
    int: [-(10**23), -LARGEST_INTEGER, -1, 0, 1, 2**31, LARGEST_INTEGER, 2**64, 10**23],
    float: [-float("inf"), -1.0, 0.0, 1e-320, 1e-9, 1.0, 1e9, 1e308, float("inf"), float("nan")],
}
NO_NUMBERS = ["x", "1.5.2", "${x}", "½"]

# A command that works and is quick. Its inputs are in the folder that it runs in.
COMMANDS = {
    "plan": "train.steps=10",
    "batch": "run=run step=1",
    "serve": "model=model port=0 batch_size=1",
    "bench serving": "preset=tnl_tiny clients=1 tokens=2 document=8 out=out",
    "train": "run.dry=true data.path=text.jsonl wandb.mode=disabled",
    "convert": "model=llama out=out data.path=text.jsonl run.dry=true",
    "prepare": "source=text.jsonl out=out workers=1",
    "tokenizer": "source=text.jsonl size=280 out=out",
    "fit": " ".join(f"ladder/{number}" for number in range(9)) + " out=out",
    "export": "run=run out=out",
    "generate": "model=model max_new_tokens=1",
    "eval": "model=model data=text.jsonl limit=1 out=out",
    "compare": "run out=out",
    "bench tgs": "models=tnl_tiny lengths=16 wandb.mode=disabled out=out",
    "bench scaling": "model=tnl_tiny tgs=1000 ranks=2 out=out",
    "bench kernels": "studies=lengths lengths=8 heads=1 head_size=8 out=out",
    "bench scan": "out=out",
    "bench experts": "out=out",
    "bench finetune": "out=out",
    "bench decoding": "models=tnl_tiny lengths=4 tokens=2 out=out",
    "bench data": "source=text.jsonl tokenizer=model workers=1 scale=2 seconds=0 out=out",
}
SLOW = ("convert", "bench experts", "bench finetune")
EACH_COMMAND = pytest.mark.parametrize("command", [slow(name) if name in SLOW else name for name in COMMANDS])
INPUTS = {  # what a name must lead to, by option
    **dict.fromkeys(("source", "data", "data.path", "prompts"), "text.jsonl"),
    "data.validation_path": "held.jsonl",
    **dict.fromkeys(("model", "tokenizer", "data.tokenizer", "run.init_from"), "model"),
    "run": "run",
    "tasks": "quiz.jsonl",
}
TABLES = {("eval", "data"): "results.md", ("eval", "tasks"): "results.md", ("bench data", "tokenizer"): "data.md"}
NO_FILES = {("bench scaling", "model"), ("generate", "out")}  # a preset, and what needs another option
NO_FILES |= {("convert", name) for name in ("model", "out", "prompts")}  # Its own tests have these.
# A large value of these is a fair request for much work.
AMOUNTS = {"max_new_tokens", "seconds", "steps", "model.num_hidden_layers"}


def keys(command, *kinds):
    """The command's options whose value, or each item of it, is of one of these types."""
    module = importlib.import_module(f"tnl.scripts.{command}".replace("scripts.bench ", "benchmarks."))
    declared = all_keys() if command == "train" else keys_of(module.Options)
    return [key for key in declared if kind_of(key.type) in kinds]


def kind_of(annotation):
    inner = [argument for argument in get_args(annotation) if argument is not NoneType]
    return kind_of(inner[-1]) if inner else annotation


def is_list(key):
    return list in map(get_origin, (key.type, *get_args(key.type)))


def is_allowed(key, value):
    fits = not isinstance(value, int) or abs(value) <= LARGEST_INTEGER
    return fits and (key.option.allowed is None or key.option.allowed.holds(value))


def word(key, value):
    """The argument that gives an option this one value."""
    if not is_list(key):
        return f"{key.name}={value}"
    item = "'" + value.replace("'", "''") + "'" if isinstance(value, str) else value
    return f"{key.name}=[{item}]"


def awkward_name(generator):
    if generator.random() < 0.25:
        return generator.choice(LOOKALIKES)
    return f"a{''.join(generator.sample(PIECES, 8))}z"


def draws(command, *kinds, most=MOST_CASES):
    """The options to try, each with a generator that does not depend on the others."""
    declared = keys(command, *kinds)
    cases = [(key, random.Random(f"{command} {key.name} {draw}")) for key in declared for draw in range(DRAWS)]
    return random.Random(0).sample(cases, min(len(cases), most * DRAWS))


def load_without_listening(options):
    running.settings_of(options)
    running.load_engine(options)


def write_ladder(config):
    """Writes nine finished runs that follow a scaling law."""
    steps = yaml.safe_load(config)["train"]["steps"]
    for number, (size, tokens) in enumerate(itertools.product((1, 2, 4), repeat=2)):
        line = {"step": steps, "seconds": 1.0, "parameters": size, "tokens": tokens, "flops": 6.0 * size * tokens}
        Path(f"ladder/{number}").mkdir(parents=True)
        Path(f"ladder/{number}/config.yaml").write_text(config.replace("  batch_size: ", f"  batch_size: {number + 1}"))
        Path(f"ladder/{number}/metrics.jsonl").write_text(
            json.dumps(line | {"val_loss": 1 + 1 / size + 1 / tokens}) + "\n"
        )


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command with more arguments, as the shell would, in a folder that has its inputs. Nothing goes online."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(export, "push", lambda _folder, repository, *_: repository)
    # What is measured, and how finely it is drawn, does not depend on the names.
    point = {"length": 16, "tgs": 1.0, "mfu": 0.1, "peak_memory_gib": 1.0, "recompute": "none", "kernels": []}
    monkeypatch.setattr(tgs, "measure_model", lambda *_: [point])
    monkeypatch.setattr(studies, "_has_fla", lambda _: False)  # which tunes itself for minutes at each shape
    monkeypatch.setattr(scaling, "_measure", lambda *_: 1.0)
    monkeypatch.setattr(World, "connect", lambda *_: None)
    monkeypatch.setattr(scan, "CPU_SHAPES", [(1, 2, 2)])
    monkeypatch.setattr(figures, "DPI", 20)
    monkeypatch.setattr(serving, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(decoding, "BANDWIDTH_BYTES", {"cpu": 2**10, "cuda": 2**10})
    monkeypatch.setattr(running, "serve", load_without_listening)

    shutil.copy(exported().text, "text.jsonl")
    Path("held.jsonl").write_text(json.dumps({"text": "Training never reads this."}))
    Path("quiz.jsonl").write_text(json.dumps({"query": "a", "choices": ["b", "c"], "gold": 0}))
    shutil.copytree(exported().folder, "model")
    shutil.copytree(exported("llama").folder, "llama")
    shutil.copytree(exported().run, "run")
    write_ladder(Path("run/config.yaml").read_text())
    monkeypatch.setattr(law, "RESAMPLES", 5)
    inputs = set(tmp_path.iterdir())

    def run(command, *words):
        monkeypatch.setattr(sys, "argv", ["tnl", *command.split(), *COMMANDS[command].split(), *words])
        ending = SimpleNamespace(error=None, crash=None)
        try:
            cli.main()
        except SystemExit as stop:
            ending.error = stop.code
        except Exception:
            ending.crash = traceback.format_exc(limit=-2)
        ending.printed, said = capsys.readouterr()
        if ending.error and not str(ending.error).startswith("Error: "):  # Hydra prints the traceback itself
            ending.crash = said[-600:]
        ending.made = {path.name for path in set(tmp_path.iterdir()) - inputs}
        ending.files = [path for name in ending.made for path in (Path(name), *Path(name).rglob("*")) if path.is_file()]
        ending.pages = {path.name: path.read_text() for path in Path("out").glob("*.md")}
        for path in map(Path, ending.made):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        return ending

    with mock.patch.dict(os.environ):  # benchmarks set variables
        yield run


@pytest.fixture
def blank_figures(monkeypatch):
    """Rendering takes most of the time, and matters only where a name gets into a figure."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def assert_none(faults):
    assert not faults, "\n".join(f"{argument!a}: {fault}" for argument, fault in faults.items())


def test_every_verb_is_tried():
    assert set(COMMANDS) == {*cli.VERBS, *(f"bench {name}" for name in bench.BENCHMARKS)} - {"bench"}


@EACH_COMMAND
@pytest.mark.sampled(2)
def test_a_value_outside_its_declaration_is_refused_by_its_key(run, command):
    faults = {}
    for key, generator in draws(command, int, float, bool):
        outside = [number for number in NUMBERS.get(kind_of(key.type), []) if not is_allowed(key, number)]
        argument = word(key, generator.choice([*outside, generator.choice(NO_NUMBERS)]))
        ending = run(command, argument)
        if ending.crash or key.name not in str(ending.error) or ending.made:
            faults[argument] = ending.crash or ending.error or "accepted"
    assert_none(faults)


@EACH_COMMAND
@pytest.mark.sampled(3)
def test_an_extreme_within_its_declaration_works_or_is_refused(run, blank_figures, command):
    faults = {}
    for key, generator in draws(command, int, float):
        inside = [number for number in NUMBERS[kind_of(key.type)] if is_allowed(key, number)]
        if inside := [number for number in inside if number <= 1 or key.name not in AMOUNTS]:
            argument = word(key, generator.choice(inside))
            if crash := run(command, argument).crash:
                faults[argument] = crash
    assert_none(faults)


@pytest.mark.slow
@EACH_COMMAND
def test_text_that_names_nothing_works_or_is_refused(run, blank_figures, command):
    """A refusal names the key or the text, and leaves no file behind. A name of an input never works."""
    faults = {}
    for key, generator in draws(command, str):
        text = generator.choice([*NO_NAMES, awkward_name(generator), awkward_name(generator)])
        if key.name == "tasks":
            text += ".jsonl"  # any other name has the harness list its thousands of tasks
        ending = run(command, word(key, text))
        names = [*key.name.split(".")[1:], key.name, f"no key {text}."]
        names += [text.removeprefix("./"), repr(text)[1:-1]] if text.strip(" .'") else []
        if ending.crash:
            faults[word(key, text)] = ending.crash
        elif ending.error and not any(name in ending.error for name in names):
            faults[word(key, text)] = f"not named in {ending.error}"
        elif ending.error and ending.files:
            faults[word(key, text)] = f"left {ending.files}"
        elif not ending.error and key.name in INPUTS and text not in ("", "null", "."):
            faults[word(key, text)] = "accepted"
    assert_none(faults)


@EACH_COMMAND
@pytest.mark.sampled(2)
def test_a_file_or_a_folder_may_have_any_name(run, command):
    faults = {}
    for key, generator in draws(command, str, most=100):
        if key.name not in {*INPUTS, "out"} or (command, key.name) in NO_FILES:
            continue
        name = awkward_name(generator)
        typed = name + Path(INPUTS.get(key.name, "")).suffix
        if key.name in INPUTS:
            source = Path(INPUTS[key.name])
            (shutil.copytree if source.is_dir() else shutil.copy)(source, typed)
        ending = run(command, word(key, typed))
        table = TABLES.get((command, key.name))
        if ending.crash or ending.error or typed not in ending.made:
            faults[word(key, typed)] = ending.crash or ending.error or f"made {ending.made}"
        elif table and not (name in ending.printed and name in shown(ending.pages[table])):
            faults[word(key, typed)] = f"altered in {ending.printed}"
    assert_none(faults)


def shown(markdown):
    """The text that a reader of the page sees."""
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    return "\n".join("".join(part.content for part in block.children) for block in blocks if block.children)


@pytest.mark.parametrize("draw", range(3 * DRAWS))
def test_a_prompt_and_a_runs_name_are_shown_as_typed(run, draw):
    name = awkward_name(random.Random(draw))
    assert run("generate", f"prompt={name}").printed.startswith(name)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["run"]["name"] = name
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    ending = run("compare")
    assert f"| {name} |" in ending.printed
    assert name in shown(ending.pages["compare.md"]).splitlines()


def test_a_runs_config_holds_its_text_as_typed():
    faults = {}
    for key, generator in draws("train", str, most=100):
        if key.option.allowed is not None or is_list(key) or get_origin(key.type) is dict:
            continue
        if key.name == "model.feed_forward":  # It names a class, which composing looks up.
            continue
        name = awkward_name(generator)
        if name == "???":  # Hydra's mark for a missing value
            with pytest.raises(UserError, match=key.name):
                compose([word(key, name)])
            continue
        source = ["data.sources.NAME.path=text"] if key.name.startswith("data.sources.") else []
        try:
            value = compose([*source, word(key, name)])
            for part in key.name.split("."):
                value = value[part] if isinstance(value, dict) else getattr(value, part)
        except UserError as error:
            value = error
        if value != name:
            faults[word(key, name)] = value
    assert_none(faults)
