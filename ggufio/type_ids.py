"""Which type a tensor's id stands for. Forks share ids, so the bytes up to the next tensor have to agree."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ggufio.errors import GGUFError
from ggufio.header import Header, TensorEntry
from ggufio.source import Source
from ggufio.types import FIRST_DOUBTFUL_ID, READINGS, TensorType, round_up

# Bytes after a last tensor that still pass for padding when no other tensor shows what its id means.
_MOST_PADDING = 1 << 16


class _Slot(NamedTuple):
    """The bytes from a tensor's start to the next tensor, or to the end of the file."""

    source: Source
    entry: TensorEntry
    after: TensorEntry | None
    span: int
    sizes: dict[TensorType, int]  # of each reading of the id that can have this shape
    exact: list[TensorType]  # those that fill the span


def settle_types(
    parts: list[tuple[Source, Header]],
) -> Iterator[tuple[Source, TensorEntry, TensorType, int, str | None]]:
    """Each tensor with its type, its size and why it cannot be read, once it is known to lie within its own bytes."""
    slots = [*_slots(*part) for part in parts]
    meanings: dict[int, set[TensorType]] = defaultdict(set)
    for slot in slots:
        if slot.after and len(slot.exact) == 1:
            meanings[slot.entry.type_id].update(slot.exact)
    for slot in slots:
        source, entry, after, span, *_ = slot
        kind, nbytes, problem = _settle_type(slot, meanings[entry.type_id])
        if after and (nbytes > span or span == 0):
            raise GGUFError(f"{source.path}: corrupt: tensor {entry.name} overlaps {after.name}")
        if nbytes > span:
            raise GGUFError(f"{source.path}: truncated or corrupt: tensor {entry.name} runs past the end of the file")
        yield source, entry, kind, nbytes, problem


def _slots(source: Source, header: Header) -> Iterator[_Slot]:
    ordered = sorted(header.entries, key=lambda entry: entry.offset)
    following = dict(zip(map(id, ordered), ordered[1:], strict=False))
    if ordered and ordered[-1].offset >= source.size:
        first = next(entry for entry in ordered if entry.offset >= source.size)
        raise GGUFError(f"{source.path}: truncated or corrupt: tensor {first.name} starts past the end of the file")
    for entry in header.entries:
        after = following.get(id(entry))
        span = (after.offset if after else source.size) - entry.offset
        rows, columns = math.prod(entry.shape[:-1]), entry.shape[-1]
        sizes = {kind: size for kind in READINGS.get(entry.type_id, []) if (size := kind.nbytes(rows, columns))}
        exact = [kind for kind, size in sizes.items() if size <= span <= round_up(size, header.alignment)]
        yield _Slot(source, entry, after, span, sizes, exact)


def _settle_type(slot: _Slot, meanings: set[TensorType]) -> tuple[TensorType, int, str | None]:
    """`meanings` are the types that the id is known to stand for elsewhere in the file."""
    _, entry, after, span, sizes, _ = slot
    unknown = TensorType(f"type {entry.type_id}", entry.type_id, supported=False)
    readings = READINGS.get(entry.type_id)
    if not readings:
        return unknown, span, f"its type id {entry.type_id} is unknown"
    names = " or ".join(kind.name for kind in readings)
    if not sizes and not any(kind.supported for kind in readings):
        return readings[0], span, f"its type {names} is not supported"
    if not sizes:
        return unknown, span, f"its shape {entry.shape} does not fill whole blocks of {names}"
    fitting = _fitting(slot, meanings) if entry.type_id >= FIRST_DOUBTFUL_ID else list(sizes)
    if len(fitting) > 1:
        names = " and ".join(kind.name for kind in fitting)
        return unknown, span, f"its type id {entry.type_id} is ambiguous: {names} fit its {span:,} bytes alike"
    if not fitting:
        # Too few bytes for any reading is damage, and so is an end of file before the longest one.
        needed = min(sizes.values()) if after else max(sizes.values())
        return unknown, max(span, needed), f"its {span:,} bytes do not fit type id {entry.type_id} ({names})"
    (kind,) = fitting
    return kind, sizes[kind], None if kind.supported else f"its type {kind.name} is not supported"


def _fitting(slot: _Slot, meanings: set[TensorType]) -> list[TensorType]:
    fitting = [kind for kind in slot.exact if kind in meanings] or slot.exact
    if slot.after:
        return fitting
    # Spare bytes may follow the last tensor, so its span only sets a limit.
    spare = {kind: slot.span - size for kind, size in slot.sizes.items() if size <= slot.span}
    if meanings.isdisjoint(fitting):
        fitting = fitting + [kind for kind in spare if meanings == {kind}]
    if not fitting and len(READINGS[slot.entry.type_id]) == 1:
        return [kind for kind in spare if spare[kind] <= _MOST_PADDING]
    return fitting
