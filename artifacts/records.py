"""JSON records that carry a checksum of their own contents."""

import json
from pathlib import Path
from typing import Any

import xxhash

from ..common.files import write_json


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_json(path, record | {"checksum": checksum(record)})


def checksum(record: dict[str, Any]) -> str:
    """Returns the XXH3-128 of a record, leaving out its key `checksum`."""
    contents = {key: value for key, value in record.items() if key != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(contents, sort_keys=True).encode())
