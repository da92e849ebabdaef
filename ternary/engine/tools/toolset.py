"""The tools that a reply may call, with their schemas read."""

from collections.abc import Sequence

from ternary.chat_template.abilities import CallSyntax
from ternary.engine.results import ToolCall
from ternary.engine.schemas.grammar import cause, refusals
from ternary.engine.schemas.validation import misfit
from ternary.engine.tools.offer import Definition
from ternary.engine.tools.parameters import Parameters
from ternary.engine.tools.parsers import CallParser, JsonParser, TaggedParser
from ternary.errors import ModelError


class Toolset:
    def __init__(self, definitions: Sequence[Definition], syntax: CallSyntax | None) -> None:
        self.syntax = syntax  # None for the generic prompt's JSON
        self.parameters: dict[str, Parameters] = {}
        for function in (definition["function"] for definition in definitions):
            with refusals(f"the tool {function['name']!r}"):
                self.parameters[function["name"]] = Parameters(function.get("parameters"))

    def parser(self) -> CallParser:
        return (TaggedParser if self.syntax == "tagged" else JsonParser)(self.parameters)

    def validate(self, call: ToolCall) -> None:
        if reason := misfit(self.parameters[call.name].schema, call.arguments):
            raise ModelError(f"the call of {call.name!r} does not fit its schema: {cause(reason)}")
