import csv

import pandas as pd
import pytest

from tnl.data.errors import DataError
from tnl.data.formats import delimited
from tnl.data.formats.readers import read_file

UNQUOTED = [
    ['"It was late.', 'The "lamp" was out.', 'Good night."'],
    ['"Never closed.', "The end."],
    ['"Yes," she said.', 'A 5" disk', '"Quite."'],
    ["First.", '"Quite."'],
]


@pytest.mark.parametrize("layout", ["{text}", "{id}\t{text}", "{text}\t{id}", "{id}\t{text}\t{id}x"])
@pytest.mark.parametrize("texts", UNQUOTED)
def test_a_tsv_without_quoting_gives_its_rows_as_written(tmp_path, texts, layout):
    lines = [layout.format(id="id", text="text"), *(layout.format(id=n, text=text) for n, text in enumerate(texts))]
    (tmp_path / "a.tsv").write_text("\n".join(lines) + "\n")
    assert list(read_file(tmp_path / "a.tsv", None)) == texts


@pytest.mark.parametrize("style", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("special", ['She said "no".', "Two\nlines", "A\ttab", '"It was late.', "line\n" * 50])
def test_a_tsv_with_quoting_gives_the_texts_that_were_saved(tmp_path, monkeypatch, special, style):
    monkeypatch.setattr(delimited, "SAMPLE_CHARS", 100)
    texts = ["plain", special, "plain"] * 20
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "a.tsv", sep="\t", quoting=style)
    assert list(read_file(tmp_path / "a.tsv", None)) == texts


def test_the_quotes_that_excel_puts_round_a_comma_are_removed(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Late, and cold."\n2\tDark.\n')
    assert list(read_file(tmp_path / "a.tsv", None)) == ["Late, and cold.", "Dark."]


@pytest.mark.parametrize("rows", ['1\t"It was late.\n2\tGood night."\n', '1\t"One."\n2\t"Two."\n3\t"Three."\n'])
def test_a_tsv_that_reads_both_ways_is_refused(tmp_path, rows):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + rows)
    with pytest.raises(DataError, match=r"a\.tsv, line 2.*name the file \.csv"):
        list(read_file(tmp_path / "a.tsv", None))


def test_a_tsv_that_is_named_csv_is_read_with_quoting(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"if x:\n\treturn"\n')
    assert list(read_file((tmp_path / "a.tsv").rename(tmp_path / "a.csv"), None)) == ["if x:\n\treturn"]


TITLES = [
    "", "Stories\n", "Story\n", "Stories, 2024\n\n", "# Exported: today\n# By: me\n", "Stories, 2024\n",
    "Stories,2024\n", "Stories, second edition\n", "Stories, poems, and songs\n", '"Stories, 2024",\n',
]  # fmt: skip


@pytest.mark.parametrize("title", ["Text\n", "Text, 2024\n"])
def test_a_title_that_names_the_column_is_not_the_header(tmp_path, title):
    (tmp_path / "a.csv").write_text(title + "id,text\n1,One.\n2,Two.\n")
    assert list(read_file(tmp_path / "a.csv", None)) == ["One.", "Two."]


@pytest.mark.parametrize("title", TITLES)
@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("a.csv", 'text\nOne.\n"Two, too."\n'),
        ("a.csv", "text\nOne.\nTwo, too.\n"),
        ("a.tsv", "Text\nOne.\nTwo, too.\n"),
        ("a.csv", 'id,text\n1,One.\n2,"Two, too."\n'),
    ],
)
def test_a_title_changes_nothing(tmp_path, title, name, table):
    (tmp_path / name).write_text(title + table)
    assert list(read_file(tmp_path / name, None)) == ["One.", "Two, too."]
