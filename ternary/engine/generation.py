"""One sequence being generated: what it feeds the model next, and what it does with each set of logits."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np

from ternary.engine.drafts import Drafter
from ternary.engine.forks import forks_wait
from ternary.engine.options import GenerationOptions
from ternary.engine.results import Event, FinishReason, Paused, Progress, Result, Timings, TokenLogprob
from ternary.engine.text import TextFilter
from ternary.errors import ContextError, TernaryError, out_of_memory
from ternary.loops import Escape, Loop, LoopDetector
from ternary.model.head import Head
from ternary.sampling import Candidates, LogitBias, Sampler, Stage
from ternary.sampling.probabilities import log_softmax
from ternary.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ternary.engine.schemas import JsonConstraint


class Generation:
    """Made by the caller's thread, then touched only by the engine's, except for `cancel`."""

    def __init__(
        self,
        prompt: list[int],
        options: GenerationOptions,
        tokenizer: Tokenizer | None,
        constraint: "JsonConstraint | None",
        vocabulary: int,
        context: int,
        load_seconds: float,
    ) -> None:
        if not prompt:
            raise TernaryError("the prompt has no tokens, not even a start-of-text token, to continue from")
        if len(prompt) > context:
            raise ContextError(f"the prompt has {len(prompt)} tokens, more than the context of {context} (-c, n_ctx)")
        self.prompt, self.history = prompt, list(prompt)
        self.done = False
        self.cached_tokens = self.dropped_messages = 0
        self.listener: Callable[[Event], None] = lambda event: None
        self.reports_progress = False
        self.cache_scope: Hashable = None  # a prefix is shared only within a scope
        self.reuses_prefix = True
        self.reader_is_behind: Callable[[], bool] = lambda: False
        self._options, self._constraint, self._load_seconds = options, constraint, load_seconds
        limit = options.max_tokens if options.max_tokens not in (None, -1) else math.inf
        assert limit is not None
        self._end = int(min(len(prompt) + limit, context))
        self._end_reason: FinishReason = "length" if len(prompt) + limit <= context else "context"
        self._tokenizer, self.stop_ids = tokenizer, tokenizer.stop_ids if tokenizer else frozenset[int]()
        self._detector = None if options.on_loop == "off" else LoopDetector(prompt)
        self._drafter = Drafter() if options.draft else None
        self._sampler = Sampler(options, vocabulary, self._piece if tokenizer else None, self._first_stages())
        self._filter, self._text = TextFilter(options.stops), list[str]()
        self._logprobs: list[TokenLogprob] = []
        self._reported_logprobs = 0
        self._started = self._first_pick = self._last_pick = 0.0
        self._picks = 0

    def begin(self, cached_tokens: int) -> None:
        if self._picks:  # resuming; the pause does not count in the timings
            paused = time.perf_counter() - self._last_pick
            self._started, self._first_pick = self._started + paused, self._first_pick + paused
            return
        self.cached_tokens, self._started = cached_tokens, time.perf_counter()
        if len(self.history) == self._end:
            self._finish(self._end_reason)

    def pause_if_unread(self) -> bool:
        if behind := self.reader_is_behind():
            self.listener(Paused())
        return behind

    def cancel(self) -> None:
        self.done = True

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.done = True
            self._tell_failure(error)

    def guesses(self, most: int) -> list[int]:
        return self._drafter.guess(self.history, min(most, self._end - len(self.history) - 1)) if self._drafter else []

    def advance(self, head: Head, row: int) -> int:
        """Choose the next token from one of the head's rows."""
        logprobs = None if self._options.logprobs is None else log_softmax(head.logits(row))
        allowed = self._constraint.allowed() if self._constraint else None
        candidates = Candidates(*head.candidates(row, self._sampler.needs(self.history), allowed))
        token = self._sampler.pick(candidates, self.history)
        if not 0 <= token < head.vocabulary:
            raise TernaryError(f"a sampling stage chose token {token}, which the model does not have")
        self._last_pick, self._picks = time.perf_counter(), self._picks + 1
        self._first_pick = self._first_pick or self._last_pick
        if token in self.stop_ids and not self._options.ignore_eos:
            self._finish("eos")
        else:
            if logprobs is not None:
                self._logprobs.append(_token_logprob(token, logprobs, self._options.logprobs or 0))
            self._append(token)
        return token

    def _append(self, token: int) -> None:
        self.history.append(token)
        if self._constraint:
            self._constraint.push(token)
        if self._drafter:
            self._drafter.observe(self.history)
        self._report(self._filter.push(self._piece(token), self._control_spelling(token)))
        if self._detector:
            self._detector.push(token)
        if self._filter.stopped:
            self._finish("stop")
        elif self._loop and self._options.on_loop == "stop":
            self._finish("loop")
        elif len(self.history) == self._end:
            self._finish(self._end_reason)

    @property
    def _loop(self) -> Loop | None:
        return self._detector.first_loop if self._detector else None

    def _first_stages(self) -> list[Stage]:
        stages: list[Stage] = []
        if self._options.ignore_eos and self.stop_ids:
            stages.append(LogitBias(dict.fromkeys(self.stop_ids, -math.inf)))
        if self._detector and self._options.on_loop == "escape":
            stages.append(Escape(self._detector, self._piece if self._tokenizer else None))
        return stages

    def _piece(self, token: int) -> bytes:
        # Some heads have padding rows past the tokenizer's last token.
        return self._tokenizer.piece(token) if self._tokenizer and token < len(self._tokenizer) else b""

    def _control_spelling(self, token: int) -> str:
        if self._tokenizer and token in self._tokenizer.control_ids:
            return self._tokenizer.spelling(token).decode(errors="replace")
        return ""

    def _report(self, text: str, last: bool = False) -> None:
        self._text.append(text)
        if self.reports_progress and (text or (last and len(self._logprobs) > self._reported_logprobs)):
            self.listener(Progress(text, self._logprobs[self._reported_logprobs :]))
            self._reported_logprobs = len(self._logprobs)

    def _finish(self, reason: FinishReason) -> None:
        self._report(self._filter.flush(), last=True)
        processed = len(self.prompt) - self.cached_tokens
        timings = Timings(
            self._load_seconds,
            processed / (self._first_pick - self._started) if self._picks else 0.0,
            (self._picks - 1) / (self._last_pick - self._first_pick) if self._picks > 1 else 0.0,
        )
        result = Result(
            text="".join(self._text),
            tokens=self.history[len(self.prompt) :],
            prompt_tokens=self.prompt,
            finish_reason=reason,
            timings=timings,
            loop=self._loop,
            logprobs=None if self._options.logprobs is None else self._logprobs,
            cached_tokens=self.cached_tokens,
            dropped_messages=self.dropped_messages,
        )
        if self._constraint and reason == "eos":  # a large reply takes a while to check, and others are waiting
            threading.Thread(target=self._validate, args=(result,), name="ternary-schema", daemon=True).start()
        else:
            self.listener(result)
        self.done = True  # last, so that a failure before it is still reported

    def _validate(self, result: Result) -> None:
        assert self._constraint
        try:
            with forks_wait():
                self._constraint.validate(result.text)
            self.listener(result)
        except BaseException as error:
            self._tell_failure(error)

    def _tell_failure(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):  # a broken listener must not keep the others from being told
            self.listener(out_of_memory(error) if isinstance(error, MemoryError) else error)


def _token_logprob(token: int, logprobs: np.ndarray, alternatives: int) -> TokenLogprob:
    count = min(alternatives, len(logprobs))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((other, float(logprobs[other])) for other in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprob(token, float(logprobs[token]), top)
