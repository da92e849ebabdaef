"""One block of memory that holds all repacked arrays, and its copy in the user's cache folder.

The file is the image, then a JSON description of it, then that description's SHA-256 and length.
"""

import contextlib
import hashlib
import json
import os
import shutil
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ggufio.types import round_up
from ternary.errors import TernaryError
from ternary.kernels import memory
from ternary.kernels.records import CACHE_LINE
from ternary.system import disk_cache

_PIECE = 1 << 20
_TRAILER = 32 + 8
_DEFAULT_LIMIT_GB = 10
_KEEP_FREE = 2 << 30


@dataclass
class Image:
    data: np.ndarray
    size: int = 0
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, name: str, size: int, **description: Any) -> np.ndarray:
        """Room for an array. Adding the latest name again gives up its earlier room."""
        start = self.entries[name]["start"] if name in self.entries else self.size
        self.entries[name] = {"start": start, "size": size, **description}
        self.size = start + round_up(size, CACHE_LINE)
        assert self.size <= len(self.data)
        return self[name]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.data[self.entries[name]["start"] :][: self.entries[name]["size"]]


def save(image: Image, key: str) -> None:
    path, limit = _path(key), _limit()
    with contextlib.suppress(OSError):
        existing = next(folder for folder in path.parents if folder.exists())
        if image.size > min(limit, shutil.disk_usage(existing).free - _KEEP_FREE):
            return
    data = image.data[: image.size]
    sums = [_checksum(data[start : start + _PIECE]) for start in range(0, len(data), _PIECE)]
    description = json.dumps({"key": key, "size": image.size, "entries": image.entries, "sums": sums}).encode()
    trailer = hashlib.sha256(description).digest() + len(description).to_bytes(8, "little")
    disk_cache.trim(path.parent, path.suffix, limit - image.size - len(description) - _TRAILER, _is_image)
    disk_cache.store(path, [data.data, description, trailer])


def restore(key: str, executor: Executor, threads: int) -> Image | None:
    """The saved image, unless it is missing or damaged."""
    path = _path(key)
    try:
        description = _read_description(path) if _limit() else None
        if description is None or description["key"] != key:
            return None
        # Read rather than mapped: anonymous memory gets huge pages, and nothing can change it later.
        size, sums = description["size"], description["sums"]
        image = Image(memory.zeros(size), size, description["entries"])

        def read_share(pieces: np.ndarray) -> bool:
            with path.open("rb", buffering=0) as file:
                for index in pieces.tolist():
                    piece = image.data[file.seek(index * _PIECE) :][:_PIECE]
                    if file.readinto(piece.data) != len(piece) or _checksum(piece) != sums[index]:
                        return False
            return True

        if not all(list(executor.map(read_share, np.array_split(np.arange(len(sums)), threads)))):
            return None
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as recently used
    return image


def _read_description(path: Path) -> dict[str, Any] | None:
    with path.open("rb") as file:
        end = file.seek(-_TRAILER, os.SEEK_END)
        digest, length = file.read(32), int.from_bytes(file.read(8), "little")
        if length > min(end, 1 << 24):
            return None
        file.seek(end - length)
        description = file.read(length)
    return json.loads(description) if hashlib.sha256(description).digest() == digest else None


def _is_image(path: Path) -> bool:
    return _read_description(path) is not None


def _checksum(piece: np.ndarray) -> int:
    state = xxhash.xxh3_64()
    state.update(piece.data)  # unlike the one-call functions, this lets other threads run
    return state.intdigest()


def _path(key: str) -> Path:
    return disk_cache.folder("weights") / f"{key[:32]}.weights"


def _limit() -> int:
    text = os.environ.get("TERNARY_CACHE_GB") or _DEFAULT_LIMIT_GB
    try:
        return max(0, int(float(text) * 1e9))
    except ValueError, OverflowError:
        raise TernaryError(f"TERNARY_CACHE_GB must be a number of gigabytes, not {text!r}") from None
