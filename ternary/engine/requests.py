"""From what a caller asks to what the engine runs: token ids, options and generations, checked and within limits."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ggufio import GGUFFile
from ternary.chat_template import ChatTemplate
from ternary.chat_template.abilities import Abilities
from ternary.chat_template.fitting import fit_conversation, whole_conversation
from ternary.chat_template.messages import Messages
from ternary.chat_template.prompts import Prompter
from ternary.engine.forks import forks_wait
from ternary.engine.generation import Generation
from ternary.engine.options import ChatOptions, GenerationOptions
from ternary.engine.reply.form import Form
from ternary.engine.reply.forms import Forms
from ternary.errors import ContextError, TernaryError
from ternary.model.config import Config
from ternary.sampling.checks import brief
from ternary.sampling.file_defaults import file_defaults
from ternary.tokenizer import Tokenizer

Text = str | Sequence[int] | np.ndarray


class RequestReader:
    """The part of a loaded model that needs no weights. It runs on callers' threads."""

    def __init__(
        self, file: GGUFFile, tokenizer: Tokenizer | None, config: Config, context: int, chat_template: str | None
    ) -> None:
        self.file, self.context, self.load_seconds = file, context, 0.0
        self._tokenizer, self._vocabulary, self._template_source = tokenizer, config.vocabulary, chat_template
        self.config, self._forms = config, Forms(tokenizer, config.vocabulary)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise TernaryError(f"{self.file.path.name} has no tokenizer, so it takes only token ids")
        return self._tokenizer

    @property
    def chat_template(self) -> ChatTemplate:
        with forks_wait():
            return self._chat_template

    def ids(self, text: Text) -> list[int]:
        """Text of any length as tokens, or given tokens once they are checked."""
        with forks_wait():
            return self.tokenizer.encode(text) if isinstance(text, str) else self._checked(text)

    def prompt_ids(self, text: Text, *, special: bool = False, continues: bool = False) -> list[int]:
        """As `ids`, but what is longer than the context is refused before all of it has been read."""
        if not isinstance(text, str):
            return self._checked(text, self.context)
        with self._tokenizing():
            if continues:
                return self.tokenizer.encode_continuation(text, limit=self.context)
            return self.tokenizer.encode(text, special=special, limit=self.context)

    def embedding_ids(self, text: Text) -> list[int]:
        """A text gets EOS if the file asks for it. Given ids stay as they are."""
        if not isinstance(text, str):
            return self._checked(text, self.context)
        with self._tokenizing():
            return self.tokenizer.encode(text, add_eos=True, limit=self.context)

    def file_options(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The file's sampling defaults that the caller's options leave in force."""
        return file_defaults(self.file.metadata, keywords)

    @forks_wait()
    def options(self, keywords: Mapping[str, Any]) -> GenerationOptions:
        """The caller's options, over the file's sampling defaults."""
        return GenerationOptions.from_keywords({**self.file_options(keywords), **keywords})

    @forks_wait()
    def chat_options(self, keywords: Mapping[str, Any]) -> ChatOptions:
        return ChatOptions.from_keywords({**self.file_options(keywords), **keywords})

    @forks_wait()
    def generation(self, prompt: list[int], options: GenerationOptions, form: Form | None = None) -> Generation:
        self._check_generates()
        form = form or self._forms.plain(options)
        return Generation(prompt, options, self._tokenizer, form, self._vocabulary, self.context, self.load_seconds)

    @forks_wait()
    def chat_generation(self, messages: Messages, options: GenerationOptions, truncate: bool = False) -> Generation:
        """Without `truncate`, a conversation that leaves no room for a reply raises ContextError."""
        self._check_generates()
        chat = options if isinstance(options, ChatOptions) else ChatOptions(**vars(options))
        # A model that is shown a tool which it may not call writes nonsense in place of the call.
        tools = chat.offer.definitions if chat.offer.callable else []
        prompter = Prompter(self.chat_template, self._abilities, tools, self._variables(chat))
        if truncate:
            ids, dropped = fit_conversation(prompter, self.tokenizer, messages, self.context, chat.max_tokens)
        else:
            ids, dropped = whole_conversation(prompter, messages, self.context), 0
        generation = self.generation(ids, chat, self._forms.chat(chat, prompter, messages, ids))
        generation.dropped_messages = dropped
        return generation

    def _check_generates(self) -> None:
        if not self.config.generates:
            raise TernaryError(f"{self.file.path.name} is an embedding model, which cannot write text: use embed")

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        variables = dict(options.chat_template_kwargs or {})
        if options.thinks is not None:
            variables["enable_thinking"] = options.thinks
        if options.reasoning_effort == "none":
            variables.pop("reasoning_effort", None)
        elif options.reasoning_effort:
            variables["reasoning_effort"] = self._abilities.nearest_effort(options.reasoning_effort)
        return variables

    def _checked(self, text: Sequence[int] | np.ndarray, limit: int | None = None) -> list[int]:
        listed = text.ndim == 1 if isinstance(text, np.ndarray) else isinstance(text, Sequence)
        if not listed or isinstance(text, bytes | bytearray):
            raise TernaryError(f"expected a string or a list of token ids, not {type(text).__name__}")
        if limit is not None and len(text) > limit:
            raise ContextError(f"{len(text)} tokens are more than the context of {limit} (-c, n_ctx)")
        ids = text.tolist() if isinstance(text, np.ndarray) else text
        for token in ids:
            if not isinstance(token, int | np.integer) or not 0 <= token < self._vocabulary:
                raise TernaryError(f"token ids run from 0 to {self._vocabulary - 1}, and {brief(token)} is not one")
        return list(map(int, ids))

    @contextlib.contextmanager
    def _tokenizing(self) -> Iterator[None]:
        try:
            with forks_wait():
                yield
        except ContextError:
            raise ContextError(f"the text is longer than the context of {self.context} tokens (-c, n_ctx)") from None

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.file.metadata, self.tokenizer, self._template_source)

    @cached_property
    def _abilities(self) -> Abilities:
        return Abilities(self.chat_template)
