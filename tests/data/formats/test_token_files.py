"""Ids that other programs wrote give the corpus of their text."""

import json
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tnl.data.errors import DataError
from tnl.data.formats import token_files
from tnl.data.ingest.prepare import prepare

EOS = 256
TEXTS = [f"Document {number}: " + "déjà vu " * (number % 7) for number in range(60)]
BARE = [list(text.encode()) for text in TEXTS]
CLOSED = [[*ids, EOS] for ids in BARE]
FLAT = np.concatenate(CLOSED)


def megatron(folder, documents=CLOSED, dtype="<u2", code=8, sentences=1):
    """As Megatron-LM's `IndexedDatasetBuilder` writes them."""
    sequences = [part for ids in documents for part in np.array_split(np.array(ids, dtype), sentences)]
    lengths = np.array([len(part) for part in sequences], "<i4")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    edges = np.arange(0, len(sequences) + 1, sentences, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(edges))
    (folder / "text_document.idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + edges.tobytes())
    np.concatenate(sequences).astype(dtype).tofile(folder / "text_document.bin")
    return folder / "text_document.bin", {}


def nanogpt(folder, dtype="uint16", ids=FLAT):
    ids.astype(dtype).tofile(folder / "train.bin")
    return folder / "train.bin", {"token_dtype": dtype}


def llm_c(folder):
    ids = np.roll(FLAT, 1).astype("<u2")  # there the end-of-text token opens a document
    header = np.array([20240520, 1, len(ids)] + [0] * 253, "<i4")
    (folder / "train.bin").write_bytes(header.tobytes() + ids.tobytes())
    return folder / "train.bin", {}


def npy(folder, array=FLAT):
    np.save(folder / "ids.npy", array)
    return folder / "ids.npy", {}


def parquet(folder):
    pq.write_table(
        pa.table({"input_ids": BARE, "attention_mask": [[1] * len(ids) for ids in BARE]}), folder / "a.parquet"
    )
    return folder / "a.parquet", {}


def json_lines(folder):
    (folder / "a.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in CLOSED))
    return folder / "a.jsonl", {}


WRITERS = {
    "megatron": megatron,
    "megatron, by its prefix": lambda folder: (megatron(folder)[0].with_suffix(""), {}),
    "megatron, by its folder": lambda folder: (megatron(folder)[0].parent, {}),
    "megatron, in sentences with no end token": lambda folder: megatron(folder, BARE, "<i4", code=4, sentences=3),
    "nanogpt": nanogpt,
    "nanogpt, wide": lambda folder: nanogpt(folder, "uint32"),
    "llm.c": llm_c,
    "npy": npy,
    "npy, big-endian": lambda folder: npy(folder, FLAT.astype(">i4")),
    "npy, in padded rows": lambda folder: npy(folder, np.array([ids + [EOS] * (99 - len(ids)) for ids in BARE])),
    "parquet": parquet,
    "json lines": json_lines,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.mark.parametrize("kind", WRITERS)
def test_ids_give_the_same_shards_as_their_text(kind, folder, make_corpus, tmp_path, monkeypatch):
    """A run's batches follow from those, so it has the same losses."""
    monkeypatch.setattr(token_files, "BLOCK_TOKENS", 50)
    monkeypatch.setattr(token_files, "INDEX_DOCUMENTS", 7)
    source, options = WRITERS[kind](folder)
    corpus = prepare(str(source), tmp_path / "out", validation_fraction=0.2, **options)
    of_text = make_corpus(TEXTS, validation_fraction=0.2)
    assert (corpus.shards, corpus.validation.shards) == (of_text.shards, of_text.validation.shards)
    assert corpus.fingerprint == of_text.fingerprint


def cut_short(written, name=None):
    source, options = written
    path = source.with_name(name) if name else source
    path.write_bytes(path.read_bytes()[:-10])
    return source, options


MISTAKES = {
    "no width": (lambda folder: (nanogpt(folder)[0], {}), "token_dtype=uint16"),
    "too narrow": (lambda folder: (nanogpt(folder, "uint32")[0], {"token_dtype": "uint16"}), "token_dtype=uint32"),
    "too wide": (
        lambda folder: (nanogpt(folder, ids=FLAT[:100])[0], {"token_dtype": "uint32"}),
        "check any token_dtype",
    ),
    "another tokenizer": (lambda folder: npy(folder, np.append(FLAT, 50_256)), "id 50,256.*only 0 to 256"),
    "labels": (lambda folder: npy(folder, np.append(FLAT, -100)), "id -100"),
    "floats": (lambda folder: npy(folder, FLAT.astype(float)), "float64.*as integers"),
    "a pickle": (lambda folder: npy(folder, np.array(BARE, object)), "one array of integers"),
    "short tokens": (lambda folder: cut_short(megatron(folder)), "bin is cut short"),
    "short index": (lambda folder: cut_short(megatron(folder), "text_document.idx"), "idx is cut short"),
    "short llm.c": (lambda folder: cut_short(llm_c(folder)), "cut short"),
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_a_mistake_is_named_with_its_fix(kind, folder, tmp_path):
    write, message = MISTAKES[kind]
    source, options = write(folder)
    with pytest.raises(DataError, match=message):
        prepare(str(source), tmp_path / "out", **options)


@pytest.mark.slow
def test_ten_times_the_tokens_take_no_more_memory(folder, tmp_path):
    def peak(millions):
        ids = np.tile(np.append(np.arange(999) % 256, EOS), 1000 * millions)
        source, options = nanogpt(folder, ids=ids)
        tracemalloc.start()
        corpus = prepare(str(source), tmp_path / str(millions), **options)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert corpus.num_tokens == len(ids)
        return most

    peak(1)  # which imports
    assert peak(40) < 1.1 * peak(4)


def test_a_bare_tokenizer_json_needs_only_its_end_token(bpe_folder, folder, make_corpus):
    path = folder / "tokenizer.json"
    path.write_bytes((folder / bpe_folder / "tokenizer.json").read_bytes())
    whole = make_corpus(TEXTS, tokenizer=bpe_folder)
    assert make_corpus(TEXTS, tokenizer=str(path), end_token="</s>").fingerprint == whole.fingerprint
    with pytest.raises(DataError, match="end_token"):
        make_corpus(TEXTS, tokenizer=str(path))
    with pytest.raises(DataError, match="<nothing>"):
        make_corpus(TEXTS, tokenizer=str(path), end_token="<nothing>")
