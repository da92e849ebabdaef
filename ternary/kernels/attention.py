"""Attention for a ragged batch: its buffers, its steps, and how each pass is cut into pieces of work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ternary.kernels import memory, records
from ternary.kernels.program import Norm, Program
from ternary.kernels.records import KEY_CHUNK

_SPLIT_TOKENS = 16  # with more tokens than this, there is work for every thread without splitting contexts
_PIECES_PER_THREAD = 8


@dataclass(frozen=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def layer_bytes(self) -> int:
        return self.kv_heads * records.head_bytes(self.head_size)

    @property
    def chunk_bytes(self) -> int:
        """The cache is chunk by chunk, so the memory that a short sequence touches is all at its start."""
        return self.layers * self.layer_bytes

    def cache_bytes(self, positions: int) -> int:
        return -(-positions // KEY_CHUNK) * self.chunk_bytes


@dataclass(frozen=True)
class Rope:
    frequencies: np.ndarray  # one for each pair of dimensions
    adjacent: bool  # pairs are (2i, 2i + 1), not (i, i + d/2)
    magnitude: float = 1.0


class Run(NamedTuple):
    """Consecutive rows of a batch that continue one sequence."""

    cache: int  # address
    position: int
    tokens: int


class Attention:
    def __init__(self, shape: AttentionShape, rope: Rope, capacity: int, context: int, threads: int) -> None:
        self._shape, self._rope, self._threads = shape, rope, threads
        size, padded = shape.head_size, records.padded_head(shape.head_size)
        self.q, self.out = (memory.rows(capacity, shape.heads * size) for _ in range(2))
        self.k, self.v = (memory.rows(capacity, shape.kv_heads * size) for _ in range(2))
        self.queries = memory.zeros((capacity, shape.heads, padded), np.float32)
        self._angles = memory.zeros((capacity, 3, padded), np.float32)
        self._angles[:, 0] = 1  # for dimensions that do not rotate
        self._max_chunks = -(-context // KEY_CHUNK)
        self._partials = memory.zeros(_SPLIT_TOKENS * shape.heads * self._max_chunks * records.partial_bytes(size))
        self._batch = memory.zeros(1, records.BATCH)
        self._spans = self._pieces = np.empty(0, records.SPAN)

    def record_store(self, program: Program, layer: int, q_norm: Norm | None, k_norm: Norm | None) -> None:
        """Rotate q and k, and add k and v to the caches."""
        program.add(
            "rotate",
            {"head_size": self._shape.head_size},
            **self._common(layer),
            q=self.q,
            q_stride=self.q.strides[0],
            k=self.k,
            v=self.v,
            kv_stride=self.k.strides[0],
            q_norm=q_norm and q_norm.weight,
            k_norm=k_norm and k_norm.weight,
            epsilon=q_norm and q_norm.epsilon,
            angles=self._angles,
            pair_distance=1 if self._rope.adjacent else len(self._rope.frequencies),
            query_scale=math.log2(math.e) / math.sqrt(self._shape.head_size),  # the softmax works in powers of two
        )

    def record_attend(self, program: Program, layer: int) -> None:
        for kernel in ("attend", "merge"):
            program.add(
                kernel,
                {"head_size": self._shape.head_size},
                **self._common(layer),
                out=self.out,
                out_stride=self.out.strides[0],
                partials=self._partials,
                max_chunks=self._max_chunks,
            )

    def plan(self, runs: Sequence[Run]) -> None:
        """Describe the batch that the next steps will see."""
        shape = self._shape
        span_tokens = max(1, records.SPAN_QUERIES * shape.kv_heads // shape.heads)
        spans, row = [], 0
        for cache, position, count in runs:
            for start in range(0, count, span_tokens):
                size = min(span_tokens, count - start)
                spans.append(
                    (row + start, size, position + start, cache, 0, -(-(position + start + size) // KEY_CHUNK))
                )
            row += count
        pieces = spans
        if row <= _SPLIT_TOKENS and self._threads > 1:
            length = -(-sum(span[-1] for span in spans) * shape.kv_heads // (_PIECES_PER_THREAD * self._threads))
            pieces = [(*span[:4], c, min(c + length, span[-1])) for span in spans for c in range(0, span[-1], length)]
        self._spans, self._pieces = np.array(spans, records.SPAN), np.array(pieces, records.SPAN)
        split = len(pieces) > len(spans)
        self._batch[0] = memory.address(self._spans), len(spans), memory.address(self._pieces), len(pieces), split

    def set_positions(self, positions: Sequence[int]) -> None:
        rope, pairs = self._rope, len(self._rope.frequencies)
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
        if rope.adjacent:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        angles, table = np.multiply.outer(positions, rope.frequencies), self._angles[: len(positions)]
        table[:, 0, first] = table[:, 0, second] = np.cos(angles) * rope.magnitude
        table[:, 2, second] = np.sin(angles) * rope.magnitude
        table[:, 1, first] = -table[:, 2, second]

    def _common(self, layer: int) -> dict[str, Any]:
        shape = self._shape
        return {
            "batch": self._batch,
            "queries": self.queries,
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "layer_offset": layer * shape.layer_bytes,
            "chunk_stride": shape.chunk_bytes,
        }
