import bz2
import csv
import gzip
import io
import json
import lzma
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tnl.data.errors import DataError
from tnl.data.formats import text_files
from tnl.data.formats.readers import read_file

TEXTS = ['The café, "open"; at\tdawn.', "Two\n\nparagraphs\u2028— 🙂", "NA", "007", "long " * 30_000]
RECORDS = [{"id": n if n % 2 else str(n), "text": text} for n, text in enumerate(TEXTS)]


def table(delimiter, header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


def zstd(data):
    """Compresses as `zstd --long=31` does from a pipe, with a window that decompressors refuse by default."""
    library = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    compressor = library.ZstdCompressor(options={library.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


CONTENTS = {
    "plain.txt": TEXTS[1],
    "lines.jsonl": json_lines(RECORDS),
    "lines.json": "\n" + json_lines(RECORDS).replace("\n", "\n \n\ufeff"),
    "array.json": json.dumps(RECORDS, indent=2),
    "printed-by-jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings.json": json.dumps(TEXTS),
    "other-name.JSONL": json_lines({"Content": text, "meta": None} for text in TEXTS),
    "commas.csv": table(",") + "\n,\nid,text\n",
    "semicolons.csv": "\n" + table(";", ("ID", " Text ")),
    "excel.csv": "sep=|\n" + table("|"),
    "titled.csv": "Stories;\n# Exported: today\n\n" + table(";"),
    "tabs.tsv": table("\t"),
}
SAVERS = {
    "utf-8": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16-le": lambda text: ("\ufeff" + text).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    ".gz": lambda text: (
        gzip.compress(text.encode("utf-16")[:99]) + gzip.compress(text.encode("utf-16")[99:]) + bytes(9)
    ),
    ".zst": lambda text: zstd(text[:9].encode()) + zstd(text[9:].encode()),
    ".bz2": lambda text: bz2.compress(text.encode()),
    ".xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_files_as_people_save_them_give_the_same_texts(tmp_path, saver):
    for name, content in CONTENTS.items():
        path = tmp_path / (name + saver * saver.startswith("."))
        path.write_bytes(SAVERS[saver](content))
        assert list(filter(None, read_file(path, None))) == ([content] if name == "plain.txt" else TEXTS), name


@pytest.mark.parametrize("name", ["a.parquet", "file.arrow", "stream.arrow"])
def test_columnar_files_give_their_text_column(tmp_path, name):
    data = pa.table({"n": range(6), "TEXT": [*TEXTS, None]})
    open_writer = {"a.parquet": pq.ParquetWriter, "file.arrow": pa.ipc.new_file, "stream.arrow": pa.ipc.new_stream}
    with open_writer[name](str(tmp_path / name), data.schema) as writer:
        writer.write_table(data, 2)
    assert list(read_file(tmp_path / name, None)) == [*TEXTS, ""]
    with pytest.raises(DataError, match="row 1: expected a text, found the int"):
        list(read_file(tmp_path / name, "n"))


def test_the_named_column_wins(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "no", "Poem": "one"}\n{"poem": "two"}\n{"poem": NaN}\n')
    assert list(read_file(tmp_path / "a.jsonl", "poem")) == ["one", "two", ""]


@pytest.mark.parametrize(
    ("name", "content", "texts", "warning"),
    [
        ("empty.jsonl", "", [], "holds no documents"),
        ("header.csv", "id,text\n", [], "holds no documents"),
        ("titled.csv", "Stories\nid,text\n1,a\n", ["a"], "taking line 2 for the header"),
    ],
)
def test_a_doubtful_file_is_named_in_a_warning(tmp_path, caplog, name, content, texts, warning):
    (tmp_path / name).write_text(content)
    assert list(read_file(tmp_path / name, None)) == texts
    assert name in caplog.text and warning in caplog.text


FAULTS = [
    ("cut.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
    ("comma.json", b'\n[\n"a"\n"b"]', "line 4: not valid JSON"),
    ("renamed.jsonl", b'{"text": "a"}\n{"content": "b"}', "line 2: no column 'text'.*data.text_column"),
    ("unclear.jsonl", b'{"body": "a", "content": "b"}', "line 1: any of .*data.text_column"),
    ("list.jsonl", b'{"text": ["a"]}', "line 1: expected a text, found the list"),
    ("surrogate.jsonl", b'{"text": "\\ud83d"}', "line 1: .*surrogate"),
    ("latin.txt", "a\ncafé".encode("cp1252"), "line 2: the byte 0xe9.*UTF-8"),
    ("latin.csv", "text\na\ncafé".encode("cp1252"), "line 3: the byte 0xe9.*UTF-8"),
    ("no-mark.txt", "abc".encode("utf-16-le"), "line 1: the byte 0x00.*UTF-8"),
    ("headless.csv", b"first document\nsecond", "line 1: no column 'text'"),
    ("labelled.csv", b"one,poem\ntwo,story\nthree,poem", "line 1: no column 'text'"),
    ("under-title.csv", b"Stories\n\nid,text\n1,a,b", "line 4: 3 fields"),
    ("twice.csv", b"text,text\na,b", "line 1: any of"),
    ("unquoted.csv", b'id,text\n1,"a\nb"\n2,c, d', "line 4: 3 fields, but the header has 2"),
    ("open-quote.csv", b'id,text\n1,"a\n2,b\n', "line 2: unexpected end of data"),
    ("cut.jsonl.gz", gzip.compress(json_lines(RECORDS).encode())[:-9], "copy it again"),
    ("flipped.txt.gz", gzip.compress(b"abc")[:-8] + bytes(8), "CRC check failed"),
    ("unpacked.txt.gz", b"It was late.", "Not a gzipped file.*suffix"),
    ("packed.jsonl", gzip.compress(b'"It was late."'), "If the file is compressed.*suffix"),
    ("one-name.csv", b"text\n1,a\n2,b", "line 2: 2 fields, but the header has 1"),
    ("labels.csv", b"id,kind\n1,text\n2,image", "line 1: no column 'text'"),
    ("tab-inside.tsv", b'id\ttext\n1\t5" disk\n2\ta\tb', "line 3: 3 fields.*no tab inside"),
    ("part-0", b'{"text": "a"}\n{"text": "b"}', r"looks like JSON Lines.*Name it \.jsonl"),
    ("cut.parquet", b"PAR1 and no more", "Copy it again"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_fault_names_its_file_line_and_fix(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        list(read_file(tmp_path / name, None))


def test_a_zstd_file_that_is_cut_short_or_misnamed_is_refused(tmp_path):
    (tmp_path / "a.jsonl.zst").write_bytes(zstd(json_lines(RECORDS).encode())[:-9])
    with pytest.raises(DataError, match="ended before the end"):
        list(read_file(tmp_path / "a.jsonl.zst", None))
    (tmp_path / "a.jsonl.zst").write_text(json_lines(RECORDS))
    with pytest.raises(DataError, match=r"Unknown frame.*suffix"):
        list(read_file(tmp_path / "a.jsonl.zst", None))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", [None, "index", "split", "table", "records"])
def test_a_table_from_pandas_to_json_gives_its_rows(tmp_path, orient, indent):
    frame = pd.DataFrame({"id": range(5), "text": TEXTS}, index=[10, 9, 2, 1, 0])
    frame.to_json(tmp_path / "a.json", orient=orient, indent=indent)
    assert list(read_file(tmp_path / "a.json", None)) == TEXTS


def test_a_series_from_pandas_to_json_gives_its_values(tmp_path):
    pd.Series(TEXTS).to_json(tmp_path / "a.json")
    assert list(read_file(tmp_path / "a.json", None)) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz"])
def test_a_billion_blank_lines_are_refused_at_their_start(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_files, "MAX_BLANK_LINES", 1000)
    (tmp_path / name).write_bytes(gzip.compress(b"\n" * 2**20) * 2**10)
    with pytest.raises(DataError, match="line 1001: over the limit of 1,000 blank lines"):
        list(read_file(tmp_path / name, None))


def test_blank_lines_between_records_do_not_add_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BLANK_LINES", 10)
    (tmp_path / "a.jsonl").write_text('"a"\n\n\n' * 100)
    assert list(read_file(tmp_path / "a.jsonl", None)) == ["a"] * 100


@pytest.mark.parametrize("name", ["plain.txt", "lines.jsonl", "array.json", "commas.csv"])
def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_files, "MAX_DOCUMENT_CHARS", 15)
    (tmp_path / name).write_text(CONTENTS[name], encoding="utf-8")
    with pytest.raises(DataError, match="over the limit of 15 characters"):
        list(read_file(tmp_path / name, None))
