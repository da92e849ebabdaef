"""The user's cache folder, which holds compiled kernels and repacked weights. Everything in it can be rebuilt."""

import contextlib
import functools
import hashlib
import os
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

import platformdirs

_ABANDONED_SECONDS = 3600


def folder(name: str) -> Path:
    return (
        Path(
            os.environ.get("TERNARY_CACHE_DIR") or platformdirs.user_cache_dir("ternary", appauthor=False)
        ).expanduser()
        / name
    )


@functools.cache
def source_digest(*places: Path) -> str:
    """Of these Python files and folders, for keys that must change when the code does."""
    sources = [source for place in places for source in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def store(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a file that appears whole or not at all. A full or read-only disk only costs the next launch time."""
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with partial.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def trim(directory: Path, suffix: str, limit: int) -> None:
    """Delete the least recently used entries until they fit in `limit` bytes, and what killed writers left."""
    with contextlib.suppress(OSError):
        for path in directory.glob("*.partial"):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
        for path in sorted(directory.glob(f"*{suffix}"), key=lambda path: -path.stat().st_mtime):
            limit -= path.stat().st_size
            if limit < 0:
                path.unlink()
