from collections import Counter

import pytest
import torch

from tnl.data.sampling import row_stream
from tnl.data.sampling.mixture import Mixture
from tnl.data.sampling.row_mixture import RowMixtureStream
from tnl.data.sampling.row_stream import LengthShare, RowStream
from tnl.data.sampling.stream import TokenStream, permutation

T = 64
MIX = [LengthShare(0, 8, 1), LengthShare(20 * T, 8, 0.5), LengthShare(20 * T, 16, 0.25), LengthShare(60 * T, 8, 0)]


def books(letters):
    """Long documents, each of one letter and its own running numbers."""
    return ["".join(f"{letter}{n}" for n in range(200)) for letter in letters]


@pytest.fixture
def corpus(make_corpus):
    return make_corpus(books("abcdefghijklmnop"))


def places(stream, position, count):
    return [place for span in stream.spans(position, count) for place in range(*span)]


@pytest.mark.parametrize("window_rows", [1000, 25])
@pytest.mark.parametrize(("first", "mix"), [(0, []), (0, MIX), (1001, [LengthShare(1001, 16, 0.3)])])
def test_no_token_repeats_before_the_epochs_end_and_none_is_lost(corpus, monkeypatch, window_rows, first, mix):
    monkeypatch.setattr(row_stream, "WINDOW_TOKENS", window_rows * T)
    monkeypatch.setattr(row_stream, "WINDOW_ROWS", 1)
    monkeypatch.setattr(row_stream, "WINDOW_DOCUMENTS", 1)
    plain = TokenStream(corpus, 0)
    stream = RowStream(plain, T, first, mix)
    for epochs in (1, 2):
        count = (epochs * corpus.num_tokens - first) // T * T
        assert Counter(places(stream, first, count)) == Counter(places(plain, first, count))
    end = stream.window_end(first + 30 * T)
    assert set(places(stream, first, 30 * T)) <= set(places(plain, first, end - first))
    assert end <= first + (30 + window_rows) * T


def test_each_stage_has_its_shares_and_each_sequence_is_text_with_its_own_labels(corpus):
    plain = TokenStream(corpus, 0)
    text = plain.read(0, corpus.num_tokens + 1).tolist()
    position_of = {place: position for position, place in enumerate(places(plain, 0, corpus.num_tokens))}
    stream = RowStream(plain, T, mix=MIX)
    batch = stream.batch(0, 80, T)
    read = [position_of[place] for place in places(stream, 0, 80 * T)]
    assert batch.input_ids.flatten().tolist() == [text[position] for position in read]
    assert batch.labels.flatten().tolist() == [text[position + 1] for position in read]

    bounds = set(batch.cu_seqlens.tolist())
    assert {index for index in range(1, 80 * T) if read[index] != read[index - 1] + 1} <= bounds
    lengths = [next(n for n in (8, 16, T) if set(range(row, row + T, n)) <= bounds) for row in range(0, 80 * T, T)]
    assert set(lengths[:20]) == {8}
    assert all(Counter(lengths[row : row + 4]) == {8: 2, 16: 1, T: 1} for row in range(20, 60, 4))
    assert set(lengths[60:]) == {T}


def test_a_row_of_short_sequences_reads_many_documents(corpus):
    def documents(stream, rows):
        ids = stream.batch(0, rows, T).input_ids
        return len(ids[(ids >= ord("a")) & (ids <= ord("z"))].unique())

    plain = TokenStream(corpus, 0)
    assert documents(plain, 8) == 1
    assert documents(RowStream(plain, T), 8) >= 5
    assert documents(RowStream(plain, T, mix=MIX), 1) >= 5


@pytest.mark.parametrize("mix", [[], [LengthShare(0, 2048, 1)]])
def test_no_step_of_a_large_source_of_long_documents_meets_only_new_ones(regular_corpus, mix):
    """A model that has read a few documents for hundreds of steps has a jump in its loss when all of them change."""
    length, step_tokens = 650_000, 8 * 32768
    corpus = regular_corpus(433 * length, length)
    stream = RowStream(TokenStream(corpus, 0), 32768, mix=mix)
    steps = [
        {start // length for start, _ in stream.spans(position, step_tokens)}
        for position in range(0, corpus.num_tokens // 2, step_tokens)
    ]
    seen = set().union(*steps[:200])
    assert len(seen) > 400
    assert all(len(documents & seen) > len(documents) / 2 for documents in steps[200:])


@pytest.mark.parametrize(
    ("length", "row_len", "mix", "tokens"),
    [
        (500, 2048, [], 2**26),
        (500, 2**21, [], 64 * 2**21),
        (10_000, 2048, [], 2**16 * 10_000),
        (10**6, 2048, [], 2**21 * 2048),
        (10**6, 32768, [LengthShare(0, 512, 1)], 2**21 * 512),
    ],
)
def test_a_window_has_the_documented_size(regular_corpus, length, row_len, mix, tokens):
    stream = RowStream(TokenStream(regular_corpus(10**13, length), 0), row_len, mix=mix)
    assert stream.window_end(row_len) == pytest.approx(tokens, rel=1e-3)


def test_rows_from_all_over_a_window_search_the_corpus_only_at_first(regular_corpus):
    corpus = regular_corpus(10**12, 10_000)
    stream = RowStream(TokenStream(corpus, 0), 2048)
    stream.batch(0, 1000, 2048)
    lookups = corpus.lookups
    stream.batch(1000 * 2048, 1000, 2048)
    assert corpus.lookups == lookups


def test_a_mixture_gives_each_source_its_share_and_its_stages_in_any_cut(corpus, make_corpus):
    mixture = Mixture({"a": corpus, "b": make_corpus(books("QRST"))}, {"a": 3, "b": 1})
    stream = RowMixtureStream(mixture, 0, T, firsts={"a": 0, "b": 0}, mix=MIX)
    whole = stream.batch(0, 80, T)
    assert sum(ord("Q") <= max(row[row < 256]) <= ord("T") for row in whole.input_ids) == 20
    sequences = torch.searchsorted(whole.cu_seqlens, torch.arange(81) * T).diff()
    assert sequences[:20].min() >= 8 and sequences[60:].max() <= 2
    parts = [stream.batch(0, 7, T), stream.batch(7 * T, 73 * 2, T // 2)]
    assert torch.equal(torch.cat([part.labels.flatten() for part in parts]), whole.labels.flatten())


def test_the_order_is_the_documented_one(corpus):
    plain, rows = TokenStream(corpus, 3), corpus.num_tokens // T
    starts = (permutation(rows, "window", 3, 0) * T).tolist()
    pool = [start + offset for start in starts[::2] for offset in range(0, T, 16)]  # Every other row is short.
    shorts = (pool[index] for index in permutation(len(pool), "window", 3, 0, 16))
    expected = []
    for row, start in enumerate(starts):
        expected += [(start, T)] if row % 2 else [(next(shorts), 16) for _ in range(T // 16)]
    stream = RowStream(plain, T, mix=[LengthShare(0, 16, 0.5)])
    assert places(stream, 0, rows * T) == [place for sequence in expected for place in places(plain, *sequence)]
