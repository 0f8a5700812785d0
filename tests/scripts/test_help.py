import importlib
import re
import sys

import pytest

from tnl.common.options import keys_of
from tnl.configs.keys import all_keys
from tnl.scripts import bench, cli

COMMANDS = [*(verb for verb in cli.VERBS if verb != "bench"), *(f"bench {name}" for name in bench.BENCHMARKS)]


def help_of(command, monkeypatch, capsys, flag="--help"):
    monkeypatch.setattr(sys, "argv", ["tnl", *command.split(), flag])
    try:
        cli.main()
    except SystemExit as ending:
        assert ending.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("flag", ["-h", "--help"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_verbs_help_lists_each_key_with_its_meaning(command, flag, monkeypatch, capsys):
    module = importlib.import_module(f"tnl.scripts.{command}".replace("scripts.bench ", "benchmarks."))
    keys = all_keys() if command == "train" else list(keys_of(module.Options))
    text = help_of(command, monkeypatch, capsys, flag)
    assert keys
    for key in keys:
        assert re.search(rf"^  {re.escape(key.name)}=", text, re.MULTILINE)
        assert key.option.help, key.name
        assert key.option.help in " ".join(text.split())


@pytest.mark.parametrize(("command", "names"), [("", cli.VERBS), ("bench", bench.BENCHMARKS)])
def test_a_list_of_verbs_names_each_with_its_purpose(command, names, monkeypatch, capsys):
    lines = [line.split(maxsplit=1) for line in help_of(command, monkeypatch, capsys).splitlines()]
    assert all([name, purpose] in lines for name, purpose in names.items())
