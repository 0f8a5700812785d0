import hashlib
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pytest
import torch

from tnl.data.sampling import stream
from tnl.data.sampling.stream import TokenStream
from tnl.data.store import checksums, shards

EOS = 256


def numbered(count):
    return [f"<{n}>" + "x" * (3000 if n % 97 == 0 else n % 23) for n in range(count)]


def split_texts(ids):
    """The texts in a list of byte ids that ends with an end-of-text token."""
    return "".join(map(chr, ids)).split(chr(EOS))[:-1]


@pytest.fixture(params=["one window", "many windows"])
def windows(request, monkeypatch):
    if request.param == "many windows":
        monkeypatch.setattr(stream, "LANES", 7)
        monkeypatch.setattr(stream, "RUN_BLOCKS", 3)


def test_labels_are_shifted_once_and_end_of_text_opens_the_next_piece(make_corpus):
    batch = TokenStream(make_corpus(["\5\6", "\7"]), None).batch(0, 1, 4)
    assert batch.input_ids.tolist() == [[5, 6, EOS, 7]]
    assert batch.labels.tolist() == [[6, EOS, 7, EOS]]
    assert batch.cu_seqlens.tolist() == [0, 2, 4]
    assert [tensor.dtype for tensor in batch] == [torch.int64, torch.int64, torch.int32]


def test_ranks_together_predict_each_token_once_an_epoch(make_corpus, monkeypatch, windows):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 7000)
    monkeypatch.setattr(checksums, "_mapped", lru_cache(1)(checksums._mapped.__wrapped__))
    texts = numbered(380)
    corpus = make_corpus(texts)
    assert len({shard.num_tokens for shard in corpus.shards}) == 3
    ranks, size, labels = [TokenStream(corpus, 3) for _ in range(3)], corpus.num_tokens, []
    while len(labels) < 4 * size:
        for rank in ranks:
            labels += rank.batch(len(labels), 2, 101).labels.flatten().tolist()
    epochs = [split_texts(labels[epoch * size - 1 : (epoch + 1) * size - 1]) for epoch in (1, 2, 3)]
    assert all(Counter(epoch) == Counter(texts) for epoch in epochs)
    assert len({tuple(order) for order in [texts, *epochs]}) == 4


def test_a_batch_depends_only_on_seed_and_position(make_corpus, windows):
    corpus = make_corpus(numbered(300))
    whole = TokenStream(corpus, 1).read(0, 3 * corpus.num_tokens).tolist()
    other = TokenStream(corpus, 1)
    for position, rows, seq_len in np.random.default_rng(0).integers(1, [2 * corpus.num_tokens, 5, 300], (60, 3)):
        batch, count = other.batch(position, rows, seq_len), rows * seq_len
        inputs = whole[position : position + count]
        assert batch.input_ids.shape == batch.labels.shape == (rows, seq_len)
        assert batch.input_ids.flatten().tolist() == inputs
        assert batch.labels.flatten().tolist() == whole[position + 1 : position + count + 1]
        assert batch.cu_seqlens.tolist() == [i for i in range(count + 1) if i % seq_len == 0 or inputs[i] == EOS]
    assert TokenStream(corpus, 2).read(0, len(whole)).tolist() != whole


def test_windows_of_very_uneven_size_are_all_found(make_corpus, monkeypatch):
    monkeypatch.setattr(stream, "LANES", 2)
    monkeypatch.setattr(stream, "RUN_BLOCKS", 1)
    texts = [*numbered(90), "y" * 9000, *numbered(60), "z" * 5000]
    tokens = TokenStream(make_corpus(texts), 0)
    for epoch in range(4):
        ids = tokens.read(epoch * tokens.tokens_per_epoch, tokens.tokens_per_epoch)
        assert Counter(split_texts(ids.tolist())) == Counter(texts)


def test_a_batch_draws_on_the_whole_corpus(make_corpus, windows):
    corpus = make_corpus([f"{n:05d}" for n in range(20_000)])
    numbers = [int(text) for text in split_texts(TokenStream(corpus, 0).read(0, 12_000).tolist())]
    assert {number // 5000 for number in numbers} == {0, 1, 2, 3}
    assert sum(b != a + 1 for a, b in pairwise(numbers)) >= 20


@pytest.mark.parametrize("seed", [None, 0])
def test_a_corpus_smaller_than_a_batch_repeats(make_corpus, seed):
    tokens = TokenStream(make_corpus(["ab"]), seed)
    assert tokens.tokens_per_epoch == 3
    assert tokens.batch(3 * 10**15, 4, 30).input_ids.flatten().tolist() == [97, 98, EOS] * 40


def test_changing_the_inputs_in_place_leaves_the_labels(make_corpus):
    batch = TokenStream(make_corpus(["abcd"]), None).batch(0, 1, 3)
    batch.input_ids.zero_()
    assert batch.labels.tolist() == [list(b"bcd")]


def test_a_trillion_tokens_need_no_table(regular_corpus):
    corpus = regular_corpus(10**12, 1000)
    documents = TokenStream(corpus, 0).read(777 * 10**9, 10**6).reshape(-1, 1000)
    assert np.array_equal(documents % 1000, np.tile(np.arange(1000), (1000, 1)))
    assert len(set(documents[:, 0])) == 1000
    assert len(set(documents[:, 0] // 10**10)) > 95
    assert corpus.lookups < 200_000


def test_the_order_that_checkpoints_rely_on_is_the_documented_one(make_corpus, monkeypatch):
    def random(count, *key):
        seed = hashlib.sha256(f"[{','.join(map(str, key))}]".encode()).hexdigest()
        return [value >> 2 for value in np.random.PCG64(int(seed, 16)).random_raw(count).tolist()]

    assert (stream.BLOCK_TOKENS, stream.MIN_BLOCKS, stream.RUN_BLOCKS, stream.LANES) == (512, 256, 64, 1024)
    monkeypatch.setattr(stream, "LANES", 2)
    texts, blocks, position = numbered(300), defaultdict(list), 0
    corpus = make_corpus(texts)
    for text in texts:
        blocks[position // (corpus.num_tokens // 256)].append(text)
        position += len(text) + 1
    expected = []  # just over 256 blocks make 5 runs, so 2 lanes give 3 windows
    for window in range(3):
        runs = [3 * lane + (phase + window) % 3 for lane, phase in enumerate(random(2, 9, 1))]
        chosen = [block for number, block in blocks.items() if number // 64 in runs]
        expected += [text for _, block in sorted(zip(random(len(chosen), 9, 1, window), chosen)) for text in block]
    assert split_texts(TokenStream(corpus, 9).read(position, position).tolist()) == expected
