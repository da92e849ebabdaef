"""The gated delta layer (Gated DeltaNet), which keeps a matrix for each head in place of a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ternary.kernels.delta import DeltaKernels
from ternary.kernels.delta_layout import DeltaShape
from ternary.kernels.linear import Norm, Product, linear
from ternary.kernels.program import Program
from ternary.kernels.records import Combine
from ternary.model.layers.base import BlockWeights, Extension, Layer, Limits, Shapes, Tail
from ternary.model.layers.recurrent_state import Checkpoints, RecurrentState, checkpoint_limit


class DeltaWork(NamedTuple):
    kernels: DeltaKernels
    checkpoints: Checkpoints


@dataclass(frozen=True, eq=False)
class Delta(Layer):
    width: int  # D
    shape: DeltaShape  # G query and key heads and V value heads, of size d
    grouped_if_rotated: bool  # a rotated `ssm_out` takes the heads of one key head side by side

    kind: ClassVar = "delta"
    merged: ClassVar = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}

    def matrices(self) -> Shapes:
        shape, values = self.shape, self.shape.value_heads * self.shape.head_size
        return {
            "attn_qkv": (shape.heads * shape.head_size, self.width),
            "attn_gate": (values, self.width),
            "ssm_beta": (shape.value_heads, self.width),
            "ssm_alpha": (shape.value_heads, self.width),
            "ssm_out": (self.width, values),
        }

    def parameters(self) -> Shapes:
        shape = self.shape
        return {
            "attn_norm.weight": (self.width,),
            "ssm_conv1d.weight": (shape.heads * shape.head_size, shape.taps),
            "ssm_a": (shape.value_heads,),
            "ssm_dt.bias": (shape.value_heads,),
            "ssm_norm.weight": (shape.head_size,),
        }

    def workspace(self, count: int, limits: Limits) -> DeltaWork:
        kernels = DeltaKernels(self.shape, count, limits.tokens)
        return DeltaWork(kernels, Checkpoints(kernels.state_bytes))

    def record(self, program: Program, x: np.ndarray, weights: BlockWeights, work: DeltaWork, index: int) -> Tail:
        *inputs, output = map(weights.matrix, self.matrices())
        _, taps, a, bias, head_norm = map(weights.parameter, self.parameters())
        kernels = work.kernels
        # u [2G + V, d], z [V, d], beta [V] and alpha [V], from rms(x)
        buffers = (kernels.u, kernels.z, kernels.beta, kernels.alpha)
        linear(program, x, list(map(Product, inputs, buffers, strict=True)), weights.norm("attn_norm"))
        # q [G, d], k [G, d], v [V, d] = SiLU(taps · the last few u), with q and k of length 1
        # strength [V] = sigmoid(beta); decay [V] = exp(a * softplus(alpha + bias))
        kernels.record_convolve(program, index, taps, a, bias, weights.epsilon)
        # For value head j, with q and k from head j mod G:
        # S [d, d] = decay S + strength (v - decay S k) kᵀ; out [d] = rms(S q / sqrt(d)) * SiLU(z)
        grouped = self.grouped_if_rotated and output.rotation is not None
        kernels.record_rule(program, index, Norm(head_norm, weights.epsilon), grouped)
        tail = Tail(len(program), kernels.narrow)
        # x [D] += output · out
        linear(program, kernels.out, [Product(output, x, Combine.ADD)])
        return tail

    def new_memory(self, work: DeltaWork, count: int) -> RecurrentState:
        return RecurrentState(work.checkpoints, work.kernels.log_bytes)

    def memory_bytes(self, count: int, positions: int) -> int:
        return count * self.shape.state_bytes

    def checkpoint_bytes(self, count: int) -> int:
        size = self.memory_bytes(count, 0)
        return size * checkpoint_limit(size)

    def plan(self, work: DeltaWork, extensions: Sequence[Extension]) -> None:
        work.kernels.plan([extension.memory.extend(extension) for extension in extensions])
