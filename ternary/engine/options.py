"""Everything that can be asked of one generation."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self, get_args

from ternary.chat_template.abilities import EFFORTS
from ternary.engine.tools.offer import Offer, read_offer
from ternary.errors import TernaryError
from ternary.sampling import SamplingOptions
from ternary.sampling.checks import brief, check_integer

OnLoop = Literal["stop", "escape", "warn", "off"]
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
MAX_ALTERNATIVES = 1000


@dataclass(frozen=True)
class GenerationOptions(SamplingOptions):
    max_tokens: int | None = None  # None or -1: until the end of the text or of the context
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    on_loop: OnLoop | None = "stop"  # None is the default too
    logprobs: int | None = None  # how many alternatives to give beside each token's own log-probability
    json_schema: Mapping[str, Any] | str | type | None = None  # the type is a pydantic class
    draft: bool = True
    regex: str | None = None
    grammar: str | None = None  # GBNF

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := next((name for name in keywords if name not in names), None):
            raise TernaryError(f"{brief(unknown)} is not a generation option; those are {', '.join(names)}")
        return cls(**keywords)

    @property
    def stops(self) -> Sequence[str]:
        return () if self.stop is None else (self.stop,) if isinstance(self.stop, str) else self.stop

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, lowest, highest in (("max_tokens", -1, math.inf), ("logprobs", 0, MAX_ALTERNATIVES)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, value, lowest, highest))
        if self.on_loop is None:
            object.__setattr__(self, "on_loop", "stop")
        if self.on_loop not in get_args(OnLoop):
            raise TernaryError(f"on_loop must be one of {', '.join(get_args(OnLoop))}, not {brief(self.on_loop)}")
        stops = self.stops
        if not isinstance(stops, Sequence) or len(stops) > MAX_STOPS:
            raise TernaryError(f"stop must be a string or a list of at most {MAX_STOPS} strings")
        if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
            raise TernaryError(f"each stop string must have from 1 to {MAX_STOP_LENGTH} characters")
        _check_types(self, str, "a string", "regex", "grammar")
        forms = [name for name in ("json_schema", "regex", "grammar") if getattr(self, name) is not None]
        if len(forms) > 1:
            raise TernaryError(f"{' and '.join(forms)} cannot be used together")
        if forms and self.ignore_eos:
            raise TernaryError("ignore_eos cannot be used with a JSON schema, regex or grammar, whose text has to end")


@dataclass(frozen=True)
class ChatOptions(GenerationOptions):
    """`tools` and `tool_choice` have the shapes of OpenAI's chat API. None leaves a choice to the template."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None  # "auto", "none", "required" or a tool's name
    parallel_tool_calls: bool | None = True  # None is the default too
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_budget: int | None = None  # in tokens; None or -1 for no limit

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_types(self, Mapping, "a mapping", "chat_template_kwargs")
        variables = self.chat_template_kwargs or {}  # clients send the next two in either place
        if self.enable_thinking is None:
            object.__setattr__(self, "enable_thinking", variables.get("enable_thinking"))
        if self.reasoning_effort is None and variables.get("reasoning_effort") in ("none", *EFFORTS):
            object.__setattr__(self, "reasoning_effort", variables["reasoning_effort"])
        _check_types(self, bool, "true or false", "parallel_tool_calls", "enable_thinking")
        if self.reasoning_effort not in (None, "none", *EFFORTS):
            raise TernaryError(
                f"reasoning_effort must be one of none, {', '.join(EFFORTS)}, not {brief(self.reasoning_effort)}"
            )
        if self.reasoning_budget is not None:
            object.__setattr__(self, "reasoning_budget", check_integer("reasoning_budget", self.reasoning_budget, -1))
        if self.offer.callable and self.ignore_eos:
            raise TernaryError("ignore_eos cannot be used with tools, since a reply ends with its calls")

    @cached_property
    def offer(self) -> Offer:
        return read_offer(self.tools, self.tool_choice, self.parallel_tool_calls is not False)

    @property
    def thinks(self) -> bool | None:
        """Whether the model is asked to reason, by any of the options that can say so."""
        if self.enable_thinking is None and (self.reasoning_effort == "none" or self.reasoning_budget == 0):
            return False
        return self.enable_thinking


def _check_types(options: GenerationOptions, kind: type, wanted: str, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and not isinstance(value, kind):
            raise TernaryError(f"{name} must be {wanted}, not {brief(value)}")
