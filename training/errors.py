"""The error for what stops a run."""


class RunError(RuntimeError):
    """A run cannot start or go on. The message names the cause and the fix."""
