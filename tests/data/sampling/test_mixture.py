import hashlib
import math
import shutil
import time
import tracemalloc
import zlib
from collections import Counter
from dataclasses import asdict
from fractions import Fraction
from itertools import count, pairwise, product

import numpy as np
import pytest
import torch

from tnl.data.errors import DataError
from tnl.data.sampling.mixture import Mixture
from tnl.data.sampling.stream import TokenStream
from tnl.data.store.corpus import Corpus
from tnl.data.store.shards import Shard, write_record

EOS = 256
TEXTS = {
    "web": [f"w{n}" + "x" * (n % 90) for n in range(900)],
    "books": [f"b{n}" + "y" * length for n, length in enumerate([30_000, 5000, 8189, 8190, 20_000])],
    "tiny": ["t1", "t22"],
}
WEIGHTS = {"web": 0.6, "books": 0.3, "tiny": 0.01}


@pytest.fixture
def mixture(make_corpus):
    return Mixture({name: make_corpus(texts) for name, texts in TEXTS.items()}, WEIGHTS)


def documented_order(mixture, seed, size):
    """The first `size` tokens and their sources, by walking through the rounds of docs/reference/formats.md."""
    total = sum(Fraction(str(weight)) for weight in WEIGHTS.values())
    own, cuts = {}, {}
    for name, corpus in mixture.corpora.items():
        own[name] = TokenStream(corpus, seed).read(0, int(size * WEIGHTS[name] / total) + 40_000).tolist()
        piece, ends = min(max(corpus.num_tokens // 64, 2**13), 2**20), np.flatnonzero(np.array(own[name]) == EOS) + 1
        cuts[name] = [0] + [cut for start, end in pairwise([0, *ends]) for cut in range(end, start, -piece)[::-1]]
    tokens, sources, given = [], [], dict.fromkeys(own, 0)
    for rounds in count(1):
        for name in own:
            due = math.ceil(rounds * 1024 * len(own) * Fraction(str(WEIGHTS[name])) / total)
            end = next(cut for cut in cuts[name] if cut >= due)
            tokens += own[name][given[name] : end]
            sources += [name] * (end - given[name])
            given[name] = end
        if len(tokens) >= size:
            return tokens[:size], sources[:size]


@pytest.mark.slow
def test_any_batch_and_count_follow_the_documented_order(mixture):
    tokens, sources = documented_order(mixture, 5, 250_000)
    stream, jumps = mixture.stream(5), 0
    requests = np.random.default_rng(0).integers(1, [200_000, 5, 3000], (40, 3))
    turns = [(i + shift, 1, 2) for i in range(2, 9000) if sources[i] != sources[i - 1] for shift in (-2, -1, 0)]
    for position, rows, seq_len in [(0, 1, 200_000), *requests, *turns]:
        batch, size = stream.batch(position, rows, seq_len), rows * seq_len
        assert batch.input_ids.shape == batch.labels.shape == (rows, seq_len)
        assert batch.input_ids.flatten().tolist() == tokens[position : position + size]
        span = range(position, position + size + 1)
        cut = {i for i in span[1:] if sources[i] != sources[i - 1] and tokens[i - 1] != EOS}
        labels = [tokens[sources.index(sources[i - 1], i) if i in cut else i] for i in span[1:]]
        assert batch.labels.flatten().tolist() == labels
        starts = [i - position for i in span if (i - position) % seq_len == 0 or tokens[i] == EOS or i in cut]
        assert batch.cu_seqlens.tolist() == starts
        assert stream.tokens_by_source(position) == dict.fromkeys(TEXTS, 0) | Counter(sources[:position])
        jumps += len(cut)
    assert jumps > 0


def test_the_released_order_and_fingerprint_never_change(mixture):
    stream = mixture.stream(0)
    tokens = stream.batch(10**12, 1, 50_000).input_ids.numpy().astype("<u2")
    assert hashlib.sha256(tokens.tobytes()).hexdigest()[:16] == "61b3eeab8e1974e1"
    assert stream.tokens_by_source(10**12) == {"web": 659_340_655_004, "books": 329_670_334_085, "tiny": 10_989_010_911}
    assert mixture.fingerprint[:16] == "94411d017b67800f"


def test_ranks_together_read_each_document_whole_and_once_an_epoch(make_corpus):
    texts = {"w": TEXTS["web"][:300], "b": [f"b{n}" + "y" * 700 * n for n in range(9)]}
    mixture = Mixture({name: make_corpus(part) for name, part in texts.items()}, {"w": 1, "b": 2})
    ranks, ids = [mixture.stream(1) for _ in range(3)], []
    while len(ids) < 150_000:
        for rank in ranks:
            ids += rank.batch(len(ids), 2, 333).input_ids.flatten().tolist()
    documents = "".join(map(chr, ids)).split(chr(EOS))
    for name, part in texts.items():
        own = [text for text in documents if text.startswith(name)]
        epochs = [own[epoch * len(part) : (epoch + 1) * len(part)] for epoch in range(3)]
        assert all(sorted(epoch) == sorted(part) for epoch in epochs)
        assert epochs[0] != epochs[1]


@pytest.mark.parametrize("position", [10**5, 10**9 + 7, 10**15])
def test_the_counts_never_drift_from_the_weights(mixture, position):
    counts = mixture.stream(0).tokens_by_source(position)
    assert sum(counts.values()) == position
    for name, weight in WEIGHTS.items():
        assert abs(counts[name] - position * weight / 0.91) < 8192 + 3 * 1024


def test_one_source_is_the_corpus_itself(make_corpus):
    corpus = make_corpus(TEXTS["books"] + TEXTS["web"])
    mixture = Mixture({"only": corpus}, {"only": 0.3})
    assert (mixture.fingerprint, mixture.num_tokens) == (corpus.fingerprint, corpus.num_tokens)
    for position in (0, 77_777, 10**10):
        batches = mixture.stream(4).batch(position, 3, 9000), TokenStream(corpus, 4).batch(position, 3, 9000)
        assert all(map(torch.equal, *batches))
        assert mixture.stream(4).tokens_by_source(position) == {"only": position}


def test_the_fingerprint_follows_contents_shares_and_order_but_not_names(make_corpus):
    a, b, c = (make_corpus([text]) for text in "abc")

    def fingerprint(corpora, weights, names="xy"):
        return Mixture(dict(zip(names, corpora)), dict(zip(names, weights))).fingerprint

    assert fingerprint([a, b], [3, 1]) == fingerprint([a, b], [0.3, 0.1], "qp")
    others = fingerprint([a, b], [2, 1]), fingerprint([b, a], [1, 3], "yx"), fingerprint([a, c], [3, 1])
    assert len({fingerprint([a, b], [3, 1]), *others}) == 4


def test_sources_that_cannot_be_mixed_are_named(make_corpus, bpe_folder, caplog):
    corpora = {"a": make_corpus(["a"]), "b": make_corpus(["b"])}
    for weight in (0, -1, math.nan, math.inf, None, "2", True):
        with pytest.raises(DataError, match=r"data\.sources\.b\.weight"):
            Mixture(corpora, {"a": 1, "b": weight})
    with pytest.raises(DataError, match="Give each source one"):
        Mixture(corpora, {"a": 1})
    with pytest.raises(DataError, match="is empty"):
        Mixture({}, {})
    with pytest.raises(DataError, match="a and b have different tokenizers"):
        Mixture(corpora | {"b": make_corpus(["b"], tokenizer=bpe_folder)}, {"a": 1, "b": 1})
    Mixture(corpora | {"b": corpora["a"]}, {"a": 1, "b": 1})
    assert "a and b hold the same text" in caplog.text


def sparse_corpus(like, folder, num_shards):
    """Links to one sparse shard of 2^30 zeros, in documents of 1,024."""
    shutil.copytree(like.tokenizer_dir, folder / "tokenizer")
    sha256 = f"{num_shards:064x}"  # is wrong, so the test fails if a whole file is hashed
    shards = [Shard(f"train-{n:05d}", 2**30, 2**20, sha256, sha256) for n in range(num_shards)]
    tokens, offsets = shards[0].paths(folder)
    with tokens.open("wb") as file:
        file.truncate(2 * 2**30)
    np.arange(0, 2**30 + 1, 1024, "<i8").tofile(offsets)
    np.full(2**15, zlib.crc32(bytes(2**16)), "<u4").tofile(f"{tokens}.crc32")
    data = offsets.read_bytes()
    np.array([zlib.crc32(data[n : n + 2**16]) for n in range(0, len(data), 2**16)], "<u4").tofile(f"{offsets}.crc32")
    for shard, suffix in product(shards[1:], (".tokens", ".offsets", ".tokens.crc32", ".offsets.crc32")):
        (folder / f"{shard.name}{suffix}").hardlink_to(folder / f"{shards[0].name}{suffix}")
    write_record(folder / "manifest.json", like.manifest | {"splits": {"train": list(map(asdict, shards))}})
    return folder


@pytest.mark.slow
def test_a_trillion_tokens_start_within_a_second_and_8_mb_of_a_billion(make_corpus, tmp_path):
    web = make_corpus(TEXTS["web"])

    def start(folder):
        large = Corpus(folder)
        stream = Mixture({"large": large, "web": web}, {"large": 9, "web": 1}).stream(0)
        position = large.num_tokens * 7 // 9
        assert (stream.batch(position, 8, 2048).input_ids == 0).float().mean() > 0.8
        assert stream.tokens_by_source(position)["large"] == pytest.approx(0.9 * position, abs=4096)

    def cost(folder):
        begun = time.process_time()
        start(folder)
        seconds = time.process_time() - begun
        tracemalloc.start()
        start(folder)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return seconds, peak

    small, large = cost(sparse_corpus(web, tmp_path / "small", 1)), cost(sparse_corpus(web, tmp_path / "large", 1024))
    assert large[0] < small[0] + 1
    assert large[1] < small[1] + 8e6


def test_the_token_before_a_cut_predicts_its_own_documents_next_token(mixture):
    """Only the books are long enough to be cut, and a book goes on with y."""
    batch = mixture.stream(5).batch(0, 1, 250_000)
    before_cuts = [start - 1 for start in batch.cu_seqlens[1:-1].tolist() if batch.input_ids[0, start] != EOS]
    labels = {chr(batch.labels[0, i]) for i in before_cuts if batch.input_ids[0, i] == ord("y")}
    assert labels == {"y"}
