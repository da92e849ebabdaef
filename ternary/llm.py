"""The public face of the package."""

import contextlib
import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, overload

import numpy as np

from ternary.chat_template.messages import Messages
from ternary.engine.forks import forks_wait
from ternary.engine.generation import Generation
from ternary.engine.loaded import LoadedModel
from ternary.engine.requests import Text
from ternary.engine.results import Result
from ternary.engine.scheduler import MAX_SLOTS
from ternary.engine.stream import Stream
from ternary.errors import ClosedError, TernaryError, translated_errors
from ternary.evaluation import scores, vectors
from ternary.evaluation.perplexity import Perplexity, measure_perplexity
from ternary.model.config import MAX_CONTEXT
from ternary.model.file import open_model
from ternary.sampling.checks import brief, check_integer
from ternary.system import cpus
from ternary.system.hub import resolve_model

MAX_TEXTS = 1_000_000  # in a list of prompts, conversations, continuations or texts to embed
_QUEUED_PROMPTS = 1024  # each takes memory while it waits


class LLM:
    """A GGUF model, ready to run. Any thread may call it; `close` frees its threads and memory.

    `model` is a path or `hf:owner/repo[/file]`. `n_threads` defaults to the fast cores. `n_ctx` defaults to the
    model's own context up to 32,768, and 0 means all of it. `n_parallel` sequences are generated in one pass.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        n_threads: int | None = None,
        n_ctx: int | None = None,
        *,
        n_parallel: int = 8,
        full_head: bool = False,
        kernel_config: str | os.PathLike[str] | None = None,
        i2s_layout: Literal["x86", "arm"] | None = None,
        ignore_keys: Sequence[str] = (),
        chat_template: str | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise TernaryError(f"the model must be a path or hf:owner/repo[/file], not {brief(model)}")
        n_threads = None if n_threads is None else check_integer("n_threads", n_threads, -1)
        n_ctx = None if n_ctx is None else check_integer("n_ctx", n_ctx, 0, MAX_CONTEXT)
        n_parallel = check_integer("n_parallel", n_parallel, 1, MAX_SLOTS)
        threads, path = cpus.thread_count(n_threads), resolve_model(model)
        callers_error = sys.exception()
        try:
            with translated_errors(), contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(open_model(path, kernel_config, i2s_layout, ignore_keys))
                loaded = LoadedModel(file, threads, n_ctx, n_parallel, full_head, chat_template)
                on_failure.pop_all()
        except BaseException as error:
            _clear_frames(error, callers_error)
            raise
        self.path = path.absolute()
        self.n_threads, self.n_ctx, self.n_vocab = threads, loaded.context, loaded.config.vocabulary
        self.isa = loaded.isa.name
        self._open: LoadedModel | None = loaded
        self._stop = weakref.finalize(self, loaded.stop)
        self._rebuild = partial(
            type(self),
            self.path if isinstance(model, os.PathLike) or Path(model) == path else model,
            n_threads,
            n_ctx,
            n_parallel=n_parallel,
            full_head=full_head,
            kernel_config=kernel_config and Path(kernel_config).absolute(),
            i2s_layout=i2s_layout,
            ignore_keys=tuple(ignore_keys),
            chat_template=chat_template,
        )

    def close(self) -> None:
        loaded, self._open = self._open, None
        if loaded:
            loaded.close()
            self._stop.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[], LLM], tuple[()]]:
        return self._rebuild, ()

    def __repr__(self) -> str:
        return f"LLM({str(self.path)!r}, n_threads={self.n_threads}, n_ctx={self.n_ctx})"

    @translated_errors()
    @forks_wait()
    def tokenize(self, text: str, add_bos: bool = True, special: bool = False) -> list[int]:
        """BOS is added only if the model uses one. With `special`, the text may spell control tokens."""
        return self.loaded.tokenizer.encode(text, add_bos=add_bos, special=special)

    def detokenize(self, ids: Sequence[int] | np.ndarray) -> str:
        tokenizer = self.loaded.tokenizer
        return tokenizer.decode([token for token in self.loaded.ids(ids) if token < len(tokenizer)])

    @overload
    def generate(self, prompt: list[str] | list[list[int]], *, special: bool = ..., **options: Any) -> list[Result]: ...
    @overload
    def generate(self, prompt: Text, *, special: bool = ..., **options: Any) -> Result: ...
    @translated_errors()
    def generate(self, prompt: Any, *, special: bool = True, **options: Any) -> Result | list[Result]:
        """Continue a prompt (text or token ids), or each of a list of prompts. See `GenerationOptions`."""
        several = isinstance(prompt, list | tuple) and not (prompt and isinstance(prompt[0], int | np.integer))
        settings = self.loaded.options(options)
        prompts = [self.loaded.prompt_ids(one, special=special) for one in (_listed(prompt) if several else [prompt])]
        results = self._results(self.loaded.generation(ids, settings) for ids in prompts)
        return results if several else results[0]

    @translated_errors()
    def stream(self, prompt: Text, *, special: bool = True, **options: Any) -> Stream:
        """As `generate`, but gives the text piece by piece."""
        ids = self.loaded.prompt_ids(prompt, special=special)
        return self._stream(self.loaded.generation(ids, self.loaded.options(options)))

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = ..., truncate: bool = ..., **options: Any
    ) -> Result: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], truncate: bool = ..., **options: Any) -> Stream: ...
    @overload
    def chat(self, messages: Sequence[Messages], *, truncate: bool = ..., **options: Any) -> list[Result]: ...
    @translated_errors()
    def chat(
        self, messages: Any, *, stream: bool = False, truncate: bool = False, **options: Any
    ) -> Result | Stream | list[Result]:
        """The reply to a list of {"role": ..., "content": ...}, or to each of several lists. See `ChatOptions`.

        With `truncate`, old turns go to make room.
        """
        several = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        settings = self.loaded.chat_options(options)
        if stream:
            if several:
                raise TernaryError("stream=True takes one conversation, not a list of them")
            return self._stream(self.loaded.chat_generation(messages, settings, truncate))
        conversations = _listed(messages) if several else [messages]
        results = self._results(self.loaded.chat_generation(each, settings, truncate) for each in conversations)
        return results if several else results[0]

    @translated_errors()
    def logits(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """float32 (len(ids), vocabulary): row i predicts the token after ids[i]."""
        return scores.all_logits(self.loaded.engine(), self.loaded.prompt_ids(ids))

    @translated_errors()
    def score(self, context: Text, continuations: Sequence[Text]) -> list[scores.Score]:
        """How likely each continuation is after the context, which is computed once."""
        if isinstance(continuations, str) or not isinstance(continuations, Iterable):
            raise TernaryError("continuations must be a list, even of one")
        model = self.loaded
        tails = [model.prompt_ids(each, continues=True) for each in _listed(continuations)]
        return scores.score(model.engine(), model.prompt_ids(context), tails)

    @translated_errors()
    def perplexity(
        self,
        text: str,
        n_ctx: int | None = None,
        chunks: int | None = None,
        *,
        stride: int | None = None,
        against: LLM | None = None,
        progress: Callable[[int, int, float], None] | None = None,
    ) -> Perplexity:
        """As llama-perplexity, in windows of `n_ctx` (512). `progress` gets windows done, total, and the figure."""
        if not isinstance(against, LLM | None):
            raise TernaryError(f"against must be an LLM, not {type(against).__name__}")
        size = min(512, self.n_ctx) if n_ctx is None else n_ctx
        return measure_perplexity(
            self.loaded, text, size, chunks, stride, against.loaded if against else None, progress
        )

    @translated_errors()
    def embed(
        self,
        texts: str | Sequence[Text],
        pooling: vectors.Pooling | None = None,
        normalize: bool = True,
        *,
        prefix: str = "",
    ) -> np.ndarray:
        """float32 (len(texts), width) from the final hidden states; one string gives one vector.

        `prefix` goes before each text, as the instruction that some models want for a query.
        """
        listed = _listed(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
        if not isinstance(prefix, str):
            raise TernaryError(f"prefix must be a string, not {brief(prefix)}")
        if prefix and not all(isinstance(text, str) for text in listed):
            raise TernaryError("a prefix goes only before texts, not before token ids")
        ids = [self.loaded.embedding_ids(prefix + text if isinstance(text, str) else text) for text in listed]
        found = vectors.embed(self.loaded.engine(), ids, pooling, normalize)
        return found[0] if isinstance(texts, str) else found

    @property
    def loaded(self) -> LoadedModel:
        """For the package's own front ends; not part of the API."""
        if self._open is None:
            raise ClosedError
        return self._open

    def _start(self, *generations: Generation) -> None:
        self.loaded.engine().start(*generations)

    def _stream(self, generation: Generation) -> Stream:
        generation.reports_progress = True
        stream = Stream(generation, self._start)
        self._start(generation)
        return stream

    def _results(self, generations: Iterator[Generation]) -> list[Result]:
        results: list[Result] = []
        while queued := list(itertools.islice(generations, _QUEUED_PROMPTS)):
            with contextlib.ExitStack() as stack:
                streams = [stack.enter_context(Stream(generation, self._start)) for generation in queued]
                self._start(*queued)
                results += [stream.wait() for stream in streams]
        return results


def _listed[T](texts: Iterable[T]) -> list[T]:
    listed = list(itertools.islice(texts, MAX_TEXTS + 1))
    if len(listed) > MAX_TEXTS:
        raise TernaryError(f"the list has more than the limit of {MAX_TEXTS:,} texts: pass it in parts")
    return listed


def _clear_frames(error: BaseException | None, until: BaseException | None) -> None:
    """The variables in a traceback would keep the file mapped, and Windows would not let it be replaced."""
    while error is not None and error is not until:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
