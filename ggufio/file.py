"""A GGUF model, in one file or several."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from ggufio.errors import GGUFError
from ggufio.header import Header, TensorEntry, ValueTypes, read_header
from ggufio.source import Source
from ggufio.tensor import I2S_RUNS, Tensor
from ggufio.tiles import TileFinder
from ggufio.types import FIRST_DOUBTFUL_ID, READINGS, TensorType, round_up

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
            for source, header in parts:
                for entry, kind, nbytes, problem in _settle_types(source, header):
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


def _settle_types(source: Source, header: Header) -> Iterator[tuple[TensorEntry, TensorType, int, str | None]]:
    """Each tensor with its type, its size and why it cannot be read, once it is known to lie within its own bytes."""
    ordered = sorted(header.entries, key=lambda entry: entry.offset)
    following = dict(zip(map(id, ordered), ordered[1:], strict=False))
    if ordered and ordered[-1].offset >= source.size:
        first = next(entry for entry in ordered if entry.offset >= source.size)
        raise GGUFError(f"{source.path}: truncated or corrupt: tensor {first.name} starts past the end of the file")
    for entry in header.entries:
        after = following.get(id(entry))
        span = (after.offset if after else source.size) - entry.offset
        kind, nbytes, problem = _settle_type(entry, span, header.alignment, is_last=after is None)
        if after and (nbytes > span or span == 0):
            raise GGUFError(f"{source.path}: corrupt: tensor {entry.name} overlaps {after.name}")
        if nbytes > span:
            raise GGUFError(f"{source.path}: truncated or corrupt: tensor {entry.name} runs past the end of the file")
        yield entry, kind, nbytes, problem


def _settle_type(entry: TensorEntry, span: int, alignment: int, is_last: bool) -> tuple[TensorType, int, str | None]:
    unknown = TensorType(f"type {entry.type_id}", entry.type_id, supported=False)
    readings = READINGS.get(entry.type_id)
    if not readings:
        return unknown, span, f"its type id {entry.type_id} is unknown"
    names = " or ".join(kind.name for kind in readings)
    rows, columns = math.prod(entry.shape[:-1]), entry.shape[-1]
    sizes = {kind: size for kind in readings if (size := kind.nbytes(rows, columns))}
    if not sizes and not any(kind.supported for kind in readings):
        return readings[0], span, f"its type {names} is not supported"
    if not sizes:
        return unknown, span, f"its shape {entry.shape} does not fill whole blocks of {names}"
    if entry.type_id >= FIRST_DOUBTFUL_ID:
        fitting = {kind: size for kind, size in sizes.items() if size <= span <= round_up(size, alignment)}
        if len(fitting) > 1:
            names = " and ".join(kind.name for kind in fitting)
            return unknown, span, f"its type id {entry.type_id} is ambiguous: {names} fit its {span:,} bytes alike"
        if not fitting:
            # Too few bytes for any reading is damage, and so is an end of file before the longest one.
            needed = max(sizes.values()) if is_last else min(sizes.values())
            return unknown, max(span, needed), f"its {span:,} bytes do not fit type id {entry.type_id} ({names})"
        sizes = fitting
    ((kind, size),) = sizes.items()
    return kind, size, None if kind.supported else f"its type {kind.name} is not supported"
