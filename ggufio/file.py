"""A GGUF model, in one file or several."""

import os
import re
from pathlib import Path
from typing import Any, Self

from ggufio.errors import GGUFError
from ggufio.header import Header, ValueTypes, read_header
from ggufio.source import Source
from ggufio.tensor import I2S_RUNS, Tensor
from ggufio.tile_sizes import TileFinder
from ggufio.type_ids import settle_types

_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def split_names(name: str) -> list[str]:
    """The names of all parts, given that of any one; just `name` if it is not named like a part."""
    match = _SPLIT_NAME.fullmatch(name)
    if not match or int(match[2]) == 0:
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[2]}{match[3]}" for number in range(1, int(match[2]) + 1)]


class GGUFFile:
    """Opening reads and checks the header; a tensor's bytes are read when they are asked for."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        kernel_config: str | os.PathLike[str] | None = None,
        i2s_layout: str = "x86",
    ) -> None:
        if i2s_layout not in I2S_RUNS:
            raise GGUFError(f"unknown I2_S layout {i2s_layout!r}: choose {' or '.join(I2S_RUNS)}")
        self.path, self.i2s_layout = Path(path), i2s_layout
        self.tensors: dict[str, Tensor] = {}
        self._sources: list[Source] = []
        try:
            parts = self._open_parts()
            tile_finder = TileFinder(self.path, None if kernel_config is None else Path(kernel_config))
            for source, entry, kind, nbytes, problem in settle_types(parts):
                if entry.name in self.tensors:
                    raise GGUFError(f"{source.path}: tensor {entry.name} appears twice")
                self.tensors[entry.name] = Tensor(source, entry, kind, nbytes, problem, tile_finder, i2s_layout)
        except BaseException:
            self.close()
            raise
        self.paths = [source.path for source, _ in parts]
        self.metadata: dict[str, Any] = parts[0][1].metadata
        self.value_types: dict[str, ValueTypes] = parts[0][1].value_types

    def check_unchanged(self) -> None:
        """Raises GGUFError if a part has been written to since it was opened. Renaming or deleting one is harmless."""
        for source in self._sources:
            source.check_unchanged()

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, path: Path) -> tuple[Source, Header]:
        source = Source(path)
        self._sources.append(source)
        return source, read_header(source)

    def _open_parts(self) -> list[tuple[Source, Header]]:
        given = self._open(self.path)
        count = _split_number(given, "split.count")
        if count <= 1:
            return [given]
        names = split_names(self.path.name)
        if len(names) != count:
            raise GGUFError(f"{self.path} is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf")
        parts = []
        for number, path in enumerate(self.path.with_name(name) for name in names):
            if not path.exists():
                raise GGUFError(f"part {number + 1} of {count} is missing: {path}")
            part = given if path == self.path else self._open(path)
            if (_split_number(part, "split.no"), _split_number(part, "split.count")) != (number, count):
                raise GGUFError(f"{path} is not part {number + 1} of {count}, as its name says")
            parts.append(part)
        found = sum(len(header.entries) for _, header in parts)
        if any(_split_number(part, "split.tensors.count", found) != found for part in parts):
            raise GGUFError(f"the parts of {self.path} do not belong together: they declare other than {found} tensors")
        return parts


def _split_number(part: tuple[Source, Header], key: str, default: int = 0) -> int:
    number = part[1].metadata.get(key, default)
    if type(number) is not int:
        raise GGUFError(f"{part[0].path}: {key} is not an integer")
    return number
