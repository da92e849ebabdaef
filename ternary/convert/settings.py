"""The JSON files of a checkpoint, with their values checked as they are used."""

import json
from pathlib import Path
from typing import Any

from ternary.errors import TernaryError

# The largest tokenizer.json files take about 35 MB.
_MAX_BYTES = 256 << 20


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > _MAX_BYTES:
        raise TernaryError(f"{path} is larger than the limit of {_MAX_BYTES >> 20} MiB")
    check_downloaded(path)
    return path.read_bytes()


def check_downloaded(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise TernaryError(f"{path} is a Git LFS pointer, not the file itself: fetch it with `git lfs pull`")


class Settings:
    """A JSON object. A null counts as absent, as it does in transformers."""

    def __init__(self, name: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise TernaryError(f"{name} is not a JSON object")
        self.name = name
        self.values: dict[str, Any] = {key: value for key, value in values.items() if value is not None}

    @classmethod
    def load(cls, path: Path) -> Settings:
        """Empty if there is no such file."""
        try:
            return cls(path.name, json.loads(read_bytes(path)) if path.is_file() else {})
        except (ValueError, RecursionError) as error:
            raise TernaryError(f"{path} is not valid JSON: {error}") from None

    def get[T](self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key is required."""
        value = self.values.get(key, default)
        if value is None:
            raise TernaryError(f"{self.name} lacks {key}")
        if not isinstance(value, kind):
            raise self.refuse(key, f"is not of type {kind.__name__}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if isinstance(value, bool) or not 0 < value < 1 << 31:
            raise self.refuse(key, "is not a usable size")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, object, default)
        if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            raise self.refuse(key, "is not a positive number")
        return float(value)

    def choice[T](self, key: str, choices: list[T], default: T | None = None) -> T:
        value = self.get(key, type(choices[0]), default)
        if value not in choices:
            raise self.refuse(key, f"is not supported; these are: {', '.join(map(str, choices))}")
        return value

    def section(self, key: str) -> Settings:
        return Settings(f"{self.name}'s {key}", self.values.get(key, {}))

    def sections(self, key: str) -> list[Settings]:
        return [Settings(f"an item of {self.name}'s {key}", item) for item in self.get(key, list, [])]

    def refuse(self, key: str, fault: str = "is not supported") -> TernaryError:
        return TernaryError(f"{self.name}: {key} = {json.dumps(self.values.get(key))[:200]} {fault}")
