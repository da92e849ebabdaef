"""Whether a finished reply fits its schema, since a grammar lets a few values through that do not."""

import json
import math
import reprlib
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import llguidance
import referencing
from jsonschema import Draft202012Validator, ValidationError, validators

from ternary.engine.schemas.reading import Node, Schema

Errors = Iterator[ValidationError]
_STANDARD = Draft202012Validator.VALIDATORS
_BYTES = llguidance.LLTokenizer("byte")


def misfit(schema: Schema, reply: str, part: Node | None = None) -> str | None:
    """Why the reply does not fit the schema, or a `part` of it, if it does not."""
    try:
        value = json.loads(reply, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
        # With an empty registry, no reference can be fetched.
        validator = _Keywords(schema).validator()(part or schema.root, registry=referencing.Registry())
        error = next(validator.iter_errors(value), None)
    except ValueError as problem:
        return str(problem)
    except RecursionError:
        return "it is nested too deeply to be checked"
    return None if error is None else f"at {error.json_path}, {error.message}"


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key[:100]!r} appears twice in one object")
        found[key] = value
    return found


class _Keywords:
    """For one reply: the keywords that jsonschema could take exponential time over, or reads otherwise than we do."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._verdicts: dict[tuple[int, int], ValidationError | None] = {}
        self._matchers: dict[str, llguidance.LLMatcher] = {}

    def validator(self) -> Any:
        keywords = {
            "$ref": self._reference,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "items": _items,
            "multipleOf": _multiple_of,
            "exclusiveMinimum": _exclusive("exclusiveMinimum", "minimum"),
            "exclusiveMaximum": _exclusive("exclusiveMaximum", "maximum"),
        }
        return validators.extend(Draft202012Validator, keywords)

    def _reference(self, validator: Any, _: str, value: Any, node: Node) -> Errors:
        """Remembered, or the alternatives of a recursive schema would each check the same subtree."""
        target = self._schema.target(node)
        key = id(target), id(value)
        if key not in self._verdicts:
            self._verdicts[key] = ValidationError("a $ref leads back to itself")  # until it is known
            error = next(validator.descend(value, target), None)
            self._verdicts[key] = error and ValidationError(error.message, path=error.path)
        if error := self._verdicts[key]:
            yield ValidationError(error.message, path=error.path)

    def _matches(self, pattern: str, text: str) -> bool:
        """By llguidance, which never backtracks, and reads the same dialect as when the reply was written."""
        if pattern not in self._matchers:
            grammar = llguidance.LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
            self._matchers[pattern] = llguidance.LLMatcher(_BYTES, grammar, log_level=0)
        matcher = self._matchers[pattern].deep_copy()
        spelled = json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f").encode(errors="replace")
        return matcher.consume_tokens(list(spelled)) and matcher.is_accepting()

    def _pattern(self, validator: Any, pattern: str, value: Any, node: Node) -> Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{reprlib.repr(value)} does not match {pattern!r}")

    def _pattern_properties(self, validator: Any, patterns: Node, value: Any, node: Node) -> Errors:
        for key in value if isinstance(value, dict) else ():
            for pattern, inner in patterns.items():
                if self._matches(pattern, key):
                    yield from validator.descend(value[key], inner, path=key)

    def _additional_properties(self, validator: Any, inner: Any, value: Any, node: Node) -> Errors:
        named, patterns = node.get("properties", ()), node.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key not in named and not any(self._matches(pattern, key) for pattern in patterns):
                yield from validator.descend(value[key], inner, path=key)


def _items(validator: Any, items: Any, value: Any, node: Node) -> Errors:
    """Before draft 2020-12, `prefixItems` and `items` were spelled `items` and `additionalItems`."""
    if isinstance(items, list):
        return validator.descend(value, {"prefixItems": items, "items": node.get("additionalItems", True)})
    return _STANDARD["items"](validator, items, value, node)


def _multiple_of(validator: Any, step: float, value: Any, node: Node) -> Errors:
    """In decimal, where 0.3 is a multiple of 0.1."""
    if validator.is_type(value, "number") and (abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step))):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _exclusive(keyword: str, inclusive: str) -> Any:
    """In draft 4, the keyword is a flag on the inclusive bound."""

    def check(validator: Any, bound: Any, value: Any, node: Node) -> Errors:
        if isinstance(bound, bool):
            bound = node.get(inclusive) if bound else None
        if bound is not None:
            yield from _STANDARD[keyword](validator, bound, value, node)

    return check
