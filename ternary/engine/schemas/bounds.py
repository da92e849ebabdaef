"""Whether a repetition in an unfinished reply is one that its schema demands or bounds.

Every subschema that may apply to a value is asked, whichever alternative the reply has taken. So doubt spares text.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ternary.engine.schemas.reading import MAX_DEPTH, Node, Schema
from ternary.sampling import Piece

_ARRAY, _OBJECT, _STRING = b'[{"'
_LEAST = {_ARRAY: "minItems", _OBJECT: "minProperties", _STRING: "minLength"}
_MOST = {_ARRAY: "maxItems", _OBJECT: "maxProperties", _STRING: "maxLength"}


@dataclass
class _Value:
    """One that is still open. `kind` is its first byte, or 0 for a number or a word."""

    kind: int
    opened: int  # in tokens, as is `vouched`
    nodes: list[Node]
    is_fixed: bool  # by const or enum, here or further out
    is_bounded: bool
    least: int
    size: int = 0  # in finished items or properties, or in characters
    vouched: int = 0
    key: str | None = None  # of the property being written


class Bounds:
    """Reads the reply only when asked, and each token once."""

    def __init__(self, schema: Schema, piece: Piece, begun: bytes = b"") -> None:
        self._schema, self._piece = schema, piece
        self._read = 0
        self._open: list[_Value] = []
        self._string = bytearray()
        self._escaped, self._hex_digits = False, 0
        for byte in begun:
            self._take(byte)

    def vouched(self, tokens: Sequence[int], start: int) -> int:
        """How many of `tokens` must not be cut, given that they repeat from `start` on."""
        for token in tokens[self._read :]:
            self._read += 1
            for byte in self._piece(token):
                self._take(byte)
        if len(self._open) > MAX_DEPTH:  # only recursion goes so deep, and nothing bounds that
            return 0
        # What repeats is the content of the innermost value that has stayed open. `start` may be a little early.
        value = next((value for value in reversed(self._open) if 2 * value.opened <= start + len(tokens)), None)
        if value is None:
            return 0
        return len(tokens) if value.is_bounded or value.size < value.least else value.vouched

    def _take(self, byte: int) -> None:
        inner = self._open[-1] if self._open else None
        if inner and inner.kind == _STRING:
            self._take_in_string(inner, byte)
        elif byte in b",]}":
            if inner and not inner.kind:
                self._open.pop()
            if byte == ord(","):
                self._grow(self._open[-1])
                self._open[-1].key = None
            else:
                self._open.pop()
        elif byte not in b": \t\r\n" and (not inner or inner.kind):
            self._begin(byte if byte in _LEAST else 0, inner)

    def _take_in_string(self, string: _Value, byte: int) -> None:
        if byte == _STRING and not self._escaped:
            self._open.pop()
            if self._open and self._open[-1].kind == _OBJECT and self._open[-1].key is None:
                self._name(self._open[-1], json.loads(b'"%s"' % self._string, strict=False))
            return
        self._string.append(byte)
        if self._escaped:
            self._escaped, self._hex_digits = False, 4 * (byte == ord("u"))
        elif self._hex_digits:
            self._hex_digits -= 1
        elif byte & 0xC0 != 0x80:
            self._escaped = byte == ord("\\")
            self._grow(string)

    def _grow(self, value: _Value) -> None:
        if value.size < value.least:
            value.vouched = self._read
        value.size += 1

    def _name(self, value: _Value, key: str) -> None:
        """Properties that the schema names come once each, so there is an end to them."""
        value.key = key
        if any(key in node.get("properties", ()) or key in node.get("required", ()) for node in value.nodes):
            value.least = max(value.least, value.size + 2)

    def _begin(self, kind: int, outer: _Value | None) -> None:
        nodes = self._applying(_inner_schemas(outer) if outer else [self._schema.root])
        is_fixed = bool(outer and outer.is_fixed) or any("const" in node or "enum" in node for node in nodes)
        is_bounded = is_fixed or any(_has_end(node, kind) for node in nodes)
        least = max((_least(node, kind) for node in nodes), default=0)
        self._open.append(_Value(kind, self._read, nodes, is_fixed, is_bounded, least))
        self._string.clear()

    def _applying(self, schemas: Iterable[Any]) -> list[Node]:
        found: dict[int, Node] = {}
        pending = list(schemas)
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                pending.append(self._schema.target(node))
                pending += [each for keyword in ("allOf", "anyOf", "oneOf") for each in node.get(keyword, ())]
        return list(found.values())


def _tuple_items(node: Node) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(node.get("items"), list):  # before draft 2020-12
        return node["items"], node.get("additionalItems")
    return node.get("prefixItems", []), node.get("items")


def _inner_schemas(outer: _Value) -> Iterable[Any]:
    for node in outer.nodes:
        if outer.kind == _ARRAY:
            first, rest = _tuple_items(node)
            yield first[outer.size] if outer.size < len(first) else rest
        elif outer.key is not None:
            yield node.get("properties", {}).get(outer.key, node.get("additionalProperties"))
            yield from node.get("patternProperties", {}).values()


def _least(node: Node, kind: int) -> int:
    least = int(node.get(_LEAST[kind], 0)) if kind else 0
    return max(least, len(_tuple_items(node)[0])) if kind == _ARRAY else least


def _has_end(node: Node, kind: int) -> bool:
    if kind == _STRING and (pattern := node.get("pattern")) and ("{" in pattern or not {"*", "+"} & set(pattern)):
        return True
    return _MOST.get(kind) in node or (kind == _ARRAY and _tuple_items(node)[1] is False)
