"""The errors that a user can fix. A command shows one as its message alone, with no traceback."""


class UserError(Exception):
    """An error that the user can fix. Its message names the cause and the fix."""


class ConfigError(UserError, ValueError):
    """A setting is invalid, or conflicts with another."""


class RunError(UserError, RuntimeError):
    """A run cannot start or continue, or a stored model cannot be used."""


class Diverged(RunError):
    """The gradients stay non-finite or the loss has diverged. This ends a run, but not the sweep that it is in."""


class WriteError(UserError, OSError):
    """A file could not be written. What was there before is intact."""


def one_line(error: BaseException) -> str:
    """Returns another library's error message in a form that fits into a sentence of ours."""
    return " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".") or type(error).__name__
