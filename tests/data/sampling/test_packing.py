from collections import Counter
from itertools import pairwise

import pytest
from chats import turns, write_chats

from tnl.data.ingest.prepare import prepare
from tnl.data.sampling.mixture import Mixture
from tnl.data.sampling.packing import PackedStream
from tnl.data.sampling.row_mixture import RowMixtureStream
from tnl.data.sampling.stream import TokenStream
from tnl.data.store.shards import TARGET

T = 128


@pytest.fixture
def chats(tmp_path):
    conversations = [turns("q" * (number % 40), f"{number}" * (1 + number % 11)) for number in range(150)]
    return prepare(str(write_chats(tmp_path / "chats.jsonl", conversations)), tmp_path / "chats")


def documents(batch):
    """The inputs and labels of each that has a target."""
    inputs, labels = batch.input_ids.flatten().tolist(), batch.labels.flatten().tolist()
    parts = [(tuple(inputs[a:b]), tuple(labels[a:b])) for a, b in pairwise(batch.cu_seqlens.tolist())]
    return [part for part in parts if max(part[1]) >= 0]


def test_each_epoch_has_every_conversation_once_whole_and_alone(chats):
    expected = Counter(
        (tuple(x % TARGET for x in ids[:-1]), tuple(x - TARGET if x >= TARGET else -100 for x in ids[1:]))
        for ids in (document.tolist() for document in chats.documents())
    )
    stream = PackedStream(chats, T, seed=0)
    rows = stream.tokens_per_epoch // T
    first, second = (documents(stream.batch(epoch * rows * T, rows, T)) for epoch in range(2))
    assert Counter(first) == Counter(second) == expected
    assert first != second
    assert stream.num_too_long == 0
    assert chats.num_tokens > 0.95 * stream.tokens_per_epoch


def test_a_conversation_that_is_longer_than_a_row_is_truncated(chats):
    stream = PackedStream(chats, 48, seed=0)
    conversations = [ids.tolist() for ids in chats.documents()]
    expected = Counter(
        (tuple(x % TARGET for x in ids[:-1]), tuple(x - TARGET if x >= TARGET else -100 for x in ids[1:]))
        for ids in (ids[:49] for ids in conversations)
        if max(ids) >= TARGET
    )
    assert Counter(documents(stream.batch(0, stream.tokens_per_epoch // 48, 48))) == expected
    assert stream.num_too_long == sum(len(ids) > 49 for ids in conversations) > 0
    assert stream.num_lost_targets == sum(x >= TARGET for ids in conversations for x in ids[49:]) > 0


def test_the_packing_of_earlier_releases_loses_no_target(chats):
    stream = PackedStream(chats, 48, seed=0, splits_long=True)
    assert stream.num_too_long == sum(len(ids) - 1 > 48 for ids in chats.documents()) > 0
    labels = stream.batch(0, stream.tokens_per_epoch // 48, 48).labels
    targets = [x - TARGET for ids in chats.documents() for x in ids.tolist() if x >= TARGET]
    assert sorted(labels[labels >= 0].tolist()) == sorted(targets)


def test_beside_text_each_source_gives_its_share_of_rows_in_its_own_order(chats, make_corpus):
    text = make_corpus([f"plain text {number}" for number in range(500)])
    mixed = RowMixtureStream(Mixture({"chat": chats, "text": text}, {"chat": 3, "text": 1}), seed=0, seq_len=T)
    rows = mixed.batch(0, 40, T)
    is_text = (rows.labels >= 0).all(1)
    assert rows.input_ids[is_text].equal(TokenStream(text, 0).batch(0, 10, T).input_ids)
    assert rows.labels[~is_text].equal(PackedStream(chats, T, 0).batch(0, 30, T).labels)
    assert mixed.tokens_by_source(40 * T) == {"chat": 30 * T, "text": 10 * T}
