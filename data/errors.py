"""Defines the exception that the data package raises for faults that the user can fix."""

from ..common.errors import UserError


class DataError(UserError, ValueError):
    """Bad input, options or stored data. The message names the cause and the fix."""


class MissingColumn(DataError):
    """A table lacks the column that was asked for."""


class MayBeHeldOut(DataError):
    """By its name, a file of the source may be a validation or test set. A caller that does not train may read it."""
