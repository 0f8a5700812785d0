import numpy as np
import pytest


class RegularCorpus:
    """Stands in for a corpus of any size, whose documents have one length. Each id is its own position."""

    chat, eos_token_id = None, -1

    def __init__(self, num_tokens, length):
        self.num_tokens, self.num_documents, self.length = num_tokens, num_tokens // length, length
        self.lookups = 0

    def next_boundary(self, positions):
        self.lookups += len(positions)
        return np.minimum(-(-positions // self.length) * self.length, self.num_tokens)

    def read(self, start, end):
        return np.arange(start, end)


@pytest.fixture
def regular_corpus():
    return RegularCorpus
