"""Fitting a conversation into the context."""

import bisect
from collections.abc import Mapping, Sequence

from ternary.chat_template.template import ChatTemplate
from ternary.errors import ContextError

Messages = Sequence[Mapping[str, str]]
_REPLY_TOKENS = 512


def fit_conversation(
    template: ChatTemplate, messages: Messages, context: int, max_tokens: int | None
) -> tuple[list[int], int]:
    """The prompt, and how many of the oldest messages were left out to keep room for a reply.

    Turns go whole, starting from a user message. The opening system messages and the last turn always stay.
    """
    reply = max_tokens if max_tokens is not None and max_tokens >= 0 else _REPLY_TOKENS
    room = context - min(reply, context // 4)
    ids = template.encode(messages)
    if len(ids) <= room:
        return ids, 0
    opening = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
    turns = [index for index in range(opening + 1, len(messages)) if messages[index]["role"] == "user"]

    def starting_at(turn: int) -> list[int]:
        return template.encode([*messages[:opening], *messages[turn:]])

    start = opening
    if turns:
        start = turns[bisect.bisect_left(turns[:-1], True, key=lambda turn: len(starting_at(turn)) <= room)]
        ids = starting_at(start)
    if len(ids) >= context:
        raise ContextError(
            f"the system prompt and the last turn take {len(ids)} tokens, "
            f"which leaves no room in the context of {context} (-c, n_ctx)"
        )
    return ids, start - opening
