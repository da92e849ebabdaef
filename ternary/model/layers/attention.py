"""Causal self-attention with grouped queries, over the whole context or a sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ternary.kernels.attention import AttentionKernels, AttentionShape
from ternary.kernels.kv_layout import chunk_count
from ternary.kernels.linear import Product
from ternary.kernels.program import Program
from ternary.kernels.rope import Rope
from ternary.model.layers.base import BlockWeights, Extension, Layer, Limits, Shapes, Tail
from ternary.model.layers.branch import Branch
from ternary.model.layers.kv_cache import KEPT_MARKS, KVCache, PassingCache, WindowCache

HeadNorms = Literal["before RoPE", "after RoPE"] | None  # on each query and key head


@dataclass(frozen=True, eq=False)
class Attention(Layer):
    width: int  # D
    shape: AttentionShape  # H query heads and KV heads, of size d
    rope: Rope
    branch: Branch
    head_norms: HeadNorms = None

    kind: ClassVar = "attention"
    merged: ClassVar = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}

    def matrices(self) -> Shapes:
        queries, keys = self.shape.heads * self.shape.head_size, self.shape.kv_heads * self.shape.head_size
        return {
            "attn_q": (self.shape.q_width, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
        }

    def parameters(self) -> Shapes:
        head_norms = ["attn_q_norm.weight", "attn_k_norm.weight"] if self.head_norms else []
        return self.branch.parameters(self.matrices(), dict.fromkeys(head_norms, (self.shape.head_size,)))

    def workspace(self, count: int, limits: Limits) -> AttentionKernels:
        return AttentionKernels(self.shape, self.rope, *limits)

    def record(
        self, program: Program, x: np.ndarray, weights: BlockWeights, work: AttentionKernels, index: int
    ) -> Tail:
        # q [H, d] with any gates [H, d], k [KV, d] and v [KV, d], from rms(x)
        buffers = {"attn_q": work.q, "attn_k": work.k, "attn_v": work.v}
        self.branch.read(
            program, x, weights, {name: Product(weights.matrix(name), out) for name, out in buffers.items()}
        )
        # RoPE turns q and k; k and v join the cache
        # out [H, d] = softmax(q · keys / sqrt(d)) · values, times sigmoid(gates)
        norms = weights.norm("attn_q_norm"), weights.norm("attn_k_norm")
        tail = Tail(work.record(program, index, *norms, norms_last=self.head_norms == "after RoPE"), work.narrow)
        # x [D] += output · out
        self.branch.add(program, work.out, weights, "attn_output", x)
        return tail

    def new_memory(self, work: AttentionKernels, count: int) -> KVCache:
        size, window = count * self.shape.chunk_bytes, self.shape.window
        return WindowCache(size, window) if window else KVCache(size)

    def new_passing_memory(self, work: AttentionKernels, count: int) -> KVCache:
        return PassingCache(self.shape.chunk_bytes)

    def memory_bytes(self, count: int, positions: int) -> int:
        chunks, window = chunk_count(positions), self.shape.window
        return count * self.shape.chunk_bytes * (min(chunks, WindowCache.most_chunks(window)) if window else chunks)

    def checkpoint_bytes(self, count: int) -> int:
        window = self.shape.window
        return count * self.shape.chunk_bytes * KEPT_MARKS * (chunk_count(window) + 1) if window else 0

    def plan(self, work: AttentionKernels, extensions: Sequence[Extension]) -> None:
        work.plan([extension.memory.extend(extension) for extension in extensions])
