"""The separators, masks and side files of tokenised data are honoured, or else refused."""

import gzip
import json
import os
import pickle
import struct
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tnl.data.errors import DataError
from tnl.data.ingest.prepare import prepare
from tnl.data.sampling.packing import PackedStream

BOS, EOS, PAD, OTHER = 96, 97, 98, 99
NO = -100


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    words = [*(f"w{n}" for n in range(95)), "<unk>", "<s>", "</s>", "<pad>", "<other>"]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[95:])
    folder = tmp_path_factory.mktemp("words")
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def run(tokenizer, tmp_path):
    return lambda source, **options: prepare(str(source), tmp_path / "out", tokenizer, **options)


@pytest.fixture(params=["jsonl", "parquet"])
def table(request, folder):
    def write(**columns):
        data = pa.table(columns)
        if request.param == "parquet":
            pq.write_table(data, folder / "a.parquet")
        else:
            (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data.to_pylist()))
        return folder

    return write


def documents(corpus):
    return [ids.tolist() for ids in corpus.documents()]


def examples(corpus):
    """The inputs and the labels that training reads, for each document."""
    stream = PackedStream(corpus, seq_len=32, seed=None)
    inputs, labels, edges = (x.flatten().tolist() for x in stream.batch(0, stream.tokens_per_epoch // 32, 32))
    pairs = [(inputs[start:end], labels[start:end]) for start, end in pairwise(edges)]
    return sorted(pair for pair in pairs if set(pair[1]) != {NO})


def llm_c(path, ids, magic=20240801, version=7):
    path.write_bytes(np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + np.array(ids, "<u4").tobytes())
    return path


def megatron(folder, ids, name="a_text_document"):
    """Writes two documents, of three and of two ids."""
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 2, 3)
    (folder / f"{name}.idx").write_bytes(header + struct.pack("<2i2q3q", 3, 2, 0, 12, 0, 1, 2))
    np.array(ids, "<i4").tofile(folder / f"{name}.bin")


def test_500_documents_that_start_with_bos_stay_500(folder, run):
    texts = [[n % 90, n // 90] for n in range(500)]
    source = llm_c(folder / "train.bin", [id_ for text in texts for id_ in (BOS, *text)])
    assert documents(run(source)) == [[*text, EOS] for text in texts]


@pytest.mark.parametrize("shape", [(2, 6), (12,)])
def test_a_pad_token_that_separates_documents_does_so(folder, run, shape):
    np.save(folder / "a.npy", np.reshape([1, 2, PAD, 3, 4, PAD, 5, PAD, 6, PAD, PAD, PAD], shape))
    assert documents(run(folder)) == [[1, 2, EOS], [3, 4, EOS], [5, EOS], [6, EOS]]


@pytest.mark.parametrize(
    "mask",
    [
        {"labels": [[NO, NO, NO, 3, EOS, NO, 5, EOS], [NO, NO, 7, EOS, NO]]},
        {"completion_mask": [[0, 0, 0, 1, 1, 0, 1, 1], [0, 0, 1, 1, 0]]},
        {"assistant_masks": [[0, 0, 0, 1, 1, 0, 1, 1], [0, 0, 1, 1, 0]]},
        {"loss_mask": [[0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0], [0.0, 0.0, 1.0, 1.0, 0.0]]},
        {"label_mask": [[False] * 3 + [True, True, False, True, True], [False, False, True, True, False]]},
    ],
    ids=lambda mask: next(iter(mask)),
)
def test_a_masked_prompt_is_not_trained_on(table, run, mask):
    corpus = run(table(input_ids=[[BOS, 1, 2, 3, EOS, 4, 5, EOS], [PAD, 6, 7, EOS, PAD]], **mask))
    assert corpus.chat["end_of_turn_id"] == EOS
    assert examples(corpus) == [([6, 7], [7, EOS]), ([BOS, 1, 2, 3, EOS, 4, 5], [NO, NO, 3, EOS, NO, 5, EOS])]


def test_a_mask_is_found_after_rows_that_mask_nothing(table, run):
    corpus = run(table(input_ids=[[1, 2]] * 1200 + [[3, 4, 5]], labels=[[1, 2]] * 1200 + [[NO, NO, 5]]))
    assert examples(corpus) == [([1], [2])] * 1200 + [([3, 4], [NO, 5])]


@pytest.mark.parametrize("extra", [{}, {"labels": [[1, 2, NO, NO], [NO, 3, 0, 4]]}, {"labels": [0, 1], "id": [5, 6]}])
def test_padding_under_an_attention_mask_is_not_trained_on(table, run, extra):
    corpus = run(table(input_ids=[[1, 2, 0, 0], [0, 3, 0, 4]], attention_mask=[[1, 1, 0, 0], [0, 1, 1, 1]], **extra))
    assert (documents(corpus), corpus.chat) == ([[1, 2, EOS], [3, 0, 4, EOS]], None)


PACKING = [
    {"position_ids": [[0, 1, 0, 1, 2], [0, 1]]},
    {"seq_lengths": [[2, 3], [2]]},
    {"attention_mask": [[1, 1, 2, 2, 2], [1, 1]]},
    {"document_ids": [[7, 7, 8, 8, 8], [8, 8]]},
]


@pytest.mark.parametrize("packing", PACKING, ids=lambda packing: next(iter(packing)))
def test_packed_rows_are_divided(table, run, packing):
    corpus = run(table(input_ids=[[1, 2, 3, 4, 5], [6, 7]], **packing))
    assert documents(corpus) == [[1, 2, EOS], [3, 4, 5, EOS], [6, 7, EOS]]


def test_packed_rows_with_a_mask_are_divided(table, run):
    corpus = run(table(input_ids=[[1, 2, 3, 4, 5]], seq_lengths=[[2, 3]], completion_mask=[[0, 1, 0, 0, 1]]))
    assert examples(corpus) == [([1], [2]), ([3, 4], [NO, 5])]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"labels": [[2, 3, 4]]}, "labels has values that are neither"),
        ({"labels": [[2, 3]]}, "labels does not have one number for each id"),
        ({"loss_mask": [[0, 0.5, 1]]}, "other than 0 and 1"),
        ({"seq_lengths": [[1, 1]]}, "does not add up"),
        ({"token_type_ids": [[0, 1, 1]]}, "token_type_ids"),
        ({"weights": [[0, 1, 1]]}, "weights may be a mask"),
        ({"seq_start_id": [[0, 2]]}, "seq_start_id may be a mask"),
        ({"prompt_length": [2]}, "prompt_length may be a mask"),
        ({"text": ["w1 w2 w3"], "labels": [[NO, NO, 3]]}, "text_column=input_ids"),
        ({"input_ids": [[1, EOS] + [0] * 10]}, "padded with the id 0"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_column_that_cannot_be_honoured_is_refused(table, run, columns, message):
    with pytest.raises(DataError, match=message):
        run(table(**{"input_ids": [[1, 2, 3]], **columns}))


def olmo(folder):
    np.array([1, 2, 3, EOS, 4, 5, EOS], "<u2").tofile(folder / "token_ids_part_0000.npy")
    np.array([0, 0, 1, 1, 0, 1, 1], bool).tofile(folder / "labels_mask_part_0000.npy")
    (folder / "token_ids_part_0000.csv.gz").write_bytes(gzip.compress(b"0,4\n4,7\n"))
    return folder, {"token_dtype": "uint16"}


def datatrove(folder):
    np.array([1, 2, 3, EOS, 4, 5, EOS], "<u4").tofile(folder / "000_a.ds")
    np.array([4, 7], "<u8").tofile(folder / "000_a.ds.index")
    np.array([0, 0, 1, 1, 0, 1, 1], bool).tofile(folder / "000_a.ds.loss")
    (folder / "000_a.ds.metadata").write_text("words|4\n7\n7 T")
    return folder, {}


def rows_of_arrays(folder):
    np.save(folder / "input_ids.npy", [[1, 2, 3, EOS], [4, 5, EOS, 0]])
    np.save(folder / "labels.npy", [[NO, NO, 3, EOS], [NO, 5, EOS, NO]])
    np.save(folder / "attention_mask.npy", [[1, 1, 1, 1], [1, 1, 1, 0]])
    return folder / "input_ids.npy", {}


def flat_arrays(folder):
    np.save(folder / "sft.npy", [1, 2, 3, EOS, 4, 5, EOS])
    np.save(folder / "sft_loss_mask.npy", np.array([0, 0, 1, 1, 0, 1, 1], bool))
    return folder / "*.npy", {}


@pytest.mark.parametrize("write", [olmo, datatrove, rows_of_arrays, flat_arrays])
def test_a_mask_in_a_side_file_is_honoured(folder, run, write):
    source, options = write(folder)
    assert examples(run(source, **options)) == [([1, 2, 3], [NO, 3, EOS]), ([4, 5], [5, EOS])]


def test_dolmas_index_divides_documents(folder, run):
    np.array([1, 2, 3], "<u2").tofile(folder / "part-0-00000.npy")
    (folder / "part-0-00000.csv.gz").write_bytes(gzip.compress(b"0,2,a,s3://x,1\n2,3,b,s3://x,2\n"))
    assert documents(run(folder, token_dtype="uint16")) == [[1, 2, EOS], [3, EOS]]


@pytest.mark.parametrize("pattern", ["", "*"])
def test_megatrons_index_caches_are_not_text(folder, run, pattern):
    megatron(folder, [1, 2, 3, 4, 5])
    for kind in ("doc", "sample", "shuffle"):
        np.save(folder / f"a_text_document_train_indexmap_9ns_8sl_1234s_{kind}_idx.npy", np.arange(9))
    np.save(folder / f"{'0f' * 16}-GPTDataset-train-shuffle_index.npy", np.arange(9))
    (folder / f"{'0f' * 16}-GPTDataset-train-description.txt").write_text("{}")
    assert documents(run(folder / pattern)) == [[1, 2, 3, EOS], [4, 5, EOS]]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def save(name, array):
    return lambda folder: np.save(folder / name, array)


def write(name, data):
    return lambda folder: (folder / name).write_bytes(data)


SIDE_FILES = {
    "notes": (write("notes.txt", b"Tokenised on Monday. " * 99), r"both token ids.*\*\.npy"),
    "another vocabulary": (write("meta.pkl", pickle.dumps({"itos": {0: "\n", 1: " "}})), "another vocabulary"),
    "another size": (write("meta.json", b'{"vocab_size": 50257}'), "another vocabulary"),
    "code": (write("meta.pkl", pickle.dumps(MakesAFolder())), "runs no code"),
    "chunks": (write("index.json", b'{"chunks": []}'), "litdata"),
    "offsets": (save("offsets.npy", [0, 2]), r"offsets\.npy has 2 values"),
    "a stray mask": (save("b_mask.npy", [1, 1, 1]), "belongs to no single file"),
    "an unknown mask": (save("a_mask.npy", [0, 1, 1, 1, 1]), "mask may be a mask"),
    "a turn cut off": (save("a_loss_mask.npy", [0, 0, 0, 1, 1]), "may end a turn"),
    "another separator": (save("b.npy", [1, OTHER, 2, OTHER]), "end_token='<other>'"),
    "llm.c's evaluation set": (lambda folder: llm_c(folder / "b.bin", [1], 20240522, 1), "header that tnl does not"),
    "a test set": (save("test.npy", [1, EOS]), "must not be trained on"),
}


@pytest.mark.parametrize("kind", SIDE_FILES)
def test_a_side_file_that_cannot_be_honoured_is_refused(folder, run, kind, monkeypatch):
    monkeypatch.chdir(folder)
    add, message = SIDE_FILES[kind]
    np.save(folder / "a.npy", [1, 2, EOS, 3, EOS])
    add(folder)
    with pytest.raises(DataError, match=message):
        run(folder)
    assert not (folder / "made").exists()


def test_labels_in_a_second_megatron_pair_are_honoured(folder, run):
    megatron(folder, [1, 2, 3, 4, 5])
    megatron(folder, [NO, NO, 3, NO, 5], "a_label_document")
    assert examples(run(folder)) == [([1, 2], [NO, 3]), ([4], [5])]


@pytest.mark.parametrize("description", ['[{"file": "a.npy"}]', '{"shards": ["a.npy"], "dtype": ["int64"]}'])
def test_a_description_that_contradicts_nothing_is_accepted(folder, run, description):
    np.save(folder / "a.npy", [1, 2, EOS, 3, EOS])
    (folder / "index.json").write_text(description)
    assert documents(run(folder)) == [[1, 2, EOS], [3, EOS]]
