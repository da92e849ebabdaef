"""The errors that users of the package catch."""

import contextlib
from collections.abc import Iterator

lazy from ggufio import GGUFError


class TernaryError(Exception):
    """A file, option or input that cannot be used. The message is one line and names the cause."""


class ModelError(TernaryError):
    """A sound request failed: the model computed something unusable, or memory ran out."""


class ContextError(TernaryError):
    """A prompt, a conversation or a text is longer than the context."""


class ClosedError(TernaryError):
    def __init__(self, message: str = "the model is closed") -> None:
        super().__init__(message)


def out_of_memory(error: MemoryError) -> ModelError:
    detail = f" ({error})" if str(error) else ""
    return ModelError(f"there is not enough memory; a smaller context needs less (-c, n_ctx){detail}")


@contextlib.contextmanager
def translated_errors() -> Iterator[None]:
    """Report a bad file, or a model too large for this computer, as a TernaryError."""
    try:
        yield
    except GGUFError as error:
        raise TernaryError(str(error)) from None
    except MemoryError as error:
        raise out_of_memory(error) from None
