"""The error that users of the package catch."""


class TernaryError(Exception):
    """A file, option or input that cannot be used. The message is one line and names the cause."""
