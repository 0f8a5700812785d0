"""The error that ends a run whose loss or gradients have diverged."""

from ..common.errors import RunError


class Diverged(RunError):
    """The gradients stay non-finite, or the loss is ruined. That ends a run, but not the sweep that it is part of."""
