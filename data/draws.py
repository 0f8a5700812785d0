"""Hashes a document to its draw, a number in [0, 1). A document is held out if that is below the validation fraction.

The hash is normally of the document's tokens. A tokenizer that is still being trained has no tokens yet, so
`tnl tokenizer` hashes each document's text, and leaves out those that are reserved for validation. It sets
`DRAWS_BY_TEXT` in its `tokenizer_config.json`, and corpora that are prepared with it then hash the text too.
"""

import hashlib

DRAWS_BY_TEXT = "tnl_draws_by_text"
RESERVED_FRACTION = 0.1  # A document whose text has a lower draw is reserved for validation.
FLOAT_BITS = 53  # A float holds this many bits exactly.


def draw(content: bytes | memoryview) -> float:
    """Returns the draw of a document's stored tokens, or of its text in UTF-8."""
    hashed = int.from_bytes(hashlib.sha256(content).digest()[:8], "big")
    return (hashed >> (64 - FLOAT_BITS)) / (1 << FLOAT_BITS)
