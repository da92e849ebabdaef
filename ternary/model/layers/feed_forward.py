"""The gated feed-forward layer."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ternary.kernels import memory
from ternary.kernels.linear import Product
from ternary.kernels.lines import Skips
from ternary.kernels.program import Program
from ternary.kernels.records import Combine
from ternary.model.layers.base import BlockWeights, Layer, Limits, Shapes
from ternary.model.layers.branch import Branch


@dataclass(frozen=True, eq=False)
class FeedForward(Layer):
    width: int  # D
    units: int  # F
    gate: Combine
    branch: Branch

    kind: ClassVar = "feed-forward"

    def matrices(self) -> Shapes:
        widening = (self.units, self.width)
        return {"ffn_gate": widening, "ffn_up": widening, "ffn_down": (self.width, self.units)}

    def skips(self, matrix: str) -> Skips | None:
        """ReLU² is exactly zero for half of the units, and more of them round to zero."""
        lines: dict[str, Skips] = {"ffn_up": "rows", "ffn_down": "columns"}
        return lines.get(matrix) if self.gate == Combine.RELU2_GATE else None

    def parameters(self) -> Shapes:
        return self.branch.parameters(self.matrices(), {})

    def workspace(self, count: int, limits: Limits) -> np.ndarray:
        return memory.rows(limits.tokens, self.units)

    def record(self, program: Program, x: np.ndarray, weights: BlockWeights, work: np.ndarray, index: int) -> None:
        gate, up = Product(weights.matrix("ffn_gate"), work), Product(weights.matrix("ffn_up"), work, self.gate)
        # units [F] = activation(gate · rms(x)) * (up · rms(x))
        self.branch.read(program, x, weights, {"ffn_gate": gate, "ffn_up": up})
        # x [D] += down · units
        self.branch.add(program, work, weights, "ffn_down", x)
