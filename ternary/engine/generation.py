"""One sequence being generated: what it feeds the model next, and what it does with each set of logits."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Hashable

import numpy as np

from ternary.engine.delivery import Delivery
from ternary.engine.drafts import Drafter
from ternary.engine.forks import forks_wait
from ternary.engine.options import GenerationOptions
from ternary.engine.reply.form import Form
from ternary.engine.reply.reader import Reader
from ternary.engine.results import Event, FinishReason, Paused, Progress, Result, Timings, TokenLogprob, ToolCall
from ternary.engine.watching import Watching
from ternary.errors import ContextError, TernaryError, out_of_memory
from ternary.model.head import Head
from ternary.sampling import Candidates, Sampler
from ternary.sampling.probabilities import log_softmax
from ternary.tokenizer import Tokenizer


class Generation:
    """Made by the caller's thread, then touched only by the engine's, except for `cancel`."""

    def __init__(
        self,
        prompt: list[int],
        options: GenerationOptions,
        tokenizer: Tokenizer | None,
        form: Form,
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
        self._options, self._form, self._load_seconds = options, form, load_seconds
        limit = options.max_tokens if options.max_tokens not in (None, -1) else math.inf
        assert limit is not None
        self._end = int(min(len(prompt) + limit, context))
        self._end_reason: FinishReason = "length" if len(prompt) + limit <= context else "context"
        self.stop_ids = tokenizer.stop_ids if tokenizer else frozenset[int]()
        self._reader, self._delivery = Reader(form, tokenizer), Delivery()
        piece = self._reader.piece if tokenizer else None
        self._watch = Watching(options.on_loop, prompt, piece, self._reader.vouched if form.has_grammar else None)
        self._drafter = Drafter() if options.draft else None
        self._sampler = Sampler(options, vocabulary, piece, self._watch.stages, self._banned(tokenizer))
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

    def cycle_guesses(self, most: int) -> list[int]:
        """The rest of a suspected loop, which is sure enough to be worth a long pass."""
        return self._watch.guess(min(most, self._end - len(self.history) - 1)) if self._drafter else []

    def is_likely_to_go_on(self) -> bool:
        """Whether the next token will need a pass, unless it is one of `stop_ids` or settles a loop."""
        if self.done or self._form.stops or self._form.calls or len(self.history) + 1 >= self._end:
            return False
        return not (self.cycle_guesses(1) or self.reader_is_behind())

    def advance(self, head: Head, row: int, feed: Callable[[int], None] | None = None) -> int | None:
        """Choose the next token from one of the head's rows. None if the history has been rewound instead.

        `feed` is given the token before its text is looked at, unless it ends the reply or has guesses to go with it.
        """
        logprobs = None if self._options.logprobs is None else log_softmax(head.logits(row))
        token = self._choose(head, row)
        self._last_pick, self._picks = time.perf_counter(), self._picks + 1
        self._first_pick = self._first_pick or self._last_pick
        if (token in self.stop_ids and not self._options.ignore_eos) or self._reader.ends_before(token):
            self._finish("eos")
            return token
        self.history.append(token)
        if self._drafter:
            self._drafter.observe(self.history)
        if feed and not self.guesses(1):
            feed(token)
        entry = None if logprobs is None else token_logprob(token, logprobs, self._options.logprobs or 0)
        return token if self._read(token, entry) else None

    def _choose(self, head: Head, row: int) -> int:
        reader = self._reader
        if reader.forced:
            return reader.forced[0]
        candidates = Candidates(*head.candidates(row, self._sampler.needs(self.history), reader.allowed()))
        token = self._sampler.pick(candidates, self.history)
        if not 0 <= token < head.vocabulary:
            raise TernaryError(f"a sampling stage chose token {token}, which the model does not have")
        if token in self.stop_ids and reader.is_reasoning and self._form.demands_answer:
            reader.close_reasoning()
            return reader.forced[0]
        return token

    def _read(self, token: int, logprob: TokenLogprob | None) -> bool:
        """Add the history's last token to the reply. False if it has been taken back, with others."""
        reader, watch = self._reader, self._watch
        section = reader.section
        self._delivery.hold(token, logprob, reader.push(token))
        if reader.section != section:  # whatever repeated, the model has left it
            watch.restart(self.history, reader.is_calling)
        kept = watch.push(token) if reader.section == section and not reader.forced else None
        if reader.stopped or reader.ended:
            self._finish("eos")
            return True
        if kept is not None and watch.escapes:
            self._rewind(kept)
            return False
        at_limit = len(self.history) == self._end
        if kept is None and at_limit:
            kept = watch.at_limit()
        if kept is not None and reader.is_reasoning and len(self.prompt) + kept < self._end:
            self._rewind(kept)
            reader.close_reasoning()
            watch.restart(self.history, False)
            return False
        if kept is not None or at_limit:
            self._finish(self._end_reason if kept is None else "loop", kept)
        else:
            self._report(self._delivery.release(watch.settled))
        return True

    def _rewind(self, kept: int) -> None:
        """The random numbers go on from where they are: one was drawn for each choice, however passes were cut."""
        del self.history[len(self.prompt) + kept :]
        self._keep(kept)
        if self._drafter:
            self._drafter = Drafter()

    def _keep(self, kept: int) -> None:
        self._report(self._delivery.release(kept))
        self._delivery.drop_held()
        self._reader.restart(self._delivery.tokens)

    def _banned(self, tokenizer: Tokenizer | None) -> list[int]:
        return [
            *(tokenizer.suppressed_ids if tokenizer else ()),
            *(self.stop_ids if self._options.ignore_eos else ()),
            *self._form.banned,
        ]

    def _report(self, reports: list[Progress]) -> None:
        if self.reports_progress:
            for progress in reports:
                self.listener(progress)

    def _finish(self, reason: FinishReason, kept: int | None = None) -> None:
        delivery, reader = self._delivery, self._reader
        if kept is not None:
            self._keep(kept)
        self._report(delivery.release(None) + delivery.flush(reader.flush()))
        calls = delivery.calls
        if reader.stopped:
            reason = "stop"
        elif reason == "eos" and calls:
            reason = "tool_calls"
        processed = len(self.prompt) - self.cached_tokens
        timings = Timings(
            self._load_seconds,
            processed / (self._first_pick - self._started) if self._picks else 0.0,
            (self._picks - 1) / (self._last_pick - self._first_pick) if self._picks > 1 else 0.0,
        )
        result = Result(
            text=delivery.text,
            tokens=delivery.tokens,
            prompt_tokens=self.prompt,
            finish_reason=reason,
            timings=timings,
            loop=self._watch.loop,
            logprobs=None if self._options.logprobs is None else delivery.logprobs,
            cached_tokens=self.cached_tokens,
            dropped_messages=self.dropped_messages,
            reasoning=delivery.reasoning,
            tool_calls=calls,
            reasoning_tokens=reader.reasoning_tokens,
            continued=self._form.continued,
        )
        whole_calls = calls[: reader.whole_calls]
        reader.release()
        if whole_calls or (self._form.answer and reason == "eos"):
            # A large reply takes a while to check, and others are waiting.
            arguments = result, whole_calls
            threading.Thread(target=self._validate, args=arguments, name="ternary-schema", daemon=True).start()
        else:
            self.listener(result)
        self.done = True  # last, so that a failure before it is still reported

    def _validate(self, result: Result, whole_calls: list[ToolCall]) -> None:
        try:
            with forks_wait():
                self._form.validate(result.text if result.finish_reason == "eos" else None, whole_calls)
            self.listener(result)
        except BaseException as error:
            self._tell_failure(error)

    def _tell_failure(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):  # a broken listener must not keep the others from being told
            self.listener(out_of_memory(error) if isinstance(error, MemoryError) else error)


def token_logprob(token: int, logprobs: np.ndarray, alternatives: int) -> TokenLogprob:
    count = min(alternatives, len(logprobs))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((other, float(logprobs[other])) for other in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprob(token, float(logprobs[token]), top)
