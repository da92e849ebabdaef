"""What generation gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ternary.loops import Loop

FinishReason = Literal["eos", "length", "stop", "context", "loop", "tool_calls"]


@dataclass(frozen=True)
class TokenLogprob:
    """Under the model's own distribution, before any sampling stage."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens and their log-probabilities, best first


@dataclass(frozen=True)
class Timings:
    load_seconds: float
    prompt_tokens_per_second: float  # of the tokens that were not already in a cache
    tokens_per_second: float  # from the first token to the last; 0 if there were fewer than two


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class Result:
    text: str  # in a chat, only the answer
    tokens: list[int]
    prompt_tokens: list[int]
    finish_reason: FinishReason
    timings: Timings
    loop: Loop | None = None  # the one that was cut, escaped or warned of; `start` indexes `tokens`
    logprobs: list[TokenLogprob] | None = None
    cached_tokens: int = 0  # of the prompt, which did not have to be processed
    dropped_messages: int = 0  # in a chat, the oldest ones that no longer fitted in the context
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0  # the first so many of `tokens`
    continued: Mapping[str, Any] | None = None  # the assistant's last message, if the reply is the rest of it

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the conversation, or to put in place of one that was continued."""
        begun = self.continued or {}
        message: dict[str, Any] = {"role": "assistant", "content": begun.get("content", "") + self.text}
        if reasoning := begun.get("reasoning_content", "") + self.reasoning:
            message["reasoning_content"] = reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True)
class CallDelta:
    """A piece of a call's arguments. Only a call's first one has its `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(frozen=True)
class Progress:
    """What will not be taken back, and the log-probabilities of the tokens since the last report.

    At most one of `text`, `reasoning` and `call` is set.
    """

    text: str
    logprobs: list[TokenLogprob]
    reasoning: str = ""
    call: CallDelta | None = None


class Paused:
    """The reader has fallen behind. The generation has left its slot, and goes on when it is started again."""


Event = Progress | Paused | Result | BaseException
