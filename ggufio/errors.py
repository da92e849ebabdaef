"""The error that users of the package catch."""


class GGUFError(Exception):
    """A file that cannot be read or written. The message is one line and names the cause."""


def printable(text: str, limit: int = 100) -> str:
    """Text from a file, made fit for a one-line message."""
    return repr(text[:limit])[1:-1] + ("..." if len(text) > limit else "")
