"""Caches the states of recent prompts, so that a prefix which comes again is not prefilled again."""

from collections import Counter, OrderedDict
from dataclasses import replace

import numpy as np
import xxhash

from .state import TextState

SHORTEST = 64  # tokens. The kernels prefill fewer in one chunk, so such a state would only evict better ones

Key = tuple[str, int, int]  # the owner, the number of ids, and their hash


class PrefixCache:
    """An LRU cache of at most `budget` bytes. A lookup sees only the states that were stored under the same owner."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.nbytes = 0
        self._states: OrderedDict[Key, TextState] = OrderedDict()
        self._lengths: dict[str, Counter[int]] = {}  # of each owner's states

    def store(self, owner: str, state: TextState) -> None:
        """Stores a copy of the prefilled part of a text."""
        prefix = replace(state, ids=state.ids[: state.read])
        if prefix.read < SHORTEST or prefix.nbytes > self.budget:
            return
        key = (owner, prefix.read, xxhash.xxh3_128_intdigest(prefix.ids.data))
        if key in self._states:
            self._evict(key)
        while self.nbytes + prefix.nbytes > self.budget:
            self._evict(next(iter(self._states)))
        self._states[key] = prefix.fork()  # a view would keep its whole batch in memory
        self._lengths.setdefault(owner, Counter())[prefix.read] += 1
        self.nbytes += prefix.nbytes

    def advance(self, owner: str, state: TextState) -> TextState:
        """Returns the text with the state of its longest cached prefix. The last token is left for the decoder."""
        digest, hashed = xxhash.xxh3_128(), 0
        best = None
        for length in sorted(n for n in self._lengths.get(owner, ()) if state.read < n < len(state.ids)):
            digest.update(state.ids[hashed:length].data)
            hashed = length
            if (key := (owner, length, digest.intdigest())) in self._states:
                best = key
        if best is None or not np.array_equal(self._states[best].ids, state.ids[: best[1]]):
            return state
        self._states.move_to_end(best)
        return replace(self._states[best], ids=state.ids)

    def _evict(self, key: Key) -> None:
        owner, length, _ = key
        self.nbytes -= self._states.pop(key).nbytes
        self._lengths[owner] -= Counter([length])
        if not self._lengths[owner]:
            del self._lengths[owner]
