"""Vectors for texts, pooled from the final hidden states."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

import numpy as np

from ternary.engine.thread import Engine
from ternary.errors import TernaryError
from ternary.evaluation.scores import check_fits
from ternary.model.config import Pooling
from ternary.model.graph import BATCH_TOKENS, Feed
from ternary.model.head import check_finite

__all__ = ["Pooling", "embed"]

_EMBED_SEQUENCES = 64  # in one pass; each needs a state
_STATE_BYTES = 512 << 20  # for all of them, where that state is recurrent


def embed(engine: Engine, texts: list[list[int]], pooling: Pooling | None, normalize: bool) -> np.ndarray:
    """Without `pooling`, the file's own, or else the mean."""
    model = engine.model
    if pooling is None:
        pooling = model.config.pooling or "mean"
    if pooling not in get_args(Pooling):
        raise TernaryError(f"pooling must be 'mean', 'first' or 'last', not {pooling!r}")
    if not all(texts):
        raise TernaryError(f"text {texts.index([])} is empty, so it has no vector")
    check_fits(engine, max(map(len, texts), default=0))
    if pooling == "first":  # which sees no other token
        texts = [ids[:1] for ids in texts]
    vectors = np.zeros((len(texts), model.config.width))
    most = min(len(texts), _EMBED_SEQUENCES, 1 + _STATE_BYTES // (1 + model.config.memory_bytes(0)))
    passing = [model.new_state(passing=True) for _ in range(most)]
    # A pass has a piece of at most one longer text, since every piece but its last fills the pass.
    lasting = model.new_state() if any(len(ids) > BATCH_TOKENS for ids in texts) else None

    def forward(feeds: list[Feed], starts: list[int]) -> np.ndarray:
        for feed, start in zip(feeds, starts, strict=True):
            feed.state.rewind(start)
        return model.forward(feeds)

    for batch in _batches(texts, most):
        feeds = []
        for state, (index, start, stop) in zip(passing, batch, strict=False):
            ids = texts[index]
            wanted = stop - start if pooling == "mean" else int(stop == len(ids))
            feeds.append(Feed(lasting if lasting and len(ids) > BATCH_TOKENS else state, ids[start:stop], wanted))
        hidden = engine.call(partial(forward, feeds, [start for _, start, _ in batch]))
        for (index, _, _), rows in zip(batch, np.split(hidden, np.cumsum([f.wanted for f in feeds])), strict=False):
            vectors[index] += rows.sum(axis=0, dtype=np.float64) / (len(texts[index]) if pooling == "mean" else 1)
    if normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    return check_finite(vectors).astype(np.float32) if texts else vectors.astype(np.float32)


def _batches(texts: list[list[int]], most: int) -> Iterator[list[tuple[int, int, int]]]:
    """Pieces (text, start, stop) that fit in one pass. Only a text longer than a pass is cut."""
    batch: list[tuple[int, int, int]] = []
    room = BATCH_TOKENS
    for index, ids in enumerate(texts):
        for start in range(0, len(ids), BATCH_TOKENS):
            stop = min(start + BATCH_TOKENS, len(ids))
            if stop - start > room or len(batch) == most:
                yield batch
                batch, room = [], BATCH_TOKENS
            batch.append((index, start, stop))
            room -= stop - start
    if batch:
        yield batch
