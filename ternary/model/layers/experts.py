"""A mixture of experts: feed-forward layers, of which a router chooses a few for each token."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ternary.kernels.experts import ExpertKernels, ExpertShape
from ternary.kernels.linear import Norm, Product, linear, normalize
from ternary.kernels.program import Program
from ternary.model.layers.base import BlockWeights, Layer, Limits, Shapes

ROUTER = "ffn_gate_inp"


@dataclass(frozen=True, eq=False)
class Experts(Layer):
    width: int  # D
    shape: ExpertShape  # E experts of F units

    kind: ClassVar = "experts"

    def matrices(self) -> Shapes:
        experts, units = self.shape.experts, self.shape.units
        return {
            ROUTER: (experts, self.width),
            "ffn_gate_exps": (experts, units, self.width),
            "ffn_up_exps": (experts, units, self.width),
            "ffn_down_exps": (experts, self.width, units),
        }

    def share_read(self, matrix: str) -> float:
        return 1 if matrix == ROUTER else self.shape.used / self.shape.experts

    def parameters(self) -> Shapes:
        return {"ffn_norm.weight": (self.width,)}

    def workspace(self, count: int, limits: Limits) -> ExpertKernels:
        return ExpertKernels(self.width, self.shape, limits.tokens, limits.threads)

    def record(self, program: Program, x: np.ndarray, weights: BlockWeights, work: ExpertKernels, index: int) -> None:
        router, gate, up, down = map(weights.matrix, self.matrices())
        # scores [E] = router · rms(x)
        normalize(program, x, Norm(weights.parameter("ffn_norm.weight"), weights.epsilon), work.input)
        linear(program, work.input, [Product(router, work.scores)])
        # For the best few, units [F] = SiLU(gate · rms(x)) * (up · rms(x)), both within the limit
        # x [D] += the sum of softmax(their scores) * (down · units)
        work.record(program, gate, up, down, x)
