"""What a tool's schema says about each of its parameters."""

import itertools
import json
from typing import Any

from ternary.engine.schemas.reading import Node, Schema
from ternary.engine.schemas.validation import misfit

MAX_ALTERNATIVES = 1000  # of one value, once anyOf and oneOf are multiplied out
NOT_STRINGS = ["null", "boolean", "number", "array", "object"]
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja's `string` writes them
_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_MANY = 16  # items or characters

Alternative = list[Node]  # subschemas that all apply


class Parameter:
    def __init__(self, schema: Schema, node: Node) -> None:
        self.schema, self.node = schema, node
        typed = [(each, _types(each)) for each in _alternatives(schema, node, {})]
        self.strings = [each for each, types in typed if "string" in types]  # the ways in which it may be one
        self.other_types = {kind for _, types in typed for kind in types} - {"string"}
        self.words = [word for word in PYTHON_WORDS if any(_takes_word(*each, word) for each in typed)]

    def as_json(self, bare: str) -> str:
        """A string has no quotes, so a text is one unless the schema takes what it spells."""
        spelled = PYTHON_WORDS.get(bare.strip(), bare.strip())
        if not self.strings or not misfit(self.schema, spelled, {"type": NOT_STRINGS, "allOf": [self.node]}):
            return spelled
        return json.dumps(bare, ensure_ascii=False)


class Parameters:
    """Keys that the schema does not name are on offer only if it asks for them, or names none."""

    def __init__(self, schema: dict[str, Any] | None) -> None:
        self.schema = Schema(json.dumps(schema or {"properties": {}}))
        forms = [each for each in _alternatives(self.schema, self.schema.root, {}) if "object" in _types(each)]
        if not forms:
            raise ValueError("its parameters must be of type object")
        self.required = [{*node.get("required", ()) for node in form} for form in forms]
        named = [[*node.get("properties", ()) for node in form] for form in forms]
        keys = dict.fromkeys(itertools.chain(*named, *map(sorted, self.required)))
        if len(keys) * len(forms) > 100 * MAX_ALTERNATIVES:
            raise ValueError("it has too many alternatives with too many properties")
        found = {key: self._parameter([_property(form, key) for form in forms]) for key in keys}
        self.named = {key: parameter for key, parameter in found.items() if parameter}
        self.others = self._parameter([_further_properties(form) for form in forms])
        lists = {tuple(id(node) for node in form if "properties" in node) for form in forms}
        self.is_plain = len(lists) == 1 and not self.others  # one list of properties is all there is to it
        self.demands_repeats = any(
            node.get(keyword, 0) >= _MANY for node in self.schema.nodes for keyword in ("minItems", "minLength")
        )

    def _parameter(self, by_form: list[list[Any]]) -> Parameter | None:
        distinct = {tuple(map(id, nodes)): nodes for nodes in by_form if nodes and False not in nodes}
        options = [_joined("allOf", nodes) for nodes in distinct.values()]
        parameter = Parameter(self.schema, _joined("anyOf", options)) if options else None
        return parameter if parameter and (parameter.strings or parameter.other_types) else None


def constants(alternative: Alternative) -> list[Any] | None:
    """The values that it lists, if it does."""
    listed = [node["enum"] for node in alternative if "enum" in node]
    listed += [[node["const"]] for node in alternative if "const" in node]
    return [value for value in listed[0] if all(value in other for other in listed[1:])] if listed else None


def _takes_word(alternative: Alternative, types: set[str], word: str) -> bool:
    value, values = json.loads(PYTHON_WORDS[word]), constants(alternative)
    return _TYPES[type(value)] in types and (values is None or any(other is value for other in values))


def _joined(keyword: str, nodes: list[Any]) -> Node:
    return nodes[0] if len(nodes) == 1 and isinstance(nodes[0], dict) else {keyword: nodes}


def _property(form: Alternative, key: str) -> list[Any]:
    if named := [node["properties"][key] for node in form if key in node.get("properties", ())]:
        return named
    is_required = any(key in node.get("required", ()) for node in form)
    return (_further_properties(form) or [True]) if is_required else []


def _further_properties(form: Alternative) -> list[Any]:
    if patterned := [*node.get("patternProperties", {}).values() for node in form]:
        return [{"anyOf": patterned}]
    stated = [node["additionalProperties"] for node in form if "additionalProperties" in node]
    return stated or ([] if any("properties" in node for node in form) else [True])


def _alternatives(schema: Schema, node: Any, known: dict[int, list[Alternative]]) -> list[Alternative]:
    """With `$ref`, `allOf`, `anyOf` and `oneOf` multiplied out."""
    if not isinstance(node, dict):
        return [[]] if node is True else []
    if id(node) in known:
        return known[id(node)]
    known[id(node)] = []  # on the way round a cycle
    groups = [[each] for each in (schema.target(node), *node.get("allOf", ()))]
    groups += [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]
    found = [[node]]
    for group in groups:
        options: list[Alternative] = []
        for inner in group:
            options += _alternatives(schema, inner, known)
            if len(found) * len(options) > MAX_ALTERNATIVES:
                raise ValueError(f"a value has more than the limit of {MAX_ALTERNATIVES:,} alternatives")
        found = [list({id(each): each for each in (*own, *option)}.values()) for own in found for option in options]
    known[id(node)] = found
    return found


def _types(alternative: Alternative) -> set[str]:
    types = {"string", *NOT_STRINGS}
    for node in alternative:
        if "type" in node:
            named = node["type"] if isinstance(node["type"], list) else [node["type"]]
            if unknown := set(named) - {"string", "integer", *NOT_STRINGS}:
                raise ValueError(f"{unknown.pop()!r} is not a type")
            types &= {"number" if name == "integer" else name for name in named}
    values = constants(alternative)
    return types if values is None else types & {_TYPES.get(type(value), "string") for value in values}
