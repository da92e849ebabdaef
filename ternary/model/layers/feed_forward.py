"""The gated feed-forward layer."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ternary.kernels import memory
from ternary.kernels.linear import Product, linear
from ternary.kernels.program import Program
from ternary.kernels.records import Combine
from ternary.model.layers.base import BlockWeights, Layer, Limits, Shapes


@dataclass(frozen=True, eq=False)
class FeedForward(Layer):
    width: int  # D
    units: int  # F
    gate: Combine
    norm_name: str = "ffn_norm"
    sub_norm: bool = False  # BitNet's, before the last matrix

    kind: ClassVar = "feed-forward"

    def matrices(self) -> Shapes:
        widening = (self.units, self.width)
        return {"ffn_gate": widening, "ffn_up": widening, "ffn_down": (self.width, self.units)}

    def parameters(self) -> Shapes:
        sub_norm: Shapes = {"ffn_sub_norm.weight": (self.units,)} if self.sub_norm else {}
        return {f"{self.norm_name}.weight": (self.width,), **sub_norm}

    def workspace(self, count: int, limits: Limits) -> np.ndarray:
        return memory.rows(limits.tokens, self.units)

    def record(self, program: Program, x: np.ndarray, weights: BlockWeights, work: np.ndarray, index: int) -> None:
        gate, up, down = map(weights.matrix, self.matrices())
        # units [F] = activation(gate · rms(x)) * (up · rms(x))
        linear(program, x, [Product(gate, work), Product(up, work, self.gate)], weights.norm(self.norm_name))
        # x [D] += down · units
        linear(program, work, [Product(down, x, Combine.ADD)], weights.norm("ffn_sub_norm"))
