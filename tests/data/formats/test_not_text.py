import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tnl.data.errors import DataError
from tnl.data.formats.readers import read_file

TOKENS = np.random.default_rng(0).integers(50_257, size=1000)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.txt", "text")


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))


OTHER = "not UTF-8 text.*iconv.*cut short.*the suffix of its format"
FILES = {
    "books.zip": (written(write_zip), "a zip archive. Unpack"),
    "zipped.csv": (written(write_zip), OTHER),
    "sheet.xlsx": (written(write_zip), "a spreadsheet. Save its table"),
    "books.tar.gz": (gzip.compress(written(write_tar)), "a tar archive"),
    "twice.txt.gz": (gzip.compress(gzip.compress(b"text")), OTHER),
    "train.bin": (TOKENS.astype("<u2").tobytes(), "Token ids"),
    "characters.bin": ("To be".encode("utf-16-le"), "Token ids"),
    "tokens": (TOKENS.astype("<u4").tobytes(), OTHER),
    "tokens.npy": (written(lambda file: np.save(file, TOKENS)), "Token ids"),
    "texts.pkl": (pickle.dumps(["some text"]), OTHER),
    "paper.pdf": (b"%PDF-1.4\n1 0 obj\n", "a PDF"),
    "table.pq": (written(lambda file: pq.write_table(pa.table({"text": ["a"]}), file)), OTHER),
    "cloned.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cloned.txt": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "russian.txt": ("Было поздно.".encode("utf-16-be"), OTHER),
    "wide.txt": ("It was late.".encode("utf-32-le"), OTHER),
    "stray.txt": (b"It was late.\nGood\0 night.", "line 2: the byte 0x00"),
    "unfinished.txt": (b"It was late." + bytes(9000), "cut short, copy it again"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_not_text_is_refused_with_advice(tmp_path, name):
    content, message = FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        list(read_file(tmp_path / name, None))


@pytest.mark.parametrize("text", ["PK and PAR1", "%PDF-1.4, explained", "GIF89a is a format", "x" * 257 + "ustard"])
def test_text_that_only_resembles_such_a_file_is_read(tmp_path, text):
    (tmp_path / "wiki.tokens").write_text(text)
    assert list(read_file(tmp_path / "wiki.tokens", None)) == [text]
