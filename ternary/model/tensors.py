"""Which of a file's tensors holds each matrix of the graph. A tensor that is missing, spare or misshapen is refused."""

import math
from dataclasses import dataclass

import numpy as np

from ggufio import Codes, GGUFFile, Tensor
from ggufio.types import round_up
from ternary.errors import TernaryError
from ternary.kernels.experts import STACK_ROWS
from ternary.kernels.layout import Rotation
from ternary.kernels.lines import Skips
from ternary.model.config import Config
from ternary.model.layers.base import Shapes
from ternary.model.names import EMBEDDING, HEAD
from ternary.model.rope import ROPE_TENSORS


@dataclass(frozen=True)
class StoredMatrix:
    """The rows of a tensor, some of those of a merged one, or a stack of experts as one tall matrix."""

    name: str  # in the graph
    tensor: Tensor
    first: int
    shape: tuple[int, ...]
    scale: Tensor | None  # multiplies its output
    rotation: Rotation | None  # of its input
    share: float = 1  # how much of it one token needs
    skips: Skips | None = None

    def codes(self, start: int, stop: int) -> Codes:
        if self.shape[0] <= self._tensor_rows:
            return self.tensor.codes(self.first + start, self.first + stop)
        # The rows that pad an expert repeat its last one.
        experts, rows, _ = self.tensor.shape
        expert, row = np.divmod(np.arange(start, stop), self.shape[0] // experts)
        wanted = expert * rows + np.minimum(row, rows - 1)
        (codes, scales, mins), picks = self.tensor.codes(wanted[0], wanted[-1] + 1), wanted - wanted[0]
        return Codes(codes[picks], scales[picks], None if mins is None else mins[picks])

    def floats(self, start: int, stop: int) -> np.ndarray:
        return self.tensor.floats(self.first + start, self.first + stop)

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes * self.shape[0] // self._tensor_rows

    @property
    def _tensor_rows(self) -> int:
        return math.prod(self.tensor.shape[:-1])


def find_matrices(file: GGUFFile, config: Config) -> list[StoredMatrix]:
    """In the order that a pass reads them, so the head is last. An embedding model has none."""
    table = (config.vocabulary, config.width)
    needed: Shapes = {EMBEDDING: table}
    # The matrix, its tensor, its first row, its shape, and what a token reads of it.
    places: list[tuple[str, str, int, tuple[int, ...], float, Skips | None]] = []
    for prefix, layer in config.layers():
        holders = {
            part: merged
            for merged, parts in layer.merged.items()
            for part in parts
            if f"{prefix}{merged}.weight" in file.tensors
        }
        for name, shape in layer.matrices().items():
            holder = f"{prefix}{holders.get(name, name)}.weight"
            first = needed.get(holder, (0,))[0]
            needed[holder] = (first + shape[0], *shape[1:])
            places.append((f"{prefix}{name}.weight", holder, first, shape, layer.share_read(name), layer.skips(name)))
    scales: Shapes = {_scale_name(name): (1,) for name in (*needed, HEAD) if name != EMBEDDING}
    _check_tensors(file, config, needed | config.parameter_shapes(), scales | {HEAD: table})
    if config.generates:
        places.append((HEAD, HEAD if HEAD in file.tensors else EMBEDDING, 0, table, 1, None))
    return [
        StoredMatrix(
            name,
            file.tensors[holder],
            first,
            _as_matrix(shape, file.tensors[holder]),
            file.tensors.get(_scale_name(HEAD if name == HEAD else holder)),
            config.rotations.get(holder),
            share,
            skips,
        )
        for name, holder, first, shape, share, skips in places
    ]


def _as_matrix(shape: tuple[int, ...], tensor: Tensor) -> tuple[int, ...]:
    if len(shape) == 2:
        return shape
    experts, rows, columns = shape
    return experts * (round_up(rows, STACK_ROWS) if tensor.type.levels else rows), columns


def _scale_name(matrix: str) -> str:
    return matrix.removesuffix("weight") + "scale"


def _check_tensors(file: GGUFFile, config: Config, needed: Shapes, optional: Shapes) -> None:
    known = needed | optional
    for name, tensor in file.tensors.items():
        if name in ROPE_TENSORS or name.startswith(config.draft_prefixes):
            continue
        if name not in known:
            raise TernaryError(f"the {config.name} graph does not use the file's tensor {name!r}")
        if tensor.problem:
            raise TernaryError(tensor.problem)
        if tensor.shape != known[name]:
            raise TernaryError(f"tensor {name} has shape {tensor.shape}, but the metadata implies {known[name]}")
    if missing := next((name for name in needed if name not in file.tensors), None):
        raise TernaryError(f"the file lacks the tensor {missing}")
