"""The tensors of a checkpoint's safetensors files, read a range of rows at a time."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from safetensors import SafetensorError, safe_open

from ternary.convert.settings import Settings, check_downloaded
from ternary.errors import TernaryError

FLOAT_TYPES = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]

    def rows(self, start: int, stop: int) -> np.ndarray:
        """A vector or a scalar is one row."""
        # Opened anew each time: pages of the map that were read would count as resident until it is closed.
        with _open(self.path) as file:
            return file.get_slice(self.name)[start:stop] if len(self.shape) >= 2 else file.get_tensor(self.name)

    def floats(self, start: int, stop: int) -> np.ndarray:
        if self.dtype not in FLOAT_TYPES:
            raise TernaryError(f"{self.name} has the unsupported type {self.dtype}")
        return self.rows(start, stop).astype(np.float32, copy=False)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors = {}
    for path in _shard_paths(folder):
        if not path.is_file():
            raise TernaryError(f"a shard of the checkpoint is missing: {path}")
        check_downloaded(path)
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                if name in tensors:
                    raise TernaryError(f"tensor {name!r} is in two shards of {folder}")
                stored = file.get_slice(name)
                tensors[name] = StoredTensor(name, path, stored.get_dtype(), tuple(stored.get_shape()))
    return tensors


def _shard_paths(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = Settings.load(folder / "model.safetensors.index.json")
    names = {str(name) for name in index.get("weight_map", dict, {}).values()}
    if any(Path(name).name != name for name in names):
        raise TernaryError(f"{index.name} names a shard outside its folder")
    paths = [folder / name for name in names] or list(folder.glob("*.safetensors"))
    if not paths:
        hint = ": PyTorch's .bin files are not read, so save it as safetensors" if any(folder.glob("*.bin")) else ""
        raise TernaryError(f"{folder} has no safetensors files{hint}")
    return sorted(paths)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise TernaryError(f"{path} is truncated or corrupt: {' '.join(str(error).split())[:200]}") from None
