"""SentencePiece BPE: the `sentencepiece` library, on a model that is put together in memory."""

import struct
from functools import cached_property
from itertools import pairwise

import numpy as np
import sentencepiece

from ternary.errors import TernaryError
from ternary.tokenizer.limits import MAX_WORD_BYTES, check_count, check_word
from ternary.tokenizer.vocabulary import TokenType, Vocabulary, damaged

_BYTE_OF = {b"<0x%02X>" % byte: bytes([byte]) for byte in range(256)}
_SPACE_MARK = "▁".encode()
_STRETCH = 1 << 14  # characters given to the library at once: it takes far more memory than the text does


class SentencePieceModel:
    adds_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = vocabulary.tokens
        scores = vocabulary.per_token("scores", "fiu")
        if not (np.abs(scores) <= np.finfo(np.float32).max).all():
            raise damaged("scores", "holds a score that is not finite")

        # The library gets only the pieces that plain text may turn into, so it numbers them its own way.
        normal = {vocabulary.text(token).encode(): token for token in vocabulary.of_type(TokenType.NORMAL)}
        pieces = [(text, token, TokenType.NORMAL) for text, token in normal.items() if _is_text_piece(text)]
        # A user-defined token with space marks, such as Gemma's indents, stands for spaces and is matched among them.
        marked = {vocabulary.text(token).encode(): token for token in vocabulary.of_type(TokenType.USER_DEFINED)}
        marked = {text: token for text, token in marked.items() if _SPACE_MARK in text and text not in normal}
        vocabulary.types[list(marked.values())] = TokenType.NORMAL
        pieces += [(text, token, TokenType.USER_DEFINED) for text, token in marked.items() if _is_text_piece(text)]
        self._texts = [text for text, _, _ in pieces]
        self._byte_fallback = byte_fallback = all(text in vocabulary.ids for text in _BYTE_OF)
        if byte_fallback:
            pieces += [(text, vocabulary.ids[text], TokenType.BYTE) for text in _BYTE_OF]
        unknown = vocabulary.of_type(TokenType.UNKNOWN)
        if not byte_fallback and not unknown:
            raise damaged("tokens", "has neither the 256 byte tokens nor an unknown token")
        pieces.append((b"<unknown piece>", unknown[0] if unknown else 0, TokenType.UNKNOWN))
        self._file_ids = [token for _, token, _ in pieces]

        model = _model_proto([(text, scores[token], kind) for text, token, kind in pieces], byte_fallback)
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(model)
        except (RuntimeError, ValueError) as error:
            raise TernaryError(f"the model's SentencePiece vocabulary is damaged: {str(error)[:200]!r}") from None

    def extend(self, ids: list[int], text: str, limit: int | None) -> None:
        text, start = text.replace("▁", " "), 0
        while start < len(text):
            stop = self._next_cut(text, start + _STRETCH)
            if limit is not None and stop - start > _STRETCH and self._byte_fallback:
                check_count(len(ids) + (len(text) - start) // self._longest, limit)
            check_word(len(text[start + _STRETCH : stop].encode()))
            ids += [self._file_ids[piece] for piece in self._processor.encode(text[start:stop], num_threads=1)]
            check_count(len(ids), limit)
            start = stop

    def _next_cut(self, text: str, start: int) -> int:
        """The first place from `start` that no token can span. Unknown characters in a row are one token."""
        for at in range(start, min(len(text), start + MAX_WORD_BYTES + 1)):
            if (text[at - 1], text[at]) not in self._pairs and (self._byte_fallback or self._is_known(text[at])):
                return at
        return len(text)

    def _is_known(self, character: str) -> bool:
        return not self._processor.IsUnknown(self._processor.PieceToId(character.replace(" ", "▁")))

    @cached_property
    def _pairs(self) -> frozenset[tuple[str, str]]:
        """The characters that are neighbours in some token."""
        return frozenset(pair for text in self._texts for pair in pairwise(text.decode().replace("▁", " ")))

    @cached_property
    def _longest(self) -> int:
        return max([1, *(len(text.decode()) for text in self._texts)])

    def spelling(self, token: int) -> bytes:
        text = self._tokens[token]
        return _BYTE_OF.get(text) or text.replace(_SPACE_MARK, b" ")


def _is_text_piece(text: bytes) -> bool:
    """The library rejects, or logs a warning about, pieces that are empty, hold NUL or look like byte tokens."""
    return bool(text) and b"\0" not in text and text not in _BYTE_OF


def _model_proto(pieces: list[tuple[bytes, float, TokenType]], byte_fallback: bool) -> bytes:
    """A serialized `ModelProto`. Its few fields do not warrant a dependency on protobuf."""
    entries = [_field(1, _field(1, text) + _field(2, float(score)) + _field(3, kind)) for text, score, kind in pieces]
    trainer = _field(3, 2) + _field(35, byte_fallback)  # model_type = BPE
    normalizer = _field(3, False) + _field(4, False)  # add_dummy_prefix, remove_extra_whitespaces
    return b"".join([*entries, _field(2, trainer), _field(3, normalizer)])


def _field(number: int, value: bytes | float) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 5) + struct.pack("<f", value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
