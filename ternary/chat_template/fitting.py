"""Fitting a conversation into the context."""

import bisect
import itertools

from ternary.chat_template.messages import Message, Messages, check_messages
from ternary.chat_template.prompts import Prompter
from ternary.errors import ContextError
from ternary.tokenizer import Tokenizer

MAX_MESSAGES = 100_000
MAX_CHARACTERS = 1 << 23
_REPLY_TOKENS = 512


def whole_conversation(prompter: Prompter, messages: Messages, context: int) -> list[int]:
    if ids := _encode_within(prompter, messages, context - 1):
        return ids
    raise ContextError(
        f"the conversation leaves no room for a reply in the context of {context} tokens: "
        "shorten it, or raise the context (-c, n_ctx)"
    )


def fit_conversation(
    prompter: Prompter, tokenizer: Tokenizer, messages: Messages, context: int, max_tokens: int | None
) -> tuple[list[int], int]:
    """The prompt, and how many of the oldest messages were left out to keep room for a reply.

    Turns go whole, starting from a user message. The opening system messages and the last turn always stay.
    """
    reply = max_tokens if max_tokens is not None and max_tokens >= 0 else _REPLY_TOKENS
    room = context - max(1, min(reply, context // 4))
    if ids := _encode_within(prompter, messages, room):
        return ids, 0
    messages = _checked(messages)
    opening = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
    starts = _starts(prompter, tokenizer, messages, opening, context)

    def starting_at(start: int, most: int) -> list[int] | None:
        return _encode_within(prompter, [*messages[:opening], *messages[start:]], most)

    start = starts[bisect.bisect_left(starts[:-1], True, key=lambda start: bool(starting_at(start, room)))]
    if ids := starting_at(start, context - 1):
        return ids, start - opening
    raise ContextError(
        f"the system prompt and the last turn leave no room for a reply in the context of {context} tokens (-c, n_ctx)"
    )


def _encode_within(prompter: Prompter, messages: Messages, most: int) -> list[int] | None:
    try:
        return prompter.encode(messages, most)
    except ContextError:
        return None


def _checked(messages: Messages) -> list[Message]:
    """The template stops reading where the context is full, but dropping looks at every message."""
    if len(messages) > MAX_MESSAGES:
        raise ContextError(f"the conversation has {len(messages)} messages, more than the limit of {MAX_MESSAGES}")
    checked = check_messages(messages, None)
    if (size := sum(len(_text(message)) for message in checked)) > MAX_CHARACTERS:
        raise ContextError(f"the conversation has {size} characters, more than the limit of {MAX_CHARACTERS}")
    return checked


def _text(message: Message) -> str:
    """About what a template writes of an earlier message."""
    return message["content"] + "".join(str(call["function"]) for call in message.get("tool_calls", ()))


def _starts(prompter: Prompter, tokenizer: Tokenizer, messages: list[Message], opening: int, context: int) -> list[int]:
    """Where what is kept may start: marks about half the room apart, then each turn after the last of them.

    A mark depends only on the messages before it. So a conversation that grows keeps its start for many turns, and
    with it the cached prefix, though nothing is remembered between calls.
    """
    exchange = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    question = len(prompter.encode(exchange[:1]))
    markup = max(1, (len(prompter.encode(exchange)) - question) // 2 - 1)
    tools = question - len(prompter.template.encode(exchange[:1]))

    def size(message: Message) -> int:
        try:
            return markup + len(tokenizer.encode(_text(message), add_bos=False, limit=context))
        except ContextError:
            return context

    before = [0, *itertools.accumulate(map(size, messages))]
    spacing = (context * 3 // 4 - tools - before[opening]) // 2
    turns = [index for index in range(opening + 1, len(messages)) if messages[index]["role"] == "user"]
    marks = [opening]
    for turn in turns:
        if before[turn] - before[marks[-1]] >= spacing:
            marks.append(turn)
    return marks + [turn for turn in turns if turn > marks[-1]]
