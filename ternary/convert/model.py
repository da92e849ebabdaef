"""What conversion needs to know of a model, whichever kind of file it comes from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ggufio import Tensor
from ggufio.header import ValueTypes

# Weights converted in one step: memory stays small whatever the model's size, and temporaries stay in cache.
_PIECE = 1 << 19

# Rows start to stop, as float32 [rows, K].
ReadRows = Callable[[int, int], np.ndarray]


@dataclass(frozen=True)
class SourceTensor:
    name: str  # as in GGUF
    shape: tuple[int, ...]
    read: ReadRows
    rows_together: int = 1  # ranges should start and stop at multiples of this
    stored: Tensor | None = None  # the tensor of a GGUF source, whose bytes may be worth keeping
    is_draft: bool = False  # part of a draft (MTP) block, which need not be ternary when the model is


@dataclass
class SourceModel:
    metadata: dict[str, Any]
    weights: list[SourceTensor]
    value_types: dict[str, ValueTypes] = field(default_factory=dict)


def row_ranges(shape: tuple[int, ...], multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Ranges of rows that cover a matrix; a vector is one row."""
    rows = shape[0] if len(shape) == 2 else 1
    step = max(1, _PIECE // shape[-1] // multiple) * multiple
    return ((start, min(start + step, rows)) for start in range(0, rows, step))
