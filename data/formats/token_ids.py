"""Token ids from another program, with the masks and the document boundaries that come with them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError

IGNORED_LABEL = -100
LOSS_MASK = re.compile(r"(labels?|loss|completion|assistant(_tokens)?|target|response)_masks?|labels?")
DOCUMENT_IDS = ("document_ids", "doc_ids", "segment_ids", "sequence_ids", "seq_idx")
DOCUMENT_LENGTHS = ("seq_lengths", "seq_lens", "doc_lens", "doc_lengths", "document_lengths")
PER_TOKEN = ("attention_mask", "position_ids", "token_type_ids", *DOCUMENT_IDS)
HARMLESS = ("special_tokens_mask", "offset_mapping", "word_ids")  # these say nothing that training needs
SUSPECT_LIST = re.compile(r"mask|label|seq|bound|offset|start|span|(in|out)put_ids|(target|response|completion)_ids")
SUSPECT_NUMBER = re.compile(r"(prompt|source|prefix)_len(gth)?s?|(answer|response)_start(_idx)?")

Column = tuple[np.ndarray, np.ndarray]  # the rows' values end to end, and where each row ends


class Ids(NamedTuple):
    """Tokenised documents, end to end."""

    values: np.ndarray
    ends: np.ndarray  # the index in `values` at which each document ends
    place: str  # the file and line, for an error
    may_be_padded: bool = False
    is_target: np.ndarray | None = None  # the loss mask, if the source has one
    is_split_by_token: bool = False  # True if only separator tokens said where the documents end


def is_known_column(name: str) -> bool:
    return name in PER_TOKEN + DOCUMENT_LENGTHS or LOSS_MASK.fullmatch(name) is not None


def matters_to_ids(name: str, is_list: bool) -> bool:
    """Tells whether a column beside the ids must go to `with_columns`. A class label or a title need not."""
    if is_list:
        return name not in HARMLESS
    return bool(SUSPECT_NUMBER.fullmatch(name)) or (is_known_column(name) and name not in ("label", "labels"))


def ids_in_row(row: Mapping[str, Any], column: str, place: str) -> Ids:
    """Reads a row of Python values, in which `column` is a list of integers."""
    columns = {}
    for name, cell in row.items():
        if name != column and matters_to_ids(name, isinstance(cell, list)):
            is_numbers = isinstance(cell, list) and set(map(type, cell)) <= {int, bool, float}
            columns[name] = (np.array(cell), np.array([len(cell)])) if is_numbers else None
    values = np.array(row[column])
    if values.dtype.kind != "i":
        raise DataError(f"{place}: {column} has a number that is too large for a token id. Remove it.")
    return with_columns(Ids(values, np.array([len(values)]), place, may_be_padded=True), columns)


def with_columns(ids: Ids, columns: Mapping[str, Column | None]) -> Ids:
    """Removes the padding, divides packed rows and sets the loss mask, as the other columns say.

    A column is None if it holds anything but lists of numbers. One that may matter and is not understood is refused.
    """
    if not columns:
        return ids
    per_token = {}
    starts = np.zeros(len(ids.values) + 1, bool)  # This marks each document's start, and the end of the last.
    starts[ids.ends] = True
    for name, column in columns.items():
        fits = column is not None and np.array_equal(column[1], ids.ends)
        if not is_known_column(name):
            if (fits and len(ids.values) > 1) or SUSPECT_LIST.search(name) or SUSPECT_NUMBER.fullmatch(name):
                raise _refusal(ids, name, "may be a mask or a boundary, but tnl does not know it")
        elif column is not None and name in DOCUMENT_LENGTHS:
            starts[_document_ends(ids, name, *column)] = True
        elif column is not None and fits:
            per_token[name] = column[0]
        else:
            raise _refusal(ids, name, "does not have one number for each id")
    if "token_type_ids" in per_token and per_token["token_type_ids"].any():
        raise _refusal(ids, "token_type_ids", "tells segments apart, which a causal language model cannot")

    real = np.flatnonzero(per_token.get("attention_mask", np.ones(len(ids.values), bool)))
    is_new = np.diff(np.cumsum(starts)[real]) > 0
    for name in per_token.keys() & {"attention_mask", *DOCUMENT_IDS}:  # some packers number documents in the mask
        is_new |= per_token[name][real[1:]] != per_token[name][real[:-1]]
    if "position_ids" in per_token:
        is_new |= per_token["position_ids"][real[1:]] <= per_token["position_ids"][real[:-1]]
    masks = [_loss_mask(ids, name, per_token[name], real) for name in per_token if LOSS_MASK.fullmatch(name)]
    return ids._replace(
        values=ids.values[real],
        ends=np.append(np.flatnonzero(is_new) + 1, len(real)),
        may_be_padded=ids.may_be_padded and "attention_mask" not in per_token,
        is_target=np.logical_and.reduce(masks) if masks else None,
    )


def _document_ends(ids: Ids, name: str, lengths: np.ndarray, row_ends: np.ndarray) -> np.ndarray:
    totals = np.append(0, np.cumsum(lengths, dtype=np.int64))
    if (lengths < 0).any() or not np.array_equal(totals[row_ends], ids.ends):
        raise _refusal(ids, name, "does not add up to the number of ids in its row")
    return totals


def _loss_mask(ids: Ids, name: str, values: np.ndarray, real: np.ndarray) -> np.ndarray:
    values = values[real]
    if name in ("label", "labels"):
        if not ((values == IGNORED_LABEL) | (values == ids.values[real])).all():
            raise _refusal(ids, name, "has values that are neither -100 nor the id in the same place (is it shifted?)")
        return values != IGNORED_LABEL
    if not ((values == 0) | (values == 1)).all():
        raise _refusal(ids, name, "has values other than 0 and 1")
    return values == 1


def _refusal(ids: Ids, name: str, fault: str) -> DataError:
    return DataError(
        f"{ids.place}: {name} {fault}. Remove it if it does not matter. Otherwise store it with one value for each "
        "id, as labels (the id itself, or -100 to leave it out of the loss), attention_mask or position_ids."
    )
