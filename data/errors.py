"""The one exception that the data package raises for faults that the user can fix."""

from ..common.errors import UserError


class DataError(UserError, ValueError):
    """Bad input, options or stored data. The message names the cause and the fix."""


class MissingColumn(DataError):
    """A table lacks the column that was asked for."""


def one_line(error: BaseException) -> str:
    """A library's error as part of a sentence of ours."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
