"""The header of one GGUF file: its metadata and its table of tensors."""

import struct
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ggufio.errors import GGUFError, printable
from ggufio.source import Source
from ggufio.strings import StringArray, find_bounds
from ggufio.types import round_up

# Far above any real file: the largest vocabularies take about 16 MB and 800,000 strings.
MAX_HEADER_BYTES = 128 << 20
MAX_STRINGS = 4_000_000
MAX_ENTRIES = 20_000  # of keys, of tensors, and of arrays
MAX_NESTING = 8
MAX_DIMENSIONS = 4
DEFAULT_ALIGNMENT = 32
_READ_AHEAD = 1 << 16


class ValueType(IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


# A value's type, followed by its items' type if it is an array.
ValueTypes = tuple[ValueType, ...]
_FORMATS = {kind: "<" + code for kind, code in zip(ValueType, "BbHhIif?  Qqd", strict=True) if code != " "}


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy's order
    type_id: int
    offset: int  # from the start of the file


@dataclass
class Header:
    metadata: dict[str, Any] = field(default_factory=dict)
    value_types: dict[str, ValueTypes] = field(default_factory=dict)
    entries: list[TensorEntry] = field(default_factory=list)
    alignment: int = DEFAULT_ALIGNMENT


def read_header(source: Source) -> Header:
    _check_magic(source)
    cursor = _Cursor(source)
    version = cursor.number("<I")
    if version not in (2, 3):
        big_endian = version in (2 << 24, 3 << 24)
        raise cursor.error(f"{'big-endian GGUF' if big_endian else f'GGUF version {version}'} is not supported")
    tensor_count = cursor.count("tensors", MAX_ENTRIES)
    header = Header()
    for _ in range(cursor.count("metadata keys", MAX_ENTRIES)):
        cursor.place = "the metadata"
        key = cursor.string()
        cursor.place = f"metadata key {printable(key)}"
        if key in header.metadata:
            raise cursor.error(f"{cursor.place} appears twice")
        header.metadata[key], header.value_types[key] = cursor.value(cursor.value_type())

    alignment = header.alignment = header.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise cursor.error("general.alignment is not a power of two")
    cursor.place = "the table of tensors"
    entries = [cursor.tensor_entry(alignment) for _ in range(tensor_count)]
    data_start = round_up(cursor.position, alignment)
    header.entries = [entry._replace(offset=entry.offset + data_start) for entry in entries]
    return header


def _check_magic(source: Source) -> None:
    start = source.read(0, min(256, source.size)).tobytes()
    if start.startswith(b"GGUF"):
        return
    if b"GGUF".startswith(start):
        cause = "is truncated: it ends inside the header"
    elif start.startswith(b"version https://git-lfs"):
        cause = "is a Git LFS pointer, not the model: fetch the file with `git lfs pull`"
    elif b"<!doctype html" in start.lower() or b"<html" in start.lower():
        cause = "is an HTML page, not a model: the download failed, or its link was to a web page"
    elif start[8:10] == b'{"':
        cause = "is a safetensors checkpoint, not a GGUF file: convert its folder first"
    else:
        cause = f"is not a GGUF file: it starts with {start[:4]!r}"
    raise GGUFError(f"{source.path} {cause}")


class _Cursor:
    """Reads the header front to back, checking every length before it is used."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.position = len(b"GGUF")
        self.place = "the header"
        self.limit = min(source.size, MAX_HEADER_BYTES)
        self.strings_left = MAX_STRINGS
        self.arrays_left = MAX_ENTRIES
        self.buffer, self.buffer_start = b"", 0  # the part of the file that was read last

    def error(self, cause: str) -> GGUFError:
        return GGUFError(f"{self.source.path}: {cause}")

    def overrun(self) -> GGUFError:
        if self.limit < self.source.size:
            return self.error(f"corrupt: a length in {self.place} passes the header's limit of {self.limit >> 20} MiB")
        return self.error(f"truncated or corrupt: {self.place} runs past the end of the file")

    def peek(self, start: int, size: int) -> bytes:
        if not self.buffer_start <= start <= start + size <= self.buffer_start + len(self.buffer):
            end = min(start + max(size, _READ_AHEAD), self.limit)
            self.buffer, self.buffer_start = self.source.read(start, end - start).tobytes(), start
        return self.buffer[start - self.buffer_start : start - self.buffer_start + size]

    def take(self, size: int) -> bytes:
        if size > self.limit - self.position:
            raise self.overrun()
        self.position += size
        return self.peek(self.position - size, size)

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.number("<Q")
        if count > limit:
            raise self.error(f"corrupt: {self.place} claims {count:,} {what}, over the limit of {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.number("<Q")).decode(errors="replace")

    def value_type(self) -> ValueType:
        number = self.number("<I")
        if number >= len(ValueType):
            raise self.error(f"corrupt: {self.place} has the unknown value type {number}")
        return ValueType(number)

    def value(self, kind: ValueType, depth: int = 0) -> tuple[Any, ValueTypes]:
        if kind == ValueType.STRING:
            return self.string(), (kind,)
        if kind != ValueType.ARRAY:
            return self.number(_FORMATS[kind]), (kind,)
        self.arrays_left -= 1
        if depth >= MAX_NESTING:
            raise self.error(f"corrupt: {self.place} nests arrays more than {MAX_NESTING} deep")
        if self.arrays_left < 0:
            raise self.error(f"corrupt: the metadata holds more than {MAX_ENTRIES:,} arrays")
        item = self.value_type()
        if item == ValueType.STRING:
            return self.strings(), (kind, item)
        if item == ValueType.ARRAY:
            return [self.value(item, depth + 1)[0] for _ in range(self.count("arrays", MAX_ENTRIES))], (kind, item)
        dtype = np.dtype(_FORMATS[item])
        return np.frombuffer(self.take(self.number("<Q") * dtype.itemsize), dtype), (kind, item)

    def strings(self) -> StringArray:
        count = self.count("strings", self.strings_left)
        self.strings_left -= count
        bounds = find_bounds(self.peek, self.position, count, self.limit)
        if bounds is None:
            raise self.overrun()
        bounds -= self.position
        return StringArray(self.take(int(bounds[-1])), bounds)

    def tensor_entry(self, alignment: int) -> TensorEntry:
        name = self.string()
        if not name.isprintable() or not 0 < len(name) <= 512:
            raise self.error(f"corrupt: '{printable(name)}' is not a tensor name")
        rank = self.number("<I")
        if rank > MAX_DIMENSIONS:
            raise self.error(f"corrupt: tensor {name} claims {rank:,} dimensions")
        shape = tuple(reversed([self.number("<Q") for _ in range(rank)])) or (1,)
        if not all(0 < size < 1 << 40 for size in shape):
            raise self.error(f"corrupt: tensor {name} has the impossible shape {shape}")
        type_id, offset = self.number("<I"), self.number("<Q")
        if offset % alignment:
            raise self.error(f"corrupt: the offset of tensor {name} is not a multiple of {alignment}")
        return TensorEntry(name, shape, type_id, offset)
