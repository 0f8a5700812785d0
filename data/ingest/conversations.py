"""Encodes the conversations of a source as the documents that a corpus stores."""

from collections.abc import Generator

import numpy as np

from ..chat import ChatEncoder
from ..formats.conversations import Conversation
from ..origins.sources import Part
from ..store.shards import CHAT_DTYPE
from .cursor import Cursor, records_after


def encode_conversations(
    parts: list[Part], start: Cursor, chat: ChatEncoder
) -> Generator[tuple[Cursor, list[np.ndarray]], None, None]:
    """Yields the sequences of each conversation, or an empty one. One thread does it, as a template holds the GIL."""
    for cursor, conversation in records_after(parts, start, Conversation):
        yield cursor, (chat.encode(conversation) if conversation else []) or [np.empty(0, CHAT_DTYPE)]
