from collections import Counter

import numpy as np
import pytest
import torch

from tnl.data.sampling.mixture import Mixture
from tnl.data.sampling.retrieval import RetrievalStream

T, ROWS = 4096, 48


@pytest.fixture
def streams(make_corpus):
    """A text of capitals and its rows with 5% facts."""
    corpus = make_corpus(["ABCDEFG" * length for length in (5, 3000, 40, 9000, 300, 20_000)])
    mixture = Mixture({"text": corpus}, {"text": 95, "facts": 5}, retrieval="facts")
    return mixture.stream(0), RetrievalStream(mixture.stream(0), mixture.retrieval, 0)


def test_each_fact_stands_twice_in_one_document_and_the_rest_is_the_text(streams):
    plain, planted = (stream.batch(0, ROWS, T) for stream in streams)
    assert torch.equal(planted.cu_seqlens, plain.cu_seqlens)
    is_fact = torch.zeros(ROWS, T, dtype=torch.bool)
    found, bounds = {}, plain.cu_seqlens.numpy()
    for row in range(ROWS):
        for columns in streams[1].columns(row * T, T):
            ids = planted.input_ids[row, columns]
            assert planted.labels[row, columns[:-1]].equal(ids[1:])
            assert not is_fact[row, columns].any()
            is_fact[row, columns] = True
            first, last = np.searchsorted(bounds, [row * T + columns[0], row * T + columns[-1]], "right")
            assert first == last
            found.setdefault((first, bytes(ids.tolist())), []).append(columns.start)
    assert {len(starts) for starts in found.values()} == {2}
    assert len({fact for _, fact in found}) == len(found)
    assert planted.input_ids[~is_fact].equal(plain.input_ids[~is_fact])
    assert planted.labels[~is_fact].equal(plain.labels[~is_fact])
    assert is_fact.float().mean() == pytest.approx(0.05, abs=0.003)
    distances = Counter(4 * (second - first) // T for first, second in found.values())
    assert min(distances[quarter] for quarter in range(4)) > len(found) / 8


def test_the_facts_depend_on_the_position_and_the_seed_alone_and_stay_as_stored_runs_drew_them(streams):
    plain, stream = streams
    whole = stream.batch(0, 4, T)
    assert whole.input_ids[3:].equal(stream.batch(3 * T, 1, T).input_ids)
    assert not whole.input_ids.equal(RetrievalStream(plain, stream._retrieval, 1).batch(0, 4, T).input_ids)
    [columns, *_] = stream.columns(0, T)
    assert (columns.start, bytes(whole.input_ids[0, columns].tolist())) == (
        1387,
        b"\nThe value for fili raze was riri vafu.\n",
    )
