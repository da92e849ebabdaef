"""How a layer leaves the residual stream and rejoins it: the norms around its matrices, and a scale."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ternary.kernels.linear import Product, linear, normalize, scaled, scratch_rows
from ternary.kernels.program import Program
from ternary.kernels.records import Combine
from ternary.model.layers.base import BlockWeights, Shapes


@dataclass(frozen=True)
class Branch:
    """Norms and matrices go by the names of their tensors."""

    norm: str  # on the stream
    matrix_norms: Mapping[str, str] = field(default_factory=dict)  # by matrix, a further norm on its input
    post_norm: str | None = None  # on the last matrix's product
    scale: float = 1.0  # on that product, before any norm

    def parameters(self, matrices: Shapes, inner: Shapes) -> Shapes:
        """Its norms, around the layer's `inner` parameters. The last of `matrices` gives the layer's output."""
        stream = ([*matrices.values()][-1][0],)
        norms = {self.matrix_norms[name]: shape[1:] for name, shape in matrices.items() if name in self.matrix_norms}
        norms |= {self.post_norm: stream} if self.post_norm else {}
        return {f"{self.norm}.weight": stream} | inner | {f"{name}.weight": shape for name, shape in norms.items()}

    def read(self, program: Program, x: np.ndarray, weights: BlockWeights, products: Mapping[str, Product]) -> None:
        """Multiply the normalized stream by the layer's first matrices."""
        norm = weights.norm(self.norm)
        if self.matrix_norms.keys().isdisjoint(products):
            linear(program, x, [*products.values()], norm)
            return
        assert norm
        normalized = scratch_rows(program, x, "branch")
        normalize(program, x, norm, normalized)
        for name, product in products.items():
            linear(program, normalized, [product], weights.norm(self.matrix_norms.get(name)))

    def add(self, program: Program, source: np.ndarray, weights: BlockWeights, name: str, x: np.ndarray) -> None:
        """Multiply `source` by the layer's last matrix, and add that to the stream."""
        matrix, norm = scaled(weights.matrix(name), self.scale), weights.norm(self.matrix_norms.get(name))
        if post_norm := weights.norm(self.post_norm):
            product = scratch_rows(program, x, "branch")
            linear(program, source, [Product(matrix, product)], norm)
            normalize(program, product, post_norm, x, adds=True)
        else:
            linear(program, source, [Product(matrix, x, Combine.ADD)], norm)
