"""One open file, read by position. Touching a map of a file that has shrunk kills the process, so only `view` maps."""

import contextlib
import io
import mmap
import os
import stat
import threading
import weakref
from pathlib import Path

import numpy as np

from ggufio.errors import GGUFError

# macOS and Windows refuse to read 2 GiB in one call.
_LARGEST_READ = 1 << 30
_LARGEST_COPY = 1 << 20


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
            self._file = io.FileIO(path)
            weakref.finalize(self, self._file.close)
            self.fileno = self._file.fileno()
            self._stamp = self._current_stamp()
        except FileNotFoundError:
            raise GGUFError(f"{path}: no such file") from None
        except (OSError, ValueError) as error:
            raise GGUFError(f"cannot open {path}: {getattr(error, 'strerror', None) or error}") from None
        self.size = self._stamp[0]
        self._map: weakref.ref[mmap.mmap] | None = None  # it lasts only as long as its views
        self._kept_views: list[np.ndarray] = []
        # Only Windows reads through the file's position. Elsewhere a fork could copy a lock while it is held.
        self._position_lock = contextlib.nullcontext() if hasattr(os, "pread") else threading.Lock()

    def view(self, offset: int, size: int) -> np.ndarray:
        self._check_open()
        if self._current_stamp()[0] < self.size:
            raise self._truncated()
        mapping = self._map() if self._map else None
        if mapping is None:
            try:
                with self._position_lock:  # on Windows, mapping moves the position
                    mapping = mmap.mmap(self.fileno, self.size, access=mmap.ACCESS_READ)
            except OSError as error:
                raise GGUFError(f"cannot map {self.path}: {error.strerror}") from None
            self._map = weakref.ref(mapping)
        return np.frombuffer(mapping, np.uint8, size, offset)

    def keep_mapped(self, offset: int, size: int) -> int:
        self._kept_views.append(self.view(offset, size))
        return self._kept_views[-1].ctypes.data

    def read(self, offset: int, size: int) -> np.ndarray:
        """Unlike a view, a copy leaves none of the file's pages in this process's resident memory."""
        out = np.empty(size, np.uint8)
        self.read_into(out.data, offset)
        return out

    def read_into(self, out: memoryview, offset: int) -> None:
        self._check_open()
        done = 0
        while done < len(out):
            try:
                count = self._read_some(out[done : done + _LARGEST_READ], offset + done)
            except OSError as error:
                raise GGUFError(f"cannot read {self.path}: {error.strerror}") from None
            if not count:
                raise self._truncated()
            done += count

    def _read_some(self, out: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fileno, [out], offset)
        if hasattr(os, "pread"):  # Pythons built for macOS 10, where a forked child would share our position
            data = os.pread(self.fileno, min(len(out), _LARGEST_COPY), offset)
            out[: len(data)] = data
            return len(data)
        with self._position_lock:
            self._file.seek(offset)
            return self._file.readinto(out)

    def _truncated(self) -> GGUFError:
        return GGUFError(f"{self.path} was truncated while it was open")

    def check_unchanged(self) -> None:
        self._check_open()
        if self._current_stamp() != self._stamp:
            raise GGUFError(f"{self.path} was changed while it was open, so it has to be loaded again")

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fileno)
        return status.st_size, status.st_mtime_ns

    def close(self) -> None:
        self._kept_views.clear()
        self._file.close()

    def _check_open(self) -> None:
        if self._file.closed:
            raise GGUFError(f"{self.path} is closed")
