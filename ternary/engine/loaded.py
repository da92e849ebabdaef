"""An open model file with its weights in memory, and the engine that runs it in this process."""

import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ggufio import GGUFFile
from ternary.chat_template import ChatTemplate
from ternary.chat_template.fitting import Messages, fit_conversation, whole_conversation
from ternary.engine.generation import Generation
from ternary.engine.options import GenerationOptions
from ternary.engine.thread import Engine
from ternary.errors import TernaryError
from ternary.kernels import isa
from ternary.model.config import MAX_CONTEXT, read_config
from ternary.model.weights import load_weights
from ternary.sampling.file_defaults import file_defaults
from ternary.tokenizer import Tokenizer, has_tokenizer

if TYPE_CHECKING:
    from ternary.engine.grammar import JsonGrammars

DEFAULT_CONTEXT = 32768
_SLOW_TO_LOAD_BYTES = 64 << 20
Text = str | Sequence[int] | np.ndarray

log = logging.getLogger(__name__)


class LoadedModel:
    def __init__(
        self,
        file: GGUFFile,
        threads: int,
        context: int | None,
        slots: int,
        full_head: bool,
        chat_template: str | None,
    ) -> None:
        started = time.perf_counter()
        self.file, self.threads, self.slots, self.isa = file, threads, slots, isa.choose()
        self.config = config = read_config(file)
        self.context = context or min(config.context, DEFAULT_CONTEXT if context is None else MAX_CONTEXT)
        self._tokenizer = read_tokenizer(file, config.vocabulary)
        self._template_source = chat_template
        if sum(tensor.nbytes for tensor in file.tensors.values()) >= _SLOW_TO_LOAD_BYTES:
            log.info("loading %s", file.path.name)
        self.weights = load_weights(file, config, self.isa, threads, full_head)
        self._engines: dict[int, Engine] = {}
        self._locks: dict[int, threading.Lock] = {}
        self.engine()
        self.load_seconds = time.perf_counter() - started

    def engine(self) -> Engine:
        """A forked process inherits the weights but no threads, so it gets an engine of its own."""
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if process not in self._engines:
                engine = Engine(self.config, self.weights, self.isa, self.threads, self.context, self.slots)
                self._engines = {process: engine}
            return self._engines[process]

    def stop(self) -> None:
        for engine in self._engines.values():
            engine.stop()

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()
        self.file.close()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise TernaryError(f"{self.file.path.name} has no tokenizer, so it takes only token ids")
        return self._tokenizer

    def ids(self, text: Text, *, special: bool = False, continues: bool = False) -> list[int]:
        """Text as tokens, or given tokens once they are checked."""
        if isinstance(text, str):
            return (
                self.tokenizer.encode_continuation(text) if continues else self.tokenizer.encode(text, special=special)
            )
        ids = text.tolist() if isinstance(text, np.ndarray) else text
        if not isinstance(ids, Sequence) or isinstance(ids, bytes | bytearray):
            raise TernaryError(f"expected a string or a list of token ids, not {type(text).__name__}")
        for token in ids:
            if not isinstance(token, int | np.integer) or not 0 <= token < self.config.vocabulary:
                raise TernaryError(
                    f"token ids run from 0 to {self.config.vocabulary - 1}, and {token!r:.40} is not one"
                )
        return list(map(int, ids))

    def prompt_ids(self, text: Text, *, special: bool = False) -> list[int]:
        """As `ids`, but what is longer than the context is refused before all of it has been read."""
        if isinstance(text, str):
            return self.tokenizer.encode(text, special=special, limit=self.context)
        return self.ids(text)

    def embedding_ids(self, text: Text) -> list[int]:
        """A text gets EOS if the file asks for it. Given ids stay as they are."""
        if isinstance(text, str):
            return self.tokenizer.encode(text, add_eos=True, limit=self.context)
        return self.prompt_ids(text)

    def options(self, keywords: Mapping[str, Any]) -> GenerationOptions:
        """The caller's options, over the file's sampling defaults."""
        return GenerationOptions.from_keywords(file_defaults(self.file.metadata, keywords) | dict(keywords))

    def generation(self, prompt: list[int], options: GenerationOptions) -> Generation:
        constraint = None if options.json_schema is None else self._grammars.constraint(options.json_schema)
        vocabulary = self.config.vocabulary
        return Generation(prompt, options, self._tokenizer, constraint, vocabulary, self.context, self.load_seconds)

    def chat_generation(self, messages: Messages, options: GenerationOptions, truncate: bool = False) -> Generation:
        """Without `truncate`, a conversation that leaves no room for a reply raises ContextError."""
        if truncate:
            ids, dropped = fit_conversation(
                self.chat_template, self.tokenizer, messages, self.context, options.max_tokens
            )
        else:
            ids, dropped = whole_conversation(self.chat_template, messages, self.context), 0
        generation = self.generation(ids, options)
        generation.dropped_messages = dropped
        return generation

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.file.metadata, self.tokenizer, self._template_source)

    @cached_property
    def _grammars(self) -> "JsonGrammars":
        from ternary.engine.grammar import JsonGrammars

        return JsonGrammars(self.tokenizer, self.config.vocabulary)


def read_tokenizer(file: GGUFFile, vocabulary: int) -> Tokenizer | None:
    if not has_tokenizer(file.metadata):
        return None
    tokenizer = Tokenizer(file.metadata)
    if len(tokenizer) > vocabulary:
        raise TernaryError(f"the tokenizer has {len(tokenizer)} tokens, but the embedding has only {vocabulary} rows")
    return tokenizer
