"""How much text is tokenized before it is refused."""

from ternary.errors import ContextError, TernaryError

# Merging takes about 120 bytes of memory for each byte of a word.
MAX_WORD_BYTES = 1 << 20


def check_count(tokens: int, limit: int | None) -> None:
    """`tokens` is the fewest that the text can come to."""
    if limit is not None and tokens > limit:
        raise ContextError(f"the text takes more than the {limit} tokens that fit in the context (-c, n_ctx)")


def check_word(size: int) -> None:
    if size > MAX_WORD_BYTES:
        raise TernaryError(f"the text has a word, or a run of one kind of character, of over {MAX_WORD_BYTES:,} bytes")
