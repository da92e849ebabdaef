"""The model's graph, recorded once, and the one forward pass that everything else uses."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ternary.errors import TernaryError
from ternary.kernels import memory, records
from ternary.kernels.linear import Norm, normalize, rotate
from ternary.kernels.pool import Pool
from ternary.kernels.program import Program
from ternary.model.config import Config
from ternary.model.layers.base import BlockWeights, Extension, Layer, Limits
from ternary.model.names import EMBEDDING, FINAL_NORM
from ternary.model.state import SequenceState
from ternary.model.weights import Weights

BATCH_TOKENS = records.MAX_TOKENS  # in one pass
_KEPT_EMBEDDINGS = 512  # the commonest tokens are most of a text, and decoding a row is slow between passes


class Feed(NamedTuple):
    """New tokens for one sequence. The hidden states of the last `wanted` of them are returned."""

    state: SequenceState
    tokens: Sequence[int]
    wanted: int
    guesses: int = 0  # how many of the last tokens can be rewound at no cost, until the sequence's next pass


class Model:
    def __init__(self, config: Config, weights: Weights, pool: Pool, context: int) -> None:
        self.config, self.context, self._weights = config, context, weights
        limits = Limits(BATCH_TOKENS, context, pool.threads)
        self._counts = config.layer_counts()
        self._work = {layer: layer.workspace(count, limits) for layer, count in self._counts.items()}
        # The residual stream, and the hidden states: [tokens, D]
        self._x, self.hidden = (memory.rows(BATCH_TOKENS, config.width) for _ in range(2))
        self._embed_one = lru_cache(_KEPT_EMBEDDINGS)(lambda token: weights.embed([token]))
        self.program = Program(pool, BATCH_TOKENS)
        if rotation := config.rotations.get(EMBEDDING):
            rotate(self.program, self._x, rotation, self._x, inverse=True)
        recorded = Counter[Layer]()
        for number, block in enumerate(config.blocks):
            own = BlockWeights(f"blk.{number}.", weights.matrices, weights.parameters, config.epsilon)
            for layer in block:
                if tail := layer.record(self.program, self._x, own, self._work[layer], recorded[layer]):
                    self._tail = tail
                recorded[layer] += 1
        normalize(self.program, self._x, Norm(weights.parameters[FINAL_NORM], config.epsilon), self.hidden)

    def new_state(self, passing: bool = False) -> SequenceState:
        """A `passing` one takes far less memory, but each sequence in it must begin and end within one pass."""
        memories = {
            layer: (layer.new_passing_memory if passing else layer.new_memory)(self._work[layer], count)
            for layer, count in self._counts.items()
        }
        return SequenceState({layer: memory for layer, memory in memories.items() if memory})

    def forward(self, feeds: Sequence[Feed]) -> np.ndarray:
        """Extend each sequence by its tokens. Returns the wanted hidden states, after the final norm, in order."""
        wanted = self.start(feeds)
        self.finish()
        return self.hidden[:wanted].copy()

    def start(self, feeds: Sequence[Feed]) -> int:
        """As `forward`, but only says how many rows of `hidden` it will fill. Leave the states alone until `finish`."""
        tokens = [*feed.tokens for feed in feeds]
        # Kernels check no bounds.
        if not 0 < len(tokens) <= BATCH_TOKENS or max(map(_end, feeds)) > self.context:
            raise TernaryError("the tokens do not fit in one pass or in the context")
        self.finish()
        try:
            self._x[: len(tokens)] = self._embed_one(tokens[0]) if len(tokens) == 1 else self._weights.embed(tokens)
            if self.config.embedding_scale != 1:
                self._x[: len(tokens)] *= self.config.embedding_scale
            self._plan(feeds)
            wanted = self._start(feeds, len(tokens))
            self._weights.check_file()
        except BaseException:  # their memories may be ahead of their tokens
            self.finish()
            for feed in feeds:
                feed.state.rewind(0)
            raise
        for feed in feeds:
            feed.state.tokens.extend(feed.tokens)
        return wanted

    def finish(self) -> None:
        self.program.pool.finish()

    def _plan(self, feeds: Sequence[Feed]) -> None:
        for layer in feeds[0].state.memories:
            extensions = [
                Extension(state.memories[layer], len(state.tokens), len(new), guesses, state.marks)
                for state, new, _, guesses in feeds
            ]
            layer.plan(self._work[layer], extensions)

    def _start(self, feeds: Sequence[Feed], tokens: int) -> int:
        wanted = [feed.wanted for feed in feeds]
        if sum(wanted) == tokens or tokens == 1:  # a lone token is remembered only after the tail's step
            self.program.start(tokens)
            return sum(wanted)
        self.program.run(tokens, stop=self._tail.step)
        ends = accumulate(len(feed.tokens) for feed in feeds)
        if rows := [row for end, count in zip(ends, wanted, strict=True) for row in range(end - count, end)]:
            self._x[: len(rows)] = self._x[rows]
            self._tail.narrow(rows, wanted)
            self.program.run(len(rows), start=self._tail.step)
        return len(rows)


def _end(feed: Feed) -> int:
    return len(feed.state.tokens) + len(feed.tokens)
