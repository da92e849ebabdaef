"""The `tokenizer.ggml.*` keys of a GGUF file, checked. Metadata is untrusted: any key may hold any type."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from ggufio import StringArray
from ternary.errors import TernaryError

Metadata = Mapping[str, Any]
PREFIX = "tokenizer.ggml."


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def has_tokenizer(metadata: Metadata) -> bool:
    """Whether the file claims a tokenizer. `Tokenizer` checks that it is a usable one."""
    model = metadata.get(PREFIX + "model", "none")
    return not (isinstance(model, str) and model in ("no_vocab", "none"))


def damaged(key: str, fault: str) -> TernaryError:
    return TernaryError(f"the model's tokenizer is damaged: {PREFIX}{key} {fault}")


class Vocabulary:
    """The tokens as the file spells them, their types, and typed access to the other keys."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self.tokens = self.strings("tokens").to_bytes()
        if not self.tokens:
            raise damaged("tokens", "is empty")
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self.has_types = PREFIX + "token_type" in metadata
        types = self.per_token("token_type", "iu") if self.has_types else np.full(len(self.tokens), TokenType.NORMAL)
        if types.min() < min(TokenType) or types.max() > max(TokenType):
            raise damaged("token_type", "holds an unknown token type")
        self.types = types.astype(np.uint8)

    def of_type(self, *types: TokenType) -> list[int]:
        return np.flatnonzero(np.isin(self.types, types)).tolist()

    def text(self, token: int) -> str:
        try:
            return self.tokens[token].decode()
        except UnicodeDecodeError:
            raise damaged("tokens", f"holds text that is not UTF-8 at token {token}") from None

    def name(self, key: str) -> str | None:
        value = self._metadata.get(PREFIX + key)
        if value is not None and not isinstance(value, str):
            raise damaged(key, "is not a string")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self._metadata.get(PREFIX + key, default)
        if not isinstance(value, bool | np.bool_):
            raise damaged(key, "is not true or false")
        return bool(value)

    def token_id(self, role: str) -> int | None:
        key = f"{role}_token_id"
        value = self._metadata.get(PREFIX + key)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise damaged(key, "is not an integer")
        if value in (-1, 0xFFFFFFFF):  # how converters write "no such token"
            return None
        if not 0 <= value < len(self.tokens):
            raise damaged(key, f"is {value}, outside the vocabulary of {len(self.tokens)} tokens")
        return int(value)

    def token_ids(self, key: str) -> frozenset[int]:
        value = self._metadata.get(PREFIX + key, [])
        ids = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(ids, list | tuple) or not all(type(i) is int and 0 <= i < len(self.tokens) for i in ids):
            raise damaged(key, "is not an array of token ids")
        return frozenset(ids)

    def strings(self, key: str) -> StringArray:
        value = self._required(key)
        if isinstance(value, StringArray):
            return value
        if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
            raise damaged(key, "is not an array of strings")
        return StringArray.of([item.encode(errors="surrogatepass") for item in value])

    def per_token(self, key: str, dtype_kinds: str) -> np.ndarray:
        value = self._required(key)
        if isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
            value = np.array(value)
        if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in dtype_kinds:
            raise damaged(key, "is not an array of the right kind of number")
        if len(value) != len(self.tokens):
            raise damaged(key, f"has {len(value)} entries for {len(self.tokens)} tokens")
        return value

    def _required(self, key: str) -> Any:
        if PREFIX + key not in self._metadata:
            raise damaged(key, "is missing")
        return self._metadata[PREFIX + key]
