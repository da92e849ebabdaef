"""Causal self-attention with grouped queries, and its KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from ternary.kernels import memory
from ternary.kernels.attention import AttentionKernels, AttentionRun, AttentionShape, Rope
from ternary.kernels.kv_layout import KEY_CHUNK, chunk_count
from ternary.kernels.linear import Product, linear
from ternary.kernels.program import Program
from ternary.kernels.records import Combine
from ternary.model.layers.base import BlockWeights, Extension, Layer, Limits, Memory, Shapes, Tail


class KVCache(Memory):
    """Grows a chunk at a time, and can be cut anywhere. Forks share their chunks until one of them writes."""

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._chunks: list[np.ndarray] = []
        self._shared: set[int] = set()
        self._addresses = np.empty(0, np.int64)

    def resume(self, source: Self, length: int) -> None:
        if source is not self:
            count = chunk_count(length)
            self._chunks[:count] = source._chunks[:count]
            for cache in (self, source):
                cache._shared.update(range(count))
            self._list_addresses()

    def reserve(self, start: int, stop: int) -> np.ndarray:
        """Make these positions writable. Returns every chunk's address."""
        for index in range(start // KEY_CHUNK, chunk_count(stop)):
            if index == len(self._chunks) or index in self._shared:
                chunk = memory.zeros(self._chunk_bytes)
                if index * KEY_CHUNK < start:
                    chunk[:] = self._chunks[index]
                self._chunks[index : index + 1] = [chunk]
                self._shared.discard(index)
                self._list_addresses()
        return self._addresses

    def _list_addresses(self) -> None:
        self._addresses = np.fromiter(map(memory.address, self._chunks), np.int64)


@dataclass(frozen=True, eq=False)
class Attention(Layer):
    width: int  # D
    shape: AttentionShape  # H query heads and KV heads, of size d
    rope: Rope
    head_norms: bool = False  # on each query and key head, before RoPE
    sub_norm: bool = False  # BitNet's, before the last matrix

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
        shapes: Shapes = {"attn_norm.weight": (self.width,)}
        if self.head_norms:
            shapes |= dict.fromkeys(["attn_q_norm.weight", "attn_k_norm.weight"], (self.shape.head_size,))
        if self.sub_norm:
            shapes["attn_sub_norm.weight"] = (self.shape.heads * self.shape.head_size,)
        return shapes

    def workspace(self, count: int, limits: Limits) -> AttentionKernels:
        return AttentionKernels(self.shape, self.rope, *limits)

    def record(
        self, program: Program, x: np.ndarray, weights: BlockWeights, work: AttentionKernels, index: int
    ) -> Tail:
        q, k, v, output = map(weights.matrix, self.matrices())
        # q [H, d] with any gates [H, d], k [KV, d] and v [KV, d], from rms(x)
        linear(program, x, [Product(q, work.q), Product(k, work.k), Product(v, work.v)], weights.norm("attn_norm"))
        # RoPE turns q and k; k and v join the cache
        work.record_store(program, index, weights.norm("attn_q_norm"), weights.norm("attn_k_norm"))
        tail = Tail(len(program), work.narrow)
        # out [H, d] = softmax(q · keys / sqrt(d)) · values, times sigmoid(gates)
        work.record_attend(program, index)
        # x [D] += output · out
        linear(program, work.out, [Product(output, x, Combine.ADD)], weights.norm("attn_sub_norm"))
        return tail

    def new_memory(self, work: AttentionKernels, count: int) -> KVCache:
        return KVCache(count * self.shape.chunk_bytes)

    def memory_bytes(self, count: int, positions: int) -> int:
        return count * chunk_count(positions) * self.shape.chunk_bytes

    def plan(self, work: AttentionKernels, extensions: Sequence[Extension]) -> None:
        work.plan([AttentionRun(cache.reserve(at, at + count), at, count) for cache, at, count, *_ in extensions])
