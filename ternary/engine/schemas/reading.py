"""A caller's schema, parsed and measured. llguidance recurses on the native stack, so it sees only what passes."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import referencing
import referencing.exceptions
from referencing.jsonschema import DRAFT201909, specification_with

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 100  # of the JSON text
MAX_DEPTH = 256  # of subschemas, through references
MAX_SUBSCHEMAS = 10_000
MAX_DEFINITIONS = 1000  # that are referred to
MAX_PROPERTIES = 5000
MAX_PATTERN_CHARACTERS = 4096
MAX_ALL_PATTERN_CHARACTERS = 65_536
MAX_PATTERN_PROPERTIES = 256  # each is compared with every other
MAX_RANGES = 1000  # each becomes a long pattern
MAX_JOINT_PATTERNS = 16  # joining them takes exponential time
_LARGEST_EXACT = 2**53
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_HOLD_SCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems", "contains"),
    *("additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)
_NAME_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_LEFT_OUT_OF_EXCERPTS = ("$defs", "definitions", "$id", "id", "$anchor", "x-guidance", "title", "description")
_DRAFT = DRAFT201909  # for finding references where a schema names no draft: it knows both forms of `items`

Node = dict[str, Any]


def schema_text(schema: Any) -> str:
    """Of a mapping, a pydantic class, or JSON text."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, str):
        check_limit(len(schema), MAX_CHARACTERS, "characters")
        return schema
    if not isinstance(schema, Mapping):
        raise TypeError("it is not a JSON object")
    chunks, size = [], 0
    for chunk in json.JSONEncoder(ensure_ascii=False).iterencode(dict(schema)):  # shared parts can make it vast
        chunks.append(chunk)
        check_limit(size := size + len(chunk), MAX_CHARACTERS, "characters")
    return "".join(chunks)


class Schema:
    """Raises ValueError, TypeError or AttributeError for a schema that cannot be used."""

    def __init__(self, text: str) -> None:
        self.root = json.loads(text)
        if not isinstance(self.root, dict):
            raise TypeError("it is not a JSON object")
        _check_nesting(self.root)
        self.root.pop("x-guidance", None)  # it could turn checks off
        self._nodes: dict[int, Node] = {}  # by id: every subschema that is in use
        self._targets: dict[int, Node | bool] = {}
        self._find_nodes()
        self._check_sizes()
        check_limit(self._depth(), MAX_DEPTH, "levels of subschemas and references")
        check_limit(self._joint_patterns(self.root, {}), MAX_JOINT_PATTERNS, "patterns joined by allOf and $ref")
        for node in self._nodes.values():
            _make_exact(node)
        self.text = json.dumps(self.root, allow_nan=False)
        for node in self._nodes.values():
            node.pop("$schema", None)  # jsonschema would change to that draft's validator, which lacks our keywords

    def target(self, node: Node) -> Node | bool:
        """What a node's `$ref` refers to. True, which allows everything, if it has none."""
        return self._targets.get(id(node), True)

    @property
    def nodes(self) -> Iterable[Node]:
        return self._nodes.values()

    def excerpt(self, part: Node) -> Node:
        """A subschema, or a combination of some, as a schema of its own with the definitions that it needs."""
        numbers: dict[int, int] = {}
        needed: list[Node | bool] = []

        def copy(node: Any) -> Any:
            if isinstance(node, list):
                return list(map(copy, node))
            if not isinstance(node, dict):
                return node
            copied = {keyword: value for keyword, value in node.items() if keyword not in _LEFT_OUT_OF_EXCERPTS}
            for keyword, value in copied.items():
                if keyword in _HOLD_SCHEMAS:
                    copied[keyword] = copy(value)
                elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
                    copied[keyword] = {name: copy(inner) for name, inner in value.items()}
            if "$ref" in node:
                if (number := numbers.setdefault(id(self.target(node)), len(needed))) == len(needed):
                    needed.append(self.target(node))
                copied["$ref"] = f"#/$defs/{number}"
            return copied

        root = copy(part)
        return root | {"$defs": {str(number): copy(target) for number, target in enumerate(needed)}}  # it grows

    def _find_nodes(self) -> None:
        draft = specification_with(self.root.get("$schema", ""), default=_DRAFT)
        read = partial(referencing.Resource.from_contents, default_specification=draft)
        root = read(self.root)
        registry = referencing.Registry().with_resource(root.id() or "", root)  # it can fetch nothing
        with contextlib.suppress(AttributeError, TypeError):  # a schema that mixes drafts may still have no anchors
            registry = registry.crawl()  # once, rather than for each anchor
        pending = [(self.root, registry.resolver(root.id() or ""))]
        while pending:
            node, resolver = pending.pop()
            if id(node) in self._nodes:
                continue
            self._nodes[id(node)] = node
            check_limit(len(self._nodes), MAX_SUBSCHEMAS, "subschemas")
            pending += [(child, resolver.in_subresource(read(child))) for child in _children(node)]
            if "$ref" in node:
                try:
                    found = resolver.lookup(node["$ref"])
                except referencing.exceptions.Unresolvable, AttributeError:
                    raise ValueError(f"its $ref {node['$ref']!r:.100} leads to nothing inside the schema") from None
                self._targets[id(node)] = found.contents
                if isinstance(found.contents, dict):
                    pending.append((found.contents, found.resolver))

    def _check_sizes(self) -> None:
        nodes, properties = self._nodes.values(), 0
        for node in nodes:
            properties += len({*node.get("properties", ()), *_listed(node.get("required", []))})
            properties += sum(map(_count_keys, [node.get("const"), node.get("enum")]))
        key_patterns = [*node.get("patternProperties", ()) for node in nodes]
        patterns = key_patterns + [node.get("pattern", "") for node in nodes]
        check_limit(len(key_patterns), MAX_PATTERN_PROPERTIES, "patternProperties")
        check_limit(len({tuple(map(node.get, _BOUNDS)) for node in nodes}), MAX_RANGES, "different ranges of numbers")
        listed = sum(len(children) for node in nodes for _, children in _children_by_keyword(node))
        check_limit(listed, MAX_SUBSCHEMAS, "subschemas")  # with those that are only true or false
        check_limit(properties, MAX_PROPERTIES, "properties")
        check_limit(max(map(len, patterns)), MAX_PATTERN_CHARACTERS, "characters in one pattern")
        check_limit(sum(map(len, set(patterns))), MAX_ALL_PATTERN_CHARACTERS, "characters in all its patterns")

    def _depth(self) -> int:
        """A bound on the longest way down."""
        targets = {id(node): node for node in (self.root, *self._targets.values()) if isinstance(node, dict)}
        check_limit(len(targets) - 1, MAX_DEFINITIONS, "definitions in use")
        numbers = {key: number for number, key in enumerate(targets)}
        heights, reach = [], []  # for each definition: its own levels, and a bit for each one that it leads to
        for number, definition in enumerate(targets.values()):
            level, height, bits = [definition], 0, 1 << number
            while level:
                for node in level:
                    bits |= 1 << numbers.get(id(self.target(node)), number)
                level, height = [*_children(node) for node in level], height + 1
            heights.append(height)
            reach.append(bits)
        return longest_way(heights, reach)

    def _joint_patterns(self, node: Any, known: dict[int, int]) -> int:
        """A bound on the patterns that one string has to match at once."""
        if not isinstance(node, dict):
            return 0
        if id(node) not in known:
            known[id(node)] = 0  # on the way round a cycle
            count = int("pattern" in node) + self._joint_patterns(self.target(node), known)
            for keyword, children in _children_by_keyword(node):
                counts = [self._joint_patterns(child, known) for child in children]
                count += sum(counts) if keyword == "allOf" else max(counts, default=0)
            known[id(node)] = count
        return known[id(node)]


def longest_way(heights: list[int], reach: list[int]) -> int:
    """From the first definition, through those that each has a bit for. A cycle has any order, so all of it counts."""
    for via in range(len(reach)):  # Warshall's transitive closure
        reach = [bits | reach[via] if bits >> via & 1 else bits for bits in reach]
    depths: dict[int, int] = {}  # those in a cycle have the same reach
    for bits in sorted(set(reach), key=int.bit_count):
        own = sum(height for height, other in zip(heights, reach, strict=True) if other == bits)
        depths[bits] = own + max((depth for other, depth in depths.items() if other & bits == other), default=0)
    return depths[reach[0]]


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has more than the limit of {limit:,} {what}")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _children_by_keyword(node: Node) -> Iterator[tuple[str, list[Any]]]:
    for keyword, value in node.items():
        if keyword in _HOLD_SCHEMAS:
            yield keyword, _listed(value)
        elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
            yield keyword, list(value.values())


def _children(node: Node) -> list[Node]:
    return [child for _, children in _children_by_keyword(node) for child in children if isinstance(child, dict)]


def _levels(value: Any) -> Iterator[list[Any]]:
    """The lists and objects of a JSON value, level by level."""
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        yield level
        level = [*(item.values() if isinstance(item, dict) else item) for item in level]


def _check_nesting(value: Any) -> None:
    check_limit(sum(1 for _ in _levels(value)), MAX_NESTING, "levels of nesting")


def _count_keys(value: Any) -> int:
    return sum(len(item) for level in _levels(value) for item in level if isinstance(item, dict))


def _make_exact(node: Node) -> None:
    """llguidance holds numbers as floats. Bounds that a float would round are narrowed, and such constants refused."""
    for keyword, value in node.items():
        if keyword in _BOUNDS and type(value) is int and abs(value) > _LARGEST_EXACT:
            if (value > 0) == keyword.lower().endswith("minimum"):
                raise ValueError(f"its {keyword} {value} is beyond 2**53, where integers would be rounded")
            node[keyword] = _LARGEST_EXACT if value > 0 else -_LARGEST_EXACT
        elif keyword in ("const", "enum"):
            json.loads(json.dumps(value), parse_int=_refuse_if_inexact)


def _refuse_if_inexact(digits: str) -> None:
    if abs(int(digits)) > _LARGEST_EXACT:
        raise ValueError(f"its constant {digits} is beyond 2**53, where integers would be rounded; use a string")
