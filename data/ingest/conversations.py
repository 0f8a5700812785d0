"""Conversations -> documents as a corpus stores them."""

from collections.abc import Generator

import numpy as np

from ..chat import ChatEncoder
from ..formats.records import Conversation
from ..origins.sources import Part
from ..store.shards import CHAT_DTYPE
from .cursor import Cursor, records_after


def encode_conversations(
    parts: list[Part], start: Cursor, chat: ChatEncoder
) -> Generator[tuple[Cursor, list[np.ndarray]], None, None]:
    """As `encode_parts`, in one thread, because a template holds the interpreter's lock."""
    chat.announce()
    for cursor, conversation in records_after(parts, start, Conversation):
        yield cursor, [chat.encode(conversation) if conversation else np.empty(0, CHAT_DTYPE)]
