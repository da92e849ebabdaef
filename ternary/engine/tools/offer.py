"""The tools of a request and the choice among them, in the shapes of OpenAI's chat API."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ternary.errors import TernaryError
from ternary.sampling.checks import brief

MAX_TOOLS = 512
MAX_CHARACTERS = 1 << 20  # of all tools as JSON
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")

Definition = dict[str, Any]  # {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}


@dataclass(frozen=True)
class Offer:
    definitions: list[Definition]
    callable: list[Definition]  # those that `tool_choice` leaves
    is_required: bool
    is_parallel: bool

    @cached_property
    def key(self) -> tuple[str, bool]:
        return json.dumps(self.callable), self.is_parallel


def read_offer(tools: Any, choice: Any, is_parallel: bool) -> Offer:
    definitions = _definitions(() if tools is None else tools)
    if choice in (None, "auto", "none"):
        return Offer(definitions, [] if choice == "none" else definitions, False, is_parallel)
    if not definitions:
        raise TernaryError(f"tool_choice {brief(choice)} needs tools")
    if choice == "required":
        return Offer(definitions, definitions, True, is_parallel)
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else choice
    if named := [tool for tool in definitions if tool["function"]["name"] == name]:
        return Offer(definitions, named, True, False)
    raise TernaryError(
        f"tool_choice must be auto, none, required or the name of one of the tools, not {brief(name or choice)}"
    )


def _definitions(tools: Any) -> list[Definition]:
    if isinstance(tools, str | bytes) or not isinstance(tools, Sequence):
        raise TernaryError(f"tools must be a list, not {type(tools).__name__}")
    if len(tools) > MAX_TOOLS:
        raise TernaryError(f"there are {len(tools)} tools, more than the limit of {MAX_TOOLS}")
    definitions, names = _copy(tools), set[str]()
    for index, tool in enumerate(definitions):
        if not isinstance(tool, dict) or tool.get("type") != "function" or not isinstance(tool.get("function"), dict):
            raise TernaryError(f'tools[{index}] must be {{"type": "function", "function": {{"name": ...}}}}')
        name, parameters = tool["function"].get("name"), tool["function"].get("parameters")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise TernaryError(f"tools[{index}] needs a name of up to 128 letters, digits and _.:/-, not {brief(name)}")
        if name in names:
            raise TernaryError(f"two tools have the name {name!r}")
        if not isinstance(parameters, dict | None):
            raise TernaryError(f"the parameters of the tool {name!r} must be a JSON schema, not {brief(parameters)}")
        names.add(name)
    return definitions


def _copy(tools: Sequence[Any]) -> list[Any]:
    chunks, size = [], 0
    try:
        for chunk in json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).iterencode(list(tools)):
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_CHARACTERS:
                raise TernaryError(f"the tools have more than the limit of {MAX_CHARACTERS:,} characters")
        return json.loads("".join(chunks))
    except RecursionError:
        raise TernaryError("the tools are nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise TernaryError(f"the tools are not JSON: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # a pydantic class, as `parameters`
        return value.model_json_schema()
    raise TypeError(f"they hold a {type(value).__name__}")
