"""The error for bad input."""


class InputError(ValueError):
    """A file, option or setting cannot be used. The message is one line: the cause, then the fix."""
