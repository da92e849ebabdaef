"""What generation gives back."""

from dataclasses import dataclass
from typing import Literal

from ternary.loops import Loop

FinishReason = Literal["eos", "length", "stop", "context", "loop"]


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
class Result:
    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    finish_reason: FinishReason
    timings: Timings
    loop: Loop | None = None  # the one that was cut, escaped or warned of; `start` indexes `tokens`
    logprobs: list[TokenLogprob] | None = None
    cached_tokens: int = 0  # of the prompt, which did not have to be processed
    dropped_messages: int = 0  # in a chat, the oldest ones that no longer fitted in the context


@dataclass(frozen=True)
class Progress:
    """Text that will not be taken back, and the log-probabilities of the tokens since the last report."""

    text: str
    logprobs: list[TokenLogprob]


class Paused:
    """The reader has fallen behind. The generation has left its slot, and goes on when it is started again."""


Event = Progress | Paused | Result | BaseException
