"""Metadata under one prefix, checked as it is read. A key that nothing reads is refused by name."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ggufio import StringArray
from ternary.errors import TernaryError

_WAY_ON = "--ignore-key (ignore_keys) reads the file as if it lacked a key"


class Keys:
    def __init__(self, metadata: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix + "."
        self._values = {key.removeprefix(self.prefix): v for key, v in metadata.items() if key.startswith(self.prefix)}
        self._unread = dict.fromkeys(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __len__(self) -> int:
        return len(self._values)

    def assume(self, key: str, value: Any) -> None:
        self._values[key] = value

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.pop(key, None)
        return self._values.get(key, default)

    def _same_for_all(self, key: str, default: Any) -> Any:
        """Some keys may have a value for each layer."""
        value = self.get(key, default)
        is_uniform = isinstance(value, np.ndarray) and value.ndim == 1 and len(value) and (value == value[0]).all()
        return value[0].item() if is_uniform else value

    def integer(self, key: str, most: int, default: int | None = None, least: int = 1) -> int:
        value = self._same_for_all(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(key, f"an integer from {least} to {most}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self._same_for_all(key, default)
        if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            raise self.refusal(key, "a positive number")
        return float(value)

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        value = self._same_for_all(key, default)
        if not np.isscalar(value) or value not in choices:
            raise self.refusal(key, " or ".join(map(repr, choices)))
        return value

    def integers(self, key: str) -> np.ndarray:
        value = self.get(key)
        if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "biu":
            raise self.refusal(key, "a list of integers")
        return value

    def flags(self, key: str, blocks: int) -> list[bool]:
        """One for each block. Those of draft blocks may follow."""
        flags = self.integers(key)
        if not blocks <= len(flags) <= self.get("block_count"):
            raise self.refusal(key, "a flag for each block")
        return flags[:blocks].astype(bool).tolist()

    def strings(self, key: str, default: list[str] | None = None) -> list[str]:
        value = self.get(key, default)
        if not isinstance(value, StringArray | list) or not all(isinstance(each, str) for each in value):
            raise self.refusal(key, "a list of names")
        return list(value)

    def is_unset(self, key: str, neutral: object) -> bool:
        value = self._same_for_all(key, neutral)
        return np.isscalar(value) and value == neutral

    def is_unread(self, key: str) -> bool:
        return key in self._unread

    def pass_over(self, keys: Iterable[str]) -> None:
        """They cannot change the result."""
        for key in keys:
            self.get(key)

    def refuse_unread(self) -> None:
        for key in self._unread:
            raise TernaryError(
                f"the file's key {(self.prefix + key)[:100]!r} is not supported, and may change the model's answers; "
                + _WAY_ON
            )

    def refusal(self, key: str, expected: str) -> TernaryError:
        if key not in self._values:
            return TernaryError(f"the file's metadata lacks {self.prefix}{key}")
        found = " ".join(repr(self._values[key]).split())[:60]
        return TernaryError(f"{self.prefix}{key} is {found}, but only {expected} is supported; {_WAY_ON}")
