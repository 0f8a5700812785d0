import shutil
import subprocess
import sys

import numpy as np
import pytest

from tnl.data.cache import open_corpus
from tnl.data.errors import DataError
from tnl.data.sampling.stream import TokenStream
from tnl.data.store import corpus as corpus_module

DAMAGE = {
    "short tokens": ("train-00000.tokens", lambda data: data[:-2], "bytes instead of"),
    "changed token": ("train-00000.tokens", lambda data: b"z" + data[1:], "checksum"),
    "changed offset": ("train-00000.offsets", lambda data: data[:8] + b"\1" + data[9:], "checksum"),
    "lost offsets": ("train-00000.offsets", None, "is missing"),
    "changed tokenizer": ("tokenizer/tokenizer.json", lambda data: data.replace(b"256", b"257"), "checksum"),
    "lost manifest": ("manifest.json", None, "Copy the whole"),
    "short manifest": ("manifest.json", lambda data: data[:9], "damaged"),
    "nested manifest": ("manifest.json", lambda data: b"[" * 100_000, "damaged"),
    "lost tokenizer": ("tokenizer/tokenizer_config.json", None, "is missing"),
    "edited manifest": ("manifest.json", lambda data: data.replace(b": 257", b": 200"), "edited"),
    "newer format": ("manifest.json", lambda data: data.replace(b'"version": 1', b'"version": 3'), "Upgrade tnl"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_or_newer_folder_is_refused(make_corpus, kind):
    (name, change, message), folder = DAMAGE[kind], make_corpus(["abc", "de"]).path
    if change:
        (folder / name).write_bytes(change((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        open_corpus(str(folder))


@pytest.fixture(params=["with block checksums", "from an earlier release"])
def large(request, make_corpus, monkeypatch, tmp_path):
    """A corpus that counts as too large to verify when it is opened. Both of its files have several blocks."""
    monkeypatch.setattr(corpus_module, "VERIFY_BYTES", 0)
    monkeypatch.setenv("TNL_CACHE", str(tmp_path / "cache"))
    folder = make_corpus([f"{n:07d}" for n in range(20_000)]).path
    if request.param == "from an earlier release":
        for path in folder.glob("*.crc32"):
            path.unlink()
    return folder


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("was_opened", [False, True])
@pytest.mark.parametrize("name", ["train-00000.tokens", "train-00000.offsets"])
@pytest.mark.sampled(2)
def test_damage_in_a_large_corpus_is_never_trained_on(large, name, was_opened):
    if was_opened:
        open_corpus(str(large))
    flip(large / name, 150_000)
    with pytest.raises(DataError, match=f"{name} does not match its checksum"):
        TokenStream(open_corpus(str(large)), seed=0).batch(0, 100, 1600)
    with pytest.raises(DataError, match="checksum"):
        list(open_corpus(str(large)).documents())
    with pytest.raises(DataError, match="checksum"):
        open_corpus(str(large)).verify()


def test_only_the_blocks_that_are_read_are_checked(large):
    before = set(large.iterdir())
    open_corpus(str(large))
    flip(large / "train-00000.tokens", 150_000)
    corpus = open_corpus(str(large))
    assert bytes(corpus.read(159_992, 159_999).tolist()) == b"0019999"
    assert corpus.next_boundary(np.array([1, 159_990])).tolist() == [8, 159_992]
    assert set(large.iterdir()) == before


def test_a_damaged_table_of_checksums_does_not_condemn_sound_tokens(large, tmp_path, texts_of):
    open_corpus(str(large))
    for path in tmp_path.rglob("*.crc32"):
        flip(path, 5)
    assert texts_of(open_corpus(str(large))) == [f"{n:07d}" for n in range(20_000)]


def test_another_corpus_shard_is_refused_even_with_its_own_table(large, make_corpus):
    other = make_corpus([f"{n:07d}" for n in range(1, 20_001)]).path
    for path in other.glob("*.tokens*"):
        shutil.copy(path, large)
    with pytest.raises(DataError, match="checksum"):
        open_corpus(str(large)).read(0, 8)


def test_a_moved_folder_opens_without_the_heavy_libraries(make_corpus, tmp_path):
    corpus = make_corpus(["abc"])
    shutil.move(corpus.path, tmp_path / "moved")
    code = (
        "import sys; from tnl.data.cache import open_corpus; "
        "print(open_corpus('moved').fingerprint, *{'transformers', 'datasets', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == corpus.fingerprint
