"""Running given tokens through the model: logits, and scores of continuations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from ternary.engine.thread import Engine
from ternary.errors import ContextError, TernaryError
from ternary.model.graph import BATCH_TOKENS, Feed
from ternary.model.head import HEAD_ROWS
from ternary.model.state import SequenceState
from ternary.sampling.probabilities import log_softmax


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
        raise ContextError(f"{tokens} tokens are more than the context of {engine.model.context} (-c, n_ctx)")


def hidden_states(
    engine: Engine, state: SequenceState, ids: Sequence[int], first: int, kept: int = 0
) -> Iterator[np.ndarray]:
    """Make `state` hold `ids`, whose first `kept` it starts with. Gives the hidden states of ids[first:], in pieces."""
    if len(state.tokens) > kept:
        engine.call(partial(state.rewind, kept))
    for start in range(len(state.tokens), len(ids), BATCH_TOKENS):
        piece = ids[start : start + BATCH_TOKENS]
        wanted = min(len(piece), max(0, start + len(piece) - first))
        hidden = engine.call(partial(engine.model.forward, [Feed(state, piece, wanted)]))
        yield from (hidden[row : row + HEAD_ROWS] for row in range(0, wanted, HEAD_ROWS))


def map_logits[T](engine: Engine, hidden: np.ndarray, function: Callable[[int, np.ndarray], T]) -> list[T]:
    """function(row, logits) for each hidden state. The logits are not kept, so memory stays small."""

    def task() -> list[T]:
        engine.head.take(hidden)
        return [function(row, engine.head.logits(row)) for row in range(len(hidden))]

    return engine.call(task)


def all_logits(engine: Engine, ids: list[int]) -> np.ndarray:
    check_fits(engine, len(ids))
    out, done = np.empty((len(ids), engine.head.vocabulary), np.float32), 0
    for hidden in hidden_states(engine, engine.model.new_state(), ids, 0):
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
    state = engine.model.new_state()
    state.marks = [len(context)]
    (last,) = hidden_states(engine, state, context, len(context) - 1)
    opening, favourite = map_logits(engine, last, lambda _, logits: (log_softmax(logits), logits.argmax()))[0]

    def later_states() -> Iterator[tuple[np.ndarray, int]]:
        for ids in continuations:
            if len(ids) > 1:
                hidden = hidden_states(engine, state, context + ids[:-1], first=len(context), kept=len(context))
                yield from zip(chain.from_iterable(hidden), ids[1:], strict=True)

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
