"""Vectors for texts, pooled from the final hidden states."""

from collections.abc import Iterator
from functools import partial
from typing import Literal, get_args

import numpy as np

from ternary.engine.thread import Engine
from ternary.errors import TernaryError
from ternary.evaluation.scores import check_fits
from ternary.model.graph import BATCH_TOKENS, Feed, KVCache
from ternary.model.head import check_finite

Pooling = Literal["mean", "last"]
_EMBED_SEQUENCES = 16  # in one pass; each needs a cache


def embed(engine: Engine, texts: list[list[int]], pooling: Pooling, normalize: bool) -> np.ndarray:
    if pooling not in get_args(Pooling):
        raise TernaryError(f"pooling must be 'mean' or 'last', not {pooling!r}")
    if not all(texts):
        raise TernaryError(f"text {texts.index([])} is empty, so it has no vector")
    longest = max(map(len, texts), default=0)
    check_fits(engine, longest)
    vectors = np.zeros((len(texts), engine.model.config.width))
    caches: list[KVCache] = []
    for batch in _batches(texts):
        caches += [engine.model.new_cache(longest) for _ in range(len(batch) - len(caches))]
        feeds = []
        for cache, (index, start, stop) in zip(caches, batch, strict=False):
            cache.cut(start)  # the later pieces of a long text come first in their batch, so they keep their cache
            wanted = stop - start if pooling == "mean" else int(stop == len(texts[index]))
            feeds.append(Feed(cache, texts[index][start:stop], wanted))
        hidden = engine.call(partial(engine.model.forward, feeds))
        for (index, _, _), rows in zip(batch, np.split(hidden, np.cumsum([f.wanted for f in feeds])), strict=False):
            vectors[index] += rows.sum(axis=0, dtype=np.float64) / (len(texts[index]) if pooling == "mean" else 1)
    if normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    return check_finite(vectors).astype(np.float32) if texts else vectors.astype(np.float32)


def _batches(texts: list[list[int]]) -> Iterator[list[tuple[int, int, int]]]:
    """Pieces (text, start, stop) that fit in one pass. Only a text longer than a pass is cut."""
    batch: list[tuple[int, int, int]] = []
    room = BATCH_TOKENS
    for index, ids in enumerate(texts):
        for start in range(0, len(ids), BATCH_TOKENS):
            stop = min(start + BATCH_TOKENS, len(ids))
            if stop - start > room or len(batch) == _EMBED_SEQUENCES:
                yield batch
                batch, room = [], BATCH_TOKENS
            batch.append((index, start, stop))
            room -= stop - start
    if batch:
        yield batch
