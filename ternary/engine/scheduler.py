"""Continuous batching: sequences join and leave between passes, and each gets the tokens it would get alone."""

import logging
from collections import deque
from collections.abc import Iterable

from ternary.engine.generation import Generation
from ternary.model.graph import BATCH_TOKENS, Feed, KVCache, Model
from ternary.model.head import Head

MAX_SLOTS = 64
_PROMPT_PIECE = 64  # prompt tokens in a pass while other sequences are waiting for their next token
_CHEAP_ROWS = 8  # guesses fill a pass up to this many tokens; past it, a token costs its full price

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, model: Model, head: Head, slots: int) -> None:
        self._model, self._head, self._slots = model, head, slots
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, KVCache] = {}
        self._idle: list[KVCache] = []  # least recently used first

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, generations: Iterable[Generation]) -> None:
        self._waiting.extend(generations)

    def abort(self, error: BaseException) -> None:
        for generation in (*self._waiting, *self._running):
            generation.fail(error)
        self._waiting.clear()
        self._running.clear()

    def step(self) -> None:
        """One pass of the model."""
        self._retire()
        while self._waiting and len(self._running) < self._slots:
            self._admit(self._waiting.popleft())
            self._retire()
        feeds = self._plan()
        if not feeds:
            return
        try:
            self._head.take(self._model.forward(list(feeds.values())))
        except Exception as error:
            for generation in feeds:
                generation.fail(error)
            return
        row = 0
        for generation, feed in feeds.items():
            self._advance(generation, feed, row)
            row += feed.wanted
        self._retire()

    def _retire(self) -> None:
        for generation in list(self._running):
            if generation.done or generation.pause_if_unread():
                self._idle.append(self._running.pop(generation))

    def _admit(self, generation: Generation) -> None:
        """A cache is added only when all are in use, so memory follows the most sequences that ever ran at once."""
        if generation.done:
            return
        known = generation.history[:-1]  # the last token has to run, to give logits
        try:
            shared = {cache: cache.shared_prefix(known) for cache in (*self._idle, *self._running.values())}
            source = max(shared, key=shared.__getitem__, default=None)
            cache = min(self._idle, key=lambda idle: len(idle.tokens) - shared[idle], default=None)
            if cache is None:
                cache = self._model.new_cache()
            else:
                self._idle.remove(cache)
            self._running[generation] = cache
            if source is not None:
                cache.copy_prefix(cache if shared.get(cache) == shared[source] else source, shared[source])
            generation.begin(len(cache.tokens))
        except Exception as error:
            generation.fail(error)

    def _plan(self) -> dict[Generation, Feed]:
        feeds: dict[Generation, Feed] = {}
        writing = [g for g, cache in self._running.items() if len(g.history) - len(cache.tokens) == 1]
        spare = max(0, _CHEAP_ROWS - len(writing))
        for generation in writing:
            guesses = generation.guesses(spare)
            spare -= len(guesses)
            feeds[generation] = Feed(self._running[generation], [generation.history[-1], *guesses], 1 + len(guesses))
        room = _PROMPT_PIECE if writing else BATCH_TOKENS
        for generation, cache in self._running.items():
            if room and generation not in feeds:
                done, total = len(cache.tokens), len(generation.history)
                piece = generation.history[done : done + room]
                feeds[generation] = Feed(cache, piece, int(done + len(piece) == total))
                room -= len(piece)
                if total - generation.cached_tokens > BATCH_TOKENS:
                    log.debug("reading the prompt: %d of %d tokens", done, total)
        return feeds

    def _advance(self, generation: Generation, feed: Feed, first_row: int) -> None:
        """Take one token, and another for each guess that proves right."""
        if not feed.wanted:
            return
        guesses = feed.tokens[len(feed.tokens) - feed.wanted + 1 :]
        try:
            for row, guess in enumerate([*guesses, None], first_row):
                if generation.done or generation.advance(self._head, row) != guess:
                    break
            feed.cache.cut(len(generation.history) - 1)
        except BaseException as error:  # a user's sampling stage may raise anything
            feed.cache.cut(0)
            generation.fail(error)
