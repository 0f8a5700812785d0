from dataclasses import dataclass, field

import pytest

from tnl.common.errors import ConfigError
from tnl.common.options import FRACTION, POSITIVE, REQUIRED, keys_of, option
from tnl.scripts.terminal.options import describe_keys, parse, usage


@dataclass
class Options:
    """Does a thing."""

    out: str = option(REQUIRED, "where it goes")
    data: list[str] = option(["a", "b"], "what it reads", example="[x.txt]")
    depths: list[float] = option([0.5], "how deep", FRACTION)
    limit: int | None = option(None, "word " * 30 + "end", POSITIVE)
    column: str | None = option(None, "of a table")
    force: bool = option(False, "go on")


@dataclass
class Nested:
    """Has a section."""

    section_with_a_very_long_name: Options = field(default_factory=lambda: Options("x"))


@pytest.mark.parametrize(
    ("typed", "items"),
    [
        ("007", ["007"]),
        ("[a b,${x}]", ["a b", "${x}"]),
        ("[1e3, true, null, ???, 1969-07-20]", ["1e3", "true", "null", "???", "1969-07-20"]),
        ("a: b,c #d,{e},*f,it's", ["a: b", "c #d", "{e}", "*f", "it's"]),
        ("""['a,b', " c ", 'it''s']""", ["a,b", " c ", "it's"]),
        ("[draft] book[12].txt", ["[draft] book[12].txt"]),
        ("[]", []),
    ],
)
def test_a_list_of_text_stays_text(typed, items):
    assert parse(Options, ["out=x", f"data={typed}"]).data == items


def test_values_take_their_declared_types():
    words = ["out=null", "limit=010", "depths=0,1e-1", "force=True", "column=null"]
    assert parse(Options, words) == Options("null", limit=10, depths=[0.0, 0.1], force=True, column=None)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("limit=0", "limit must be positive, not 0"),
        ("limit=${x}", "limit must be a whole number"),
        (f"limit={10**23}", "limit must be at most"),
        ("depths=[0,nan]", "depths must be between 0 and 1, not nan"),
        ("force=maybe", "force must be true or false"),
        ("column=\udcff", "not UTF-8"),
        ("limt=1", "Did you mean limit"),
        ("limit", "key=value"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(word, message):
    with pytest.raises(ConfigError, match=message):
        parse(Options, ["out=x", word])


def test_a_missing_key_is_asked_for():
    with pytest.raises(ConfigError, match=r"^Add out=\.\.\."):
        parse(Options, [])


def test_help_shows_defaults_as_typed_and_what_is_allowed(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(Options, ["--help"])
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 110
    assert " ".join(" ".join(lines).split()) == (
        "Does a thing. out=... where it goes data=[a,b] what it reads (such as [x.txt]) "
        f"depths=[0.5] how deep (each between 0 and 1) limit=null {'word ' * 30}end (positive) "
        "column=null of a table force=false go on"
    )


def test_help_names_the_keys_of_a_section():
    assert usage(Nested).endswith(describe_keys(keys_of(Nested)))
    assert f"  section_with_a_very_long_name.force=false\n{' ' * 36}go on" in usage(Nested)
