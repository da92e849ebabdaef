"""From a completion or chat request to its generations."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ternary.engine.generation import Generation
from ternary.engine.loaded import LoadedModel
from ternary.engine.options import ChatOptions, GenerationOptions
from ternary.server.errors import ApiError
from ternary.server.fields import SCOPE, Fields, read_fields, refuse_the_rest, take, take_texts, token_ids
from ternary.server.messages import take_messages
from ternary.server.options import CONSTRAINTS, take_options
from ternary.server.settings import Settings

MAX_CHOICES = 128
MAX_LOGPROBS = 1 << 24  # that one request could come to


@dataclass
class Completion:
    chat: bool
    choices_per_prompt: int = 1
    stream: bool = False
    stream_usage: bool = False
    echo: bool = False
    options: GenerationOptions = field(default_factory=GenerationOptions)
    generations: list[Generation] = field(default_factory=list)  # one for each choice
    prompt_texts: list[str] = field(default_factory=list)  # only where the reply needs them

    @property
    def is_constrained(self) -> bool:
        return any(getattr(self.options, name) is not None for name in CONSTRAINTS)


def parse_completion(body: bytes, job: Completion, model: LoadedModel, settings: Settings) -> Iterator[None]:
    """Fills `job` in steps, between which it can be dropped."""
    yield from fill_completion(read_fields(body), job, model, settings)


def fill_completion(fields: Fields, job: Completion, model: LoadedModel, settings: Settings) -> Iterator[None]:
    job.stream = take(fields, "stream", bool, False)
    job.choices_per_prompt = count = take(fields, "n", int, 1)
    job.stream_usage = take(take(fields, "stream_options", dict, {}), "include_usage", bool, False)
    job.echo = not job.chat and take(fields, "echo", bool, False)
    prompts: list[Any] = (
        [take_messages(fields, settings.system_prompt)] if job.chat else take_texts(fields, "prompt", MAX_CHOICES)
    )
    if not 0 < count * len(prompts) <= MAX_CHOICES:
        raise ApiError(400, f"n times the number of prompts must be from 1 to {MAX_CHOICES}", "n")
    truncate = job.chat and take(fields, "truncate", bool, False)
    scope, reuses_prefix = _scope(fields), take(fields, "cache_prompt", bool, True)
    keywords = take_options(fields, job.chat, settings.defaults)
    job.options = options = model.chat_options(keywords) if job.chat else model.options(keywords)
    refuse_the_rest(fields)
    _check_reply_size(job, count * len(prompts), model.context)
    for prompt in prompts:
        if not job.chat:
            ids = token_ids(model, prompt, partial(model.prompt_ids, special=True))
            if job.echo or options.logprobs is not None:
                job.prompt_texts.append(_text(model, prompt))
        for index in range(count):
            if job.generations:  # not after the last, which would cost a small request a turn among large ones
                yield
            own = options if options.seed is None else dataclasses.replace(options, seed=options.seed + index)
            generation = (
                model.chat_generation(prompt, own, truncate)
                if isinstance(own, ChatOptions)
                else model.generation(ids, own)
            )
            generation.cache_scope, generation.reuses_prefix = scope, reuses_prefix
            job.generations.append(generation)
    _check_reply_size(job, len(job.generations), model.context)  # with the prompts that are echoed


def _text(model: LoadedModel, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    return model.tokenizer.decode(token for token in prompt if token < len(model.tokenizer))


def _scope(fields: Fields) -> bytes:
    names = [fields.pop(name) if type(fields.get(name)) is int else take(fields, name, str, None) for name in SCOPE]
    return hashlib.sha256(json.dumps(names).encode()).digest()


def _check_reply_size(job: Completion, choices: int, context: int) -> None:
    limit, alternatives = job.options.max_tokens, job.options.logprobs
    written = choices * (context if limit is None or limit < 0 else min(limit, context))
    echoed = sum(len(generation.prompt) for generation in job.generations) * job.echo
    if alternatives is not None and (most := (written + echoed) * (1 + alternatives)) > MAX_LOGPROBS:
        cause = f"the reply could hold {most} log-probabilities, more than the limit of {MAX_LOGPROBS}"
        raise ApiError(400, f"{cause}: set a lower max_tokens", "max_tokens")
