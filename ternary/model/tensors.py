"""Which of a file's tensors holds each matrix of the graph. A tensor that is missing, spare or misshapen is refused."""

from dataclasses import dataclass

import numpy as np

from ggufio import Codes, GGUFFile, Tensor
from ternary.errors import TernaryError
from ternary.kernels.layout import Rotation
from ternary.model.config import EMBEDDING, HEAD, Config
from ternary.model.layers.base import Shapes
from ternary.model.rope import ROPE_FACTORS


@dataclass(frozen=True)
class StoredMatrix:
    """The rows of a tensor, or some of those of a merged one."""

    name: str  # in the graph
    tensor: Tensor
    first: int
    shape: tuple[int, ...]
    scale: Tensor | None  # multiplies its output
    rotation: Rotation | None  # of its input

    def codes(self, start: int, stop: int) -> Codes:
        return self.tensor.codes(self.first + start, self.first + stop)

    def floats(self, start: int, stop: int) -> np.ndarray:
        return self.tensor.floats(self.first + start, self.first + stop)

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes * self.shape[0] // self.tensor.shape[0]


def find_matrices(file: GGUFFile, config: Config) -> list[StoredMatrix]:
    """In the order that a pass reads them, so the head is last."""
    table = (config.vocabulary, config.width)
    needed: Shapes = {EMBEDDING: table}
    places: list[tuple[str, str, int, tuple[int, ...]]] = []  # the matrix, its tensor, its first row, its shape
    for prefix, layer in config.layers():
        holders = {
            part: merged
            for merged, parts in layer.merged.items()
            for part in parts
            if f"{prefix}{merged}.weight" in file.tensors
        }
        for name, (rows, columns) in layer.matrices().items():
            holder = f"{prefix}{holders.get(name, name)}.weight"
            first = needed.get(holder, (0,))[0]
            needed[holder] = (first + rows, columns)
            places.append((f"{prefix}{name}.weight", holder, first, (rows, columns)))
    scales: Shapes = {_scale_name(name): (1,) for name in (*needed, HEAD) if name != EMBEDDING}
    _check_tensors(file, config, needed | config.parameter_shapes(), scales | {HEAD: table})
    found = [
        StoredMatrix(
            name,
            file.tensors[holder],
            first,
            shape,
            file.tensors.get(_scale_name(holder)),
            config.rotations.get(holder),
        )
        for name, holder, first, shape in places
    ]
    head = file.tensors[HEAD if HEAD in file.tensors else EMBEDDING]
    return [
        *found,
        StoredMatrix(HEAD, head, 0, table, file.tensors.get(_scale_name(HEAD)), config.rotations.get(head.name)),
    ]


def _scale_name(matrix: str) -> str:
    return matrix.removesuffix("weight") + "scale"


def _check_tensors(file: GGUFFile, config: Config, needed: Shapes, optional: Shapes) -> None:
    known = needed | optional
    for name, tensor in file.tensors.items():
        if name == ROPE_FACTORS or name.startswith(config.draft_prefixes):
            continue
        if name not in known:
            raise TernaryError(f"the {config.name} graph does not use the file's tensor {name!r}")
        if tensor.problem:
            raise TernaryError(tensor.problem)
        if tensor.shape != known[name]:
            raise TernaryError(f"tensor {name} has shape {tensor.shape}, but the metadata implies {known[name]}")
    if missing := next((name for name in needed if name not in file.tensors), None):
        raise TernaryError(f"the file lacks the tensor {missing}")
