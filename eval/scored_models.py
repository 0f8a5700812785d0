"""Compares several models' losses by position, from the folders that `tnl eval` wrote."""

from pathlib import Path
from typing import Annotated, NotRequired

from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

from ..common.errors import RunError
from .comparison import check_one_tokenizer
from .reports.comparison import write_positions
from .reports.scores import RESULTS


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


class _Results(TypedDict):
    perplexity: list[_Score]


def holds_scores(folder: Path) -> bool:
    return (folder / RESULTS).is_file()


def compare_positions(folders: list[Path], out: Path) -> None:
    """Writes `compare.json`, `.md` and `.png`. A curve has its folder's name, and its text's if there are several."""
    scores = [(folder, score) for folder in dict.fromkeys(folders) for score in _read(folder)["perplexity"]]
    check_one_tokenizer({str(folder): x.get("tokenizer") for folder, x in scores if "tokenizer" in x})
    for text in {(x["data"], x["bytes"]) for _, x in scores}:  # older results show their tokenizer only by this count
        check_one_tokenizer({str(folder): x["tokens"] for folder, x in scores if (x["data"], x["bytes"]) == text})
    is_one_text = len({score["data"] for _, score in scores}) == 1
    curves = [{"label": str(folder) if is_one_text else f"{folder} on {x['data']}", **x} for folder, x in scores]
    write_positions({"version": 1, "scores": curves}, out)


def _read(folder: Path) -> _Results:
    path = folder / RESULTS
    if not holds_scores(folder):
        raise RunError(f"{folder} has no {RESULTS}. Name either the folders of runs or those of `tnl eval`, not both.")
    try:
        results = TypeAdapter(_Results).validate_json(path.read_bytes())
    except ValueError:
        raise RunError(f"{path} is damaged. Score that model again, or leave it out.") from None
    if not results["perplexity"]:
        raise RunError(f"{path} has no losses by position. Score that model with data=..., or leave it out.")
    return results
