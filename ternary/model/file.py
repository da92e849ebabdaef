"""Opening a model's file, as the user asks for it to be read."""

import os
from collections.abc import Collection
from pathlib import Path

from ggufio import GGUFFile
from ternary.errors import TernaryError


def open_model(
    path: Path,
    kernel_config: str | os.PathLike[str] | None = None,
    i2s_layout: str | None = None,
    ignore_keys: Collection[str] = (),
) -> GGUFFile:
    """The file behaves as if its metadata lacked `ignore_keys`."""
    if not isinstance(ignore_keys, list | tuple | set) or not all(isinstance(key, str) for key in ignore_keys):
        raise TernaryError("ignore_keys must be a list of metadata keys")
    file = GGUFFile(path, kernel_config=kernel_config, i2s_layout=i2s_layout or "x86")
    for key in ignore_keys:
        file.metadata.pop(key, None)
    return file
