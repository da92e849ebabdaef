"""Attention for a ragged batch: its buffers, its steps, and how each pass is cut into pieces of work."""

import math
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from ternary.kernels import memory, records
from ternary.kernels.attention_records import BATCH, SPAN, SPAN_QUERIES, SPLIT_TOKENS, factor_bytes, partial_bytes
from ternary.kernels.kv_layout import chunk_count, head_bytes, window_chunks
from ternary.kernels.linear import Norm
from ternary.kernels.program import Call, Program
from ternary.kernels.rope import Angles, Rope

_PIECES_PER_THREAD = 8
_SPAN_WORDS, _POSITION_WORD = SPAN.itemsize // 8, (SPAN.names or ()).index("position")


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    gated: bool = False  # in q, each head's queries are followed by as many gates for its output
    window: int = 0  # the positions that a token sees, with its own; 0 is all of them

    @property
    def q_width(self) -> int:
        return self.heads * self.head_size * (1 + self.gated)

    @property
    def chunk_bytes(self) -> int:
        """One layer's part of a chunk of the cache."""
        return self.kv_heads * head_bytes(self.head_size)


class AttentionRun(NamedTuple):
    """Consecutive rows of a batch that continue one sequence."""

    chunks: array[int]  # the addresses of its cache's chunks
    position: int
    tokens: int
    passing: bool = False  # each layer overwrites the one before it in the chunks, since no later pass will read them


class AttentionKernels:
    """Serves any number of layers of one shape, which share their buffers and each chunk of a cache."""

    def __init__(self, shape: AttentionShape, rope: Rope, capacity: int, context: int, threads: int) -> None:
        assert shape.heads <= records.MAX_HEADS and shape.head_size <= records.MAX_HEAD_SIZE
        self._shape, self._rope, self._threads = shape, rope.for_context(context), threads
        size = shape.head_size
        self.q, self.out = memory.rows(capacity, shape.q_width), memory.rows(capacity, shape.heads * size)
        self._variant = {"head_size": size, "gated": shape.gated}
        self.k, self.v = (memory.rows(capacity, shape.kv_heads * size) for _ in range(2))
        self._queries = memory.zeros((capacity, shape.heads * factor_bytes(size)))
        self._angles = Angles(self._rope, size, capacity)
        self._context = context
        partials = chunk_count(context) * SPLIT_TOKENS * shape.heads
        self._partials = memory.zeros(partials * partial_bytes(size))
        self._batch = memory.zeros(1, BATCH)
        [self._planned] = memory.structures(self._batch)
        self._runs: Sequence[AttentionRun] = ()
        self._alone: Hashable = None  # for a lone token, all that its pieces depend on but its position
        self._spans = self._pieces = array("q")  # of SPAN records

    def record(
        self, program: Program, layer: int, q_norm: Norm | None, k_norm: Norm | None, norms_last: bool = False
    ) -> int:
        """Turn q and k by RoPE, after their norms or before them, add k and v to the caches, and attend.

        Returns the step before which `narrow` may be called.
        """
        heads = {
            "k": self.k,
            "v": self.v,
            "kv_stride": self.k.strides[0],
            "q_norm": q_norm and q_norm.weight,
            "k_norm": k_norm and k_norm.weight,
            "epsilon": q_norm and q_norm.epsilon,
            "angles": self._angles.table,
            "pair_distance": 1 if self._rope.adjacent else len(self._rope.frequencies),
            "query_scale": math.log2(math.e) / math.sqrt(self._shape.head_size),  # the softmax works in powers of two
        }
        common, output = (
            self._common(layer),
            {"out": self.out, "out_stride": self.out.strides[0], "partials": self._partials},
        )
        turning, seeing = self._variant | {"norms_last": norms_last}, self._variant | {"window": self._shape.window}
        program.add(Call(None, turning, "rope_and_store", _is_several), [self._queries], **common, **heads)
        program.add(Call("attend", turning | seeing), [self.out, self._partials], **common, **heads, **output)
        program.add(Call("merge", seeing), [self.out, self._partials], **common, **output)
        return len(program) - 2

    def plan(self, runs: Sequence[AttentionRun]) -> None:
        """Describe the batch that the next pass will see."""
        row = 0
        for chunks, position, count, passing in runs:
            seen = window_chunks(position, self._shape.window).start, chunk_count(position + count)
            assert position + count <= self._context and seen[1] <= len(chunks) and all(chunks[slice(*seen)])
            assert not (passing and position)
            self._angles.set_rows(row, position, count)
            row += count
        alone = None if _is_several(row) else (chunks.buffer_info(), seen, passing)
        if alone and alone == self._alone:  # from one lone token to the next, mostly just its position changes
            for spans in (self._spans, self._pieces):
                for start in range(0, len(spans), _SPAN_WORDS):
                    spans[start + _POSITION_WORD] = position
        else:
            self._cut_into_pieces(runs, alone)

    def narrow(self, rows: Sequence[int], wanted: Sequence[int]) -> None:
        """Between storing and attending: go on with only these rows, the last `wanted` of each run."""
        for buffer in (self._queries, self.q):
            buffer[: len(rows)] = buffer[rows]
        ends = zip(self._runs, wanted, strict=True)
        self._cut_into_pieces([run._replace(position=run.position + run.tokens - n, tokens=n) for run, n in ends])

    def _cut_into_pieces(self, runs: Sequence[AttentionRun], alone: Hashable = None) -> None:
        shape, self._runs, self._alone = self._shape, runs, alone
        span_tokens = max(1, SPAN_QUERIES * shape.kv_heads // shape.heads)
        spans: list[tuple[int, ...]] = []
        row = 0
        for chunks, position, count, passing in runs:
            cache = chunks.buffer_info()[0], 0 if passing else shape.chunk_bytes
            for start in range(0, count, span_tokens):
                size, first = min(span_tokens, count - start), position + start
                seen = window_chunks(first, shape.window).start, chunk_count(first + size)
                spans.append((row + start, size, first, *cache, *seen))
            row += count
        pieces = spans
        if row <= SPLIT_TOKENS and self._threads > 1:
            total = sum(stop - start for *_, start, stop in spans) * shape.kv_heads
            length = -(-total // (_PIECES_PER_THREAD * self._threads))
            pieces = [
                (*span, c, min(c + length, stop)) for *span, start, stop in spans for c in range(start, stop, length)
            ]
        self._spans, self._pieces = array("q", chain(*spans)), array("q", chain(*pieces))
        batch = self._planned
        batch.spans, batch.span_count = self._spans.buffer_info()[0], len(spans)
        batch.pieces, batch.piece_count = self._pieces.buffer_info()[0], len(pieces)
        batch.split, batch.alone = len(pieces) > len(spans), bool(alone)

    def _common(self, layer: int) -> dict[str, Any]:
        shape = self._shape
        return {
            "batch": self._batch,
            "q": self.q,
            "q_stride": self.q.strides[0],
            "queries": self._queries,
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "layer": layer,
        }


def _is_several(tokens: int) -> bool:
    return tokens > 1
