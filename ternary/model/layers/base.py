"""What every kind of layer provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ternary.kernels.layout import Matrix
from ternary.kernels.linear import Norm
from ternary.kernels.lines import Skips
from ternary.kernels.program import Program

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class BlockWeights:
    """One block's tensors, by their names without `blk.N.`."""

    prefix: str
    matrices: Mapping[str, Matrix]
    parameters: Mapping[str, np.ndarray]
    epsilon: float

    def matrix(self, name: str) -> Matrix:
        return self.matrices[f"{self.prefix}{name}.weight"]

    def parameter(self, name: str) -> np.ndarray:
        return self.parameters[self.prefix + name]

    def norm(self, name: str | None) -> Norm | None:
        """None if the architecture has no such norm."""
        weight = self.parameters.get(f"{self.prefix}{name}.weight")
        return None if weight is None else Norm(weight, self.epsilon)


class Limits(NamedTuple):
    tokens: int  # in a pass
    context: int
    threads: int


class Memory(ABC):
    """What the layers of one description remember of one sequence."""

    def resumable(self, length: int) -> int:
        """The most tokens, up to `length`, after which it can go on."""
        return length

    @abstractmethod
    def resume(self, source: Self, length: int) -> None:
        """Become what `source`, which may be this one, was after `length` tokens. That must be resumable."""


class Extension(NamedTuple):
    """One sequence's part of a pass."""

    memory: Any  # the layer's own kind
    position: int
    tokens: int
    guesses: int  # how many of the last tokens may be taken back before the next pass
    marks: Sequence[int]  # lengths to which the sequence is likely to be rewound later, likeliest first


class Tail(NamedTuple):
    """From this step on a layer remembers nothing more, so only the tokens whose output is wanted need go on."""

    step: int
    narrow: Callable[[Sequence[int], Sequence[int]], None]  # takes their rows, and their number in each sequence


class Layer(ABC):
    """Describes a layer that adds to the residual stream. Blocks that share a description share its buffers."""

    kind: ClassVar[str]
    merged: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # tensors that some files stack from several matrices' rows

    @abstractmethod
    def matrices(self) -> Shapes:
        """[rows, columns] or [experts, rows, columns], in the order that a pass reads them. Names lack `.weight`."""

    def share_read(self, matrix: str) -> float:
        """How much of a matrix one token needs."""
        return 1

    def skips(self, matrix: str) -> Skips | None:
        """Which lines of a matrix most tokens need few of."""
        return None

    @abstractmethod
    def parameters(self) -> Shapes:
        """Every other tensor."""

    @abstractmethod
    def workspace(self, count: int, limits: Limits) -> Any:
        """Buffers for `count` such layers, which the methods below get as `work`."""

    @abstractmethod
    def record(self, program: Program, x: np.ndarray, weights: BlockWeights, work: Any, index: int) -> Tail | None:
        """Add the steps of the `index`-th such layer. One that has a memory returns its tail."""

    def new_memory(self, work: Any, count: int) -> Memory | None:
        return None

    def new_passing_memory(self, work: Any, count: int) -> Memory | None:
        """For sequences that begin and end within one pass."""
        return self.new_memory(work, count)

    def memory_bytes(self, count: int, positions: int) -> int:
        """For one sequence."""
        return 0

    def checkpoint_bytes(self, count: int) -> int:
        """The most that copies of one sequence's memory may take."""
        return 0

    def plan(self, work: Any, extensions: Sequence[Extension]) -> None:
        """Before each pass, for a layer that has a memory."""
        raise NotImplementedError


Block = tuple[Layer, ...]
