"""Defines the exception that the data package raises for faults that the user can fix."""

from ..common.errors import UserError


class DataError(UserError, ValueError):
    """Bad input, options or stored data. The message names the cause and the fix."""


class MissingColumn(DataError):
    """A table lacks the column that was asked for."""


def one_line(error: BaseException) -> str:
    """Returns a library's error message in a form that fits into a sentence."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
