"""Continuous batching: sequences join and leave between passes, and each gets the tokens it would get alone."""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from ternary.engine.generation import Generation
from ternary.engine.marks import choose_marks
from ternary.model.graph import BATCH_TOKENS, Feed, Model
from ternary.model.head import HEAD_ROWS, Head
from ternary.model.state import SequenceState

MAX_SLOTS = 64
_PROMPT_PIECE = 64  # prompt tokens in a pass while other sequences are waiting for their next token
_CHEAP_ROWS = 8  # guesses fill a pass up to this many tokens; past it, a token costs its full price
_LONGEST_REPLAY = 192  # tokens before a long draft that a recurrent state may have to read again after a miss

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Request:
    """Generations that were added together. Slots and prompt tokens are shared between requests."""

    waiting: deque[Generation]
    running: dict[Generation, SequenceState] = field(default_factory=dict)


class Scheduler:
    def __init__(self, model: Model, head: Head, slots: int, is_undisturbed: Callable[[], bool]) -> None:
        """`is_undisturbed` says that nothing else is waiting for the model."""
        self._model, self._head, self._slots, self._is_undisturbed = model, head, slots, is_undisturbed
        self._requests: list[_Request] = []  # of two with equally many slots, the earlier gets the next
        self._idle: list[SequenceState] = []  # least recently used first
        self._scopes: dict[SequenceState, Hashable] = {}  # for every state, who may use its tokens

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(self, generations: Iterable[Generation]) -> None:
        self._requests.append(_Request(deque(generations)))

    def abort(self, error: BaseException) -> None:
        for request in self._requests:
            for generation in (*request.waiting, *request.running):
                generation.fail(error)
        self._requests.clear()
        self._idle.clear()
        self._scopes.clear()

    def step(self) -> None:
        """One pass of the model, or more for a sequence that has it to itself."""
        self._retire()
        self._share_slots()
        feeds = self._plan()
        if not feeds:
            return
        try:
            self._start(list(feeds.values()))
            row = 0
            for generation, feed in feeds.items():
                self._advance(generation, feed, row)
                row += feed.wanted
        except Exception as error:
            for generation in feeds:
                generation.fail(error)
        finally:
            self._model.finish()

    def _start(self, feeds: list[Feed]) -> None:
        self._head.expect(self._model.start(feeds))

    def _retire(self) -> None:
        for request in list(self._requests):
            for generation in list(request.running):
                if _leaves(generation):
                    self._release(request, generation)
            while request.waiting and _leaves(request.waiting[0]):
                request.waiting.popleft()
            if not request.waiting and not request.running:
                self._requests.remove(request)

    def _release(self, request: _Request, generation: Generation) -> None:
        state = request.running.pop(generation)
        if generation.done and not generation.reuses_prefix:
            state.rewind(0)
            self._scopes[state] = None
        self._idle.append(state)
        # A scope's states age together, since which of them was used depends on its prompts.
        self._idle.sort(key=lambda idle: self._scopes[idle] == self._scopes[state])
        self._requests.remove(request)
        self._requests.append(request)

    def _share_slots(self) -> None:
        """The request with the fewest slots gets a free one, or one from a request that has two more."""
        while waiting := [request for request in self._requests if request.waiting]:
            poorest = min(waiting, key=lambda request: len(request.running))
            if sum(len(request.running) for request in self._requests) == self._slots:
                richest = max(self._requests, key=lambda request: len(request.running))
                if len(richest.running) < len(poorest.running) + 2:
                    return
                # It will have to read its tokens again, so the one with the fewest goes.
                paused, _ = min(richest.running.items(), key=lambda entry: len(entry[1].tokens))
                self._release(richest, paused)
                richest.waiting.appendleft(paused)
            self._admit(poorest, poorest.waiting.popleft())
            self._retire()

    def _admit(self, request: _Request, generation: Generation) -> None:
        # One that reuses no prefix is a scope to itself, so that it still finds its state after a pause.
        scope = generation.cache_scope if generation.reuses_prefix else generation
        known = generation.history[:-1]  # the last token has to run, to give logits
        try:
            own = (state for state, owner in self._scopes.items() if owner == scope or not state.tokens)
            shared = {state: state.shared_prefix(known) for state in own}
            reusable = {state: state.resumable(length) for state, length in shared.items()}
            source = max(reusable, key=reusable.__getitem__, default=None)
            request.running[generation] = state = self._take_state(reusable)
            self._scopes[state] = scope
            length = reusable[source] if source else 0
            state.fork(source if source and reusable.get(state) != length else state, length)
            state.marks = choose_marks(generation.prompt, length, max(shared.values(), default=0), generation.stop_ids)
            generation.begin(length)
        except Exception as error:
            generation.fail(error)

    def _take_state(self, reusable: dict[SequenceState, int]) -> SequenceState:
        """The scope's own idle state that loses least, so that memory follows the most sequences that ran at once.

        Another scope's is taken last, and by age alone: a choice by its tokens would tell something about them.
        """
        if own := [state for state in self._idle if state in reusable]:
            state = min(own, key=lambda state: (len(state.tokens) - reusable[state], -reusable[state]))
            self._idle.remove(state)
            return state
        return self._model.new_state() if len(self._scopes) < self._slots else self._idle.pop(0)

    def _plan(self) -> dict[Generation, Feed]:
        running = [*request.running.items() for request in self._requests]
        writing = {generation: state for generation, state in running if _unread(generation, state) == 1}
        guesses = _share_guesses(list(writing), len(running))
        feeds = {
            generation: _next_tokens(generation, state, guesses[generation]) for generation, state in writing.items()
        }
        if len(writing) == len(running):
            return feeds
        # Each request gets an equal part of the room. The shortest go first, and leave what they do not need.
        groups = ([entry for entry in request.running.items() if entry[0] not in writing] for request in self._requests)
        reading = sorted(filter(None, groups), key=lambda group: sum(_unread(*entry) for entry in group))
        room = _PROMPT_PIECE if writing else BATCH_TOKENS
        for index, group in enumerate(reading):
            share = room // (len(reading) - index)
            for generation, state in group:
                if share:
                    feeds[generation] = feed = _prompt_piece(generation, state, share)
                    share, room = share - len(feed.tokens), room - len(feed.tokens)
        return feeds

    def _advance(self, generation: Generation, feed: Feed, first_row: int) -> None:
        """Take one token, and another for each guess that proves right."""
        if not feed.wanted:
            return
        guesses, right = feed.tokens[len(feed.tokens) - feed.wanted + 1 :], 0
        try:
            if guesses or self._run_ahead(generation, feed.state):
                for guess in [*guesses, -1]:
                    if generation.done or generation.advance(self._head, first_row + right) != guess:
                        break
                    right += 1
            length = len(feed.state.tokens) - len(guesses) + right
            length = length if generation.done else min(length, len(generation.history) - 1)
            if length < len(feed.state.tokens):
                self._rewind(feed.state, length)
        except BaseException as error:  # a user's sampling stage may raise anything
            self._rewind(feed.state, 0)
            generation.fail(error)

    def _run_ahead(self, generation: Generation, state: SequenceState) -> bool:
        """Alone, a sequence's next pass starts as soon as a token is chosen, so the workers wait for less Python.

        Returns whether the last pass has a token still to be chosen.
        """
        while self._is_alone() and generation.is_likely_to_go_on():
            chosen = generation.advance(self._head, 0, lambda token: self._start([Feed(state, [token], 1)]))
            if chosen is None or _unread(generation, state):
                return False
        return True

    def _is_alone(self) -> bool:
        first, *others = self._requests
        return not others and len(first.running) == 1 and not first.waiting and self._is_undisturbed()

    def _rewind(self, state: SequenceState, length: int) -> None:
        self._model.finish()  # the pass is still running if no logits were asked for
        state.rewind(length)


def _leaves(generation: Generation) -> bool:
    return generation.done or generation.pause_if_unread()


def _unread(generation: Generation, state: SequenceState) -> int:
    return len(generation.history) - len(state.tokens)


def _share_guesses(writing: list[Generation], running: int) -> dict[Generation, list[int]]:
    """Suspected loops share a long pass. Other guesses only fill a short one."""
    looping = [generation for generation in writing if generation.cycle_guesses(1)]
    guesses: dict[Generation, list[int]] = {}
    spare = max(0, _CHEAP_ROWS - len(writing))
    for generation in writing:
        if generation not in looping:
            guesses[generation] = generation.guesses(spare)
            spare -= len(guesses[generation])
    rows = HEAD_ROWS if len(looping) == running else _PROMPT_PIECE
    room = max(0, rows - running - sum(map(len, guesses.values())))
    for index, generation in enumerate(looping):
        guesses[generation] = generation.cycle_guesses(room // (len(looping) - index))
        room -= len(guesses[generation])
    return guesses


def _next_tokens(generation: Generation, state: SequenceState, guesses: list[int]) -> Feed:
    tokens, position = [generation.history[-1], *guesses], len(state.tokens)
    if len(guesses) < _CHEAP_ROWS:
        return Feed(state, tokens, len(tokens), len(guesses))
    # Too many to be rewound at no cost. The last few tokens may be such guesses, so look before them for a checkpoint.
    if position - state.resumable(max(position - _CHEAP_ROWS, 0)) > _LONGEST_REPLAY:
        state.marks = [position + 1]
    return Feed(state, tokens, len(tokens))


def _prompt_piece(generation: Generation, state: SequenceState, most: int) -> Feed:
    done, total = len(state.tokens), len(generation.history)
    if total - generation.cached_tokens > BATCH_TOKENS:
        log.debug("reading the prompt: %d of %d tokens", done, total)
    piece = generation.history[done : done + most]
    return Feed(state, piece, int(done + len(piece) == total))
