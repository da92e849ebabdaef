"""The user's cache folder, which holds compiled kernels and repacked weights. Everything in it can be rebuilt."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

_ABANDONED_SECONDS = 3600
_PARTIAL = ".ternary-partial"
_KEYED = re.compile(r"(.+-)?[0-9a-f]{32}")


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
    """Write a file that appears whole or not at all. A full or read-only disk only costs the next launch time.

    It does not wait for the disk: readers verify checksums, so what a power cut leaves is only rebuilt.
    """
    partial = path.with_name(f"{uuid.uuid4().hex}{_PARTIAL}")
    try:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with partial.open("wb") as file:
                file.writelines(pieces)
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def starts_with_its_digest(path: Path) -> bool:
    """Whether the file starts with the SHA-256 of the rest of it, as a kernel's does."""
    with path.open("rb") as file:
        return file.read(32) == hashlib.file_digest(file, "sha256").digest()


def trim(directory: Path, suffix: str, limit: int, is_ours: Callable[[Path], bool] = starts_with_its_digest) -> None:
    """Delete the least recently used entries until they fit in `limit` bytes, and what killed writers left.

    The folder may hold the user's files too. Ours have a name that ends in 32 hex digits, and content to prove it.
    """
    for path, status in _files(directory, _PARTIAL):
        if time.time() - status.st_mtime > _ABANDONED_SECONDS:
            with contextlib.suppress(OSError):
                path.unlink()
    entries = _files(directory, suffix)
    if sum(status.st_size for _, status in entries) <= limit:
        return
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime):
        with contextlib.suppress(OSError):  # another process has deleted it or, on Windows, is reading it
            if is_ours(path):
                limit -= status.st_size
                if limit < 0:
                    path.unlink()


def _files(directory: Path, suffix: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    with contextlib.suppress(OSError):  # the next trim will see the rest
        for path in directory.glob(f"*{suffix}"):
            if _KEYED.fullmatch(path.stem) and stat.S_ISREG((status := path.lstat()).st_mode):
                found.append((path, status))
    return found
