"""Running given tokens through the model: logits, scores of continuations, and vectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Literal, TypeVar, get_args

import numpy as np

from ternary.engine import Engine
from ternary.errors import TernaryError
from ternary.head import HEAD_ROWS, check_finite
from ternary.model import BATCH_TOKENS, Feed, KVCache
from ternary.probabilities import log_softmax

T = TypeVar("T")
Pooling = Literal["mean", "last"]
_EMBED_SEQUENCES = 16  # in one pass; each needs a cache


@dataclass(frozen=True)
class Score:
    """A continuation's tokens, and the natural logarithm of each one's probability."""

    tokens: list[int]
    logprobs: list[float]
    greedy: bool  # whether every token was the model's first choice

    @property
    def total(self) -> float:
        return sum(self.logprobs)


def check_fits(engine: Engine, tokens: int) -> None:
    if tokens > engine.model.context:
        raise TernaryError(f"{tokens} tokens are more than the context of {engine.model.context} (-c, n_ctx)")


def hidden_states(engine: Engine, cache: KVCache, ids: Sequence[int], first: int) -> Iterator[np.ndarray]:
    """Add `ids` to the cache, and give the hidden states of ids[first:], a few rows at a time."""
    for start in range(0, len(ids), BATCH_TOKENS):
        piece = ids[start : start + BATCH_TOKENS]
        wanted = min(len(piece), max(0, start + len(piece) - first))
        hidden = engine.call(partial(engine.model.forward, [Feed(cache, piece, wanted)]))
        yield from (hidden[row : row + HEAD_ROWS] for row in range(0, wanted, HEAD_ROWS))


def map_logits(engine: Engine, hidden: np.ndarray, function: Callable[[int, np.ndarray], T]) -> list[T]:
    """function(row, logits) for each hidden state. The logits are not kept, so memory stays small."""

    def task() -> list[T]:
        engine.head.take(hidden)
        return [function(row, engine.head.logits(row)) for row in range(len(hidden))]

    return engine.call(task)


def all_logits(engine: Engine, ids: list[int]) -> np.ndarray:
    check_fits(engine, len(ids))
    out, done = np.empty((len(ids), engine.head.vocabulary), np.float32), 0
    for hidden in hidden_states(engine, engine.model.new_cache(len(ids)), ids, 0):
        map_logits(engine, hidden, out[done:].__setitem__)
        done += len(hidden)
    return out


def judge(engine: Engine, hidden: np.ndarray, targets: Sequence[int]) -> list[tuple[float, bool]]:
    """Each target's log-probability, and whether it is the likeliest token."""
    return map_logits(
        engine, hidden, lambda row, logits: (float(log_softmax(logits)[targets[row]]), logits.argmax() == targets[row])
    )


def score(engine: Engine, context: list[int], continuations: list[list[int]]) -> list[Score]:
    if not context:
        raise TernaryError("the context is empty, and this model has no start-of-text token to score from")
    longest = len(context) + max([1, *map(len, continuations)]) - 1
    check_fits(engine, longest)
    cache = engine.model.new_cache(longest)
    (last,) = hidden_states(engine, cache, context, len(context) - 1)
    opening, favourite = map_logits(engine, last, lambda _, logits: (log_softmax(logits), logits.argmax()))[0]

    def later_states() -> Iterator[tuple[np.ndarray, int]]:
        for ids in continuations:
            cache.cut(len(context))
            yield from zip(chain.from_iterable(hidden_states(engine, cache, ids[:-1], 0)), ids[1:], strict=True)

    def verdicts() -> Iterator[tuple[float, bool]]:
        """Short continuations share their reading of the head."""
        states = later_states()
        while batch := list(islice(states, HEAD_ROWS)):
            hidden, targets = zip(*batch, strict=True)
            yield from judge(engine, np.array(hidden), targets)

    scores, later = [], verdicts()
    for ids in continuations:
        judged = [(float(opening[token]), favourite == token) for token in ids[:1]] + [next(later) for _ in ids[1:]]
        scores.append(Score(ids, [logprob for logprob, _ in judged], all(best for _, best in judged)))
    return scores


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
