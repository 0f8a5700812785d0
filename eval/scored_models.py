"""Compares several models by their scores and their losses by position, from the folders that `tnl eval` wrote."""

import json
from pathlib import Path
from typing import Annotated, Any, NotRequired

from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

from ..common.errors import RunError
from .reports.comparison import write_scored_models
from .reports.scores import RESULTS, comparable_scores


class _Bucket(TypedDict):
    first: int
    last: int
    loss: float


class _Score(TypedDict):
    data: str
    tokens: int
    bytes: int
    tokenizer: NotRequired[str]  # its fingerprint, which earlier releases did not record
    by_position: Annotated[list[_Bucket], Field(min_length=1)]


def holds_scores(folder: Path) -> bool:
    return (folder / RESULTS).is_file()


def compare_scored_models(folders: list[Path], out: Path) -> None:
    """Writes `compare.json` and `.md`, and `.png` if the models have losses by position under one tokenizer."""
    tables, by_position = {}, []
    for folder in dict.fromkeys(folders):
        tables[str(folder)], own = _read(folder)
        by_position += [(folder, score) for score in own]
    is_one_tokenizer = _share_a_tokenizer(by_position)
    is_one_text = len({score["data"] for _, score in by_position}) == 1
    curves = [{"label": str(folder) if is_one_text else f"{folder} on {x['data']}", **x} for folder, x in by_position]
    results: dict[str, Any] = {"version": 1, "models": tables, "is_one_tokenizer": is_one_tokenizer}
    write_scored_models(results | {"scores": curves if is_one_tokenizer else []}, out)


def _share_a_tokenizer(scores: list[tuple[Path, _Score]]) -> bool:
    """Compares the fingerprints. Results from before those were recorded show a tokenizer by their count of tokens."""
    counts = {(x["data"], x["bytes"], x["tokens"]) for _, x in scores}
    fingerprints = {x["tokenizer"] for _, x in scores if "tokenizer" in x}
    return len(fingerprints) <= 1 and len(counts) == len({count[:2] for count in counts})


def _read(folder: Path) -> tuple[dict[str, float], list[_Score]]:
    path = folder / RESULTS
    if not holds_scores(folder):
        raise RunError(f"{folder} has no {RESULTS}. Name either the folders of runs or those of `tnl eval`, not both.")
    try:
        results = json.loads(path.read_bytes())
        return comparable_scores(results), TypeAdapter(list[_Score]).validate_python(results["perplexity"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise RunError(f"{path} is damaged. Score that model again, or leave it out.") from None
