"""One open file, read through a memory map or by position."""

import contextlib
import mmap
import os
import stat
import weakref
from pathlib import Path

import numpy as np

from ggufio.errors import GGUFError

# Linux and macOS read less than 2 GiB in one call.
_LARGEST_READ = 1 << 30


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            status = path.stat()
            if stat.S_ISDIR(status.st_mode):
                hint = ": it holds a checkpoint, which has to be converted" * (path / "config.json").exists()
                raise GGUFError(f"{path} is a folder, not a GGUF file{hint}")
            if not stat.S_ISREG(status.st_mode):
                raise GGUFError(f"{path} is not a regular file")
            if status.st_size == 0:
                raise GGUFError(f"{path} is empty")
            self.fileno = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            self._close_descriptor = weakref.finalize(self, os.close, self.fileno)
            self._stamp = self._current_stamp()
            self.map = mmap.mmap(self.fileno, 0, access=mmap.ACCESS_READ)
        except FileNotFoundError:
            raise GGUFError(f"{path}: no such file") from None
        except (OSError, ValueError) as error:
            raise GGUFError(f"cannot open {path}: {getattr(error, 'strerror', None) or error}") from None
        self.size = len(self.map)

    def view(self, offset: int, size: int) -> np.ndarray:
        self._check_open()
        return np.frombuffer(self.map, np.uint8, size, offset)

    def read(self, offset: int, size: int) -> np.ndarray:
        """Read-only bytes. Unlike a view, they leave none of the file's pages in this process's resident memory."""
        if size > _LARGEST_READ or not hasattr(os, "pread"):
            return self.view(offset, size)
        self._check_open()
        try:
            data = os.pread(self.fileno, size, offset)
        except OSError as error:
            raise GGUFError(f"cannot read {self.path}: {error.strerror}") from None
        if len(data) != size:
            raise GGUFError(f"{self.path} was truncated while it was open")
        return np.frombuffer(data, np.uint8)

    def check_unchanged(self) -> None:
        self._check_open()
        if self._current_stamp() != self._stamp:
            raise GGUFError(f"{self.path} was changed while it was open, so it has to be loaded again")

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fileno)
        return status.st_size, status.st_mtime_ns

    def close(self) -> None:
        self._close_descriptor()
        with contextlib.suppress(BufferError):  # views that are still in use keep the map until they go
            self.map.close()

    def _check_open(self) -> None:
        if not self._close_descriptor.alive:
            raise GGUFError(f"{self.path} is closed")
