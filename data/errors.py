"""The one exception that the data package raises for faults that the user can fix."""


class DataError(ValueError):
    """Bad input, options or stored data. The message names the cause and the fix."""
