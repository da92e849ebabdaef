"""What is done to text before it is cut into tokens: NFC, and SentencePiece's dummy space."""

import unicodedata
from itertools import groupby

import regex

from ternary.errors import TernaryError
from ternary.tokenizer.vocabulary import PREFIX, Vocabulary, damaged

_UNSUPPORTED = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")


class Normalizer:
    def __init__(self, vocabulary: Vocabulary, *, is_sentence_piece: bool) -> None:
        for key in _UNSUPPORTED:
            if vocabulary.flag(key, False):
                raise TernaryError(f"{PREFIX}{key} is not supported (--ignore-key, ignore_keys, goes on without it)")
        self._nfc = vocabulary.flag("normalizer.nfc", False)
        self._scheme = vocabulary.name("metaspace.prepend_scheme")
        if self._scheme not in (None, "always", "first", "never"):
            raise damaged("metaspace.prepend_scheme", "is not always, first or never")
        self.space_prefix = is_sentence_piece and vocabulary.flag("add_space_prefix", True) and self._scheme != "never"
        self.prefixes_every_part = self.space_prefix and self._scheme is None
        self._in_chats_too = vocabulary.flag("normalizer.prepend", False)

    def normalize(self, text: str) -> str:
        if not self._nfc or text.isascii():
            return text
        # Python puts combining marks in order in quadratic time.
        return unicodedata.normalize("NFC", regex.sub(r"\p{M}{32,}", _in_canonical_order, text))

    def with_dummy_space(self, text: str, *, is_first: bool, in_chat: bool) -> str:
        """`text` starts the input, or follows a token that was matched whole."""
        if not self.space_prefix:
            return text
        if self.prefixes_every_part and (self._in_chats_too or not in_chat):
            return " " + text
        return " " + text if (is_first or self._scheme == "always") and text[0] not in " ▁" else text


def _in_canonical_order(marks: regex.Match[str]) -> str:
    decomposed = "".join(unicodedata.normalize("NFD", mark) for mark in marks[0])
    runs = groupby(decomposed, key=lambda mark: unicodedata.combining(mark) > 0)
    return "".join(mark for _, run in runs for mark in sorted(run, key=unicodedata.combining))
