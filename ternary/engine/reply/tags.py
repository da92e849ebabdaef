"""Finding a tag in text that comes a token at a time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tag:
    """Where the model has a token for it, only that counts: the same letters in other tokens are a quotation."""

    text: bytes
    token: int | None


class Scanner:
    """Holds back what may be the start of the tag, and the blank space before it."""

    def __init__(self, tag: Tag) -> None:
        self._tag, self._held = tag, b""

    def push(self, token: int, piece: bytes) -> tuple[bytes, bytes | None]:
        """The text that is sure to lie before the tag, and once that has come, the text after it."""
        tag, text = self._tag, self._held + piece
        self._held, end = b"", len(text)
        if token == tag.token:
            return text.removesuffix(tag.text), b""
        if tag.token is None and (start := text.rfind(tag.text[:1])) >= 0:
            before, found, after = text.partition(tag.text)
            if found:
                return before, after
            if tag.text.startswith(text[start:]):
                end = start
        sure = text[:end].rstrip()
        self._held = text[len(sure) :]
        return sure, None

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held
