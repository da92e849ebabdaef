"""The grammar of a call, from its opening tag to its closing one, in llguidance's dialect of Lark."""

import json
import re

import regex
from llguidance import LLParserLimits

from ternary.engine.schemas.grammar import WHITESPACE, Grammar, Grammars, lark_regex, lark_text, refusals
from ternary.engine.schemas.reading import Node, Schema
from ternary.engine.tools.parameters import NOT_STRINGS, Alternative, Parameter, Parameters, constants
from ternary.engine.tools.parsers import END_OF_VALUE
from ternary.engine.tools.toolset import Toolset
from ternary.errors import TernaryError

MAX_CHARACTERS = 1 << 22  # of the grammar, in which each parameter has its own copy of the definitions that it needs
_LIMITS = LLParserLimits(initial_lexer_fuel=10_000_000, step_lexer_fuel=2_000_000)  # its own are for one schema
_MOST_UNORDERED = 64  # parameters; a rule's argument has a bit for each
_GAP = f"/({WHITESPACE})/"  # around a call
_SOME_GAP = f"{_GAP} & /(?s:.+)/"
_SPACE = "[ ]?"
_ANYTHING = "(?s:.*)"
_PATTERN_ITEM = re.compile(r"\\[pP]\{[^{}]*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)
_ANY_VALUE = r"/((?s:.*)\n)?<\/parameter>\n/"
_HOLDS_THE_END = r"/((?s:.*)\n)?<\/parameter>(\n(?s:.*))?/"
# An agent's many tools should not be refused for one `uniqueItems`: what cannot be enforced is checked afterwards.
_JSON_OPTIONS = {"lenient": True, "coerce_one_of": True}
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class CallGrammar:
    """`opening` and `closing` are the tags in Lark. Parameters may come in any order, and each only once."""

    def __init__(self, tools: Toolset, opening: str, closing: str, is_parallel: bool, may_be_empty: bool) -> None:
        self._tools, self._tags = tools, (opening, closing)
        self._is_parallel, self._may_be_empty = is_parallel, may_be_empty

    def compile(self, grammars: Grammars) -> Grammar:
        try:
            return grammars.lark("the tools", self._source(list(self._tools.parameters)), _LIMITS)
        except TernaryError:
            for name in self._tools.parameters:  # to say which is at fault, if one is
                grammars.lark(f"the tool {name!r}", self._source([name]))
            raise

    def _source(self, names: list[str]) -> str:
        # The generic prompt shows a call on one line, and a weak model would spend its tokens on indentation.
        rules, calls = _Rules(WHITESPACE if self._tools.syntax else _SPACE), []
        for name in names:
            with refusals(f"the tool {name!r}"):
                write = _tagged_call if self._tools.syntax == "tagged" else _json_call
                calls.append(write(rules, name, self._tools.parameters[name]))
        call, (opening, closing) = rules.rule(" | ".join(calls)), self._tags
        if self._tools.syntax == "tagged":
            body = f'"\\n" {call}'
        else:
            comma, start, end = (rules.lexeme(text) for text in (f'"," {_GAP}', f'{_GAP} "[" {_GAP}', f'{_GAP} "]"'))
            listed = f"{call} ({comma} {call})*" if self._is_parallel else call
            body = f"({rules.lexeme(_SOME_GAP)}? {call} | {start} ({listed}){'?' * self._may_be_empty} {end})"
            is_text = closing.startswith('"')  # then one lexeme, so that its blank space is not taken for another's
            closing = rules.lexeme(f"{_GAP} {closing}") if is_text else f'"\\n"? {closing}'
        return f'start: {opening} {body} {closing} "\\n"?\n{rules}'


def untagged_call(tools: Toolset) -> regex.Pattern[bytes]:
    """A model that was not trained on the tag may go straight to the JSON, perhaps in a block of code."""
    names = "|".join(map(re.escape, tools.parameters))
    call = rf'(\[\s*)?\{{\s*"name"\s*:\s*"({names})"\s*,\s*"arguments"'
    return regex.compile(rf"(```(json)?\s*)?(?P<call>{call})".encode())


class _Rules:
    """Each method defines something, once, and gives its name."""

    def __init__(self, whitespace: str) -> None:
        self.blank, self._json_options = f"/({whitespace})/", _JSON_OPTIONS | {"whitespace_pattern": whitespace}
        self._size = 0
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def rule(self, body: str, attributes: str = "") -> str:
        return self._define("r", attributes, body)

    def lexeme(self, body: str) -> str:
        return self._define("L", "", body)

    def key(self, key: str) -> str:
        return self.lexeme(f"{self.blank} {lark_text(json.dumps(key, ensure_ascii=False) + ':')} /{_SPACE}/")

    def json(self, schema: Schema, part: Node) -> str:
        return self.rule(f"%json {json.dumps(schema.excerpt(part) | {'x-guidance': self._json_options})}")

    def arguments(self, parameters: Parameters, named: list[str], other: str | None, comma: str, end: str) -> str:
        """`named` has a rule for each named parameter, and `other` is the one for the rest."""
        bits = {key: bit for bit, key in enumerate(parameters.named)}
        needs = [sorted(map(bits.__getitem__, keys)) for keys in parameters.required if keys <= bits.keys()]
        if not needs:
            raise ValueError("it requires a parameter that can have no value")
        if len(named) > _MOST_UNORDERED:  # only the tagged syntax gets here, and it has no commas
            always = set(needs[0]).intersection(*needs)
            ordered = [rule + "?" * (bit not in always) for bit, rule in enumerate(named)]
            return self.rule(" ".join([*ordered, *([f"{other}*"] if other else []), end]))
        if not named and not other:
            return end
        one, rest = f"one{len(self._lines)}", f"rest{len(self._lines)}"
        choices = [f"{rule} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(named)]
        choices += [f"{other} {rest}::_"] if other else []
        endings = {end + _if_set(need) for need in needs}
        more = f"{comma} {one}::_" + ("" if other else f" %if not(is_ones([0:{len(named)}]))")
        self._add(f"{one}::_: " + "\n  | ".join(choices))
        self._add(f"{rest}::_: " + "\n  | ".join([more, *sorted(endings)]))
        return self.rule(f"{one}::0x0" + f" | {end}" * ([] in needs))

    def _define(self, prefix: str, attributes: str, body: str) -> str:
        if (key := (prefix, attributes, body)) not in self._names:
            self._names[key] = f"{prefix}{len(self._lines)}"
            self._add(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self._size += len(line)
        if self._size > MAX_CHARACTERS:
            raise TernaryError(f"the tools' grammar has more than the limit of {MAX_CHARACTERS:,} characters")


def _if_set(bits: list[int]) -> str:
    return f" %if {_all_set(bits)}" if bits else ""


def _all_set(bits: list[int]) -> str:
    half = len(bits) // 2
    return f"and({_all_set(bits[:half])}, {_all_set(bits[half:])})" if half else f"bit_set({bits[0]})"


def _json_call(rules: _Rules, name: str, parameters: Parameters) -> str:
    schema, end = parameters.schema, rules.lexeme(f'{rules.blank} "}}"')
    if parameters.is_plain and len(parameters.named) <= _MOST_UNORDERED:
        named = [f"{rules.key(key)} {rules.json(schema, each.node)}" for key, each in parameters.named.items()]
        arguments = '"{" ' + rules.arguments(parameters, named, None, '","', end)
    else:
        arguments = rules.json(schema, {"type": "object", "allOf": [schema.root]})
    head = f'"{{" {rules.key("name")} {lark_text(json.dumps(name) + ",")} {rules.key("arguments")}'
    return rules.rule(f"{head} {arguments} {end}")


def _tagged_call(rules: _Rules, name: str, parameters: Parameters) -> str:
    if any("\n" in key for key in parameters.named):
        raise ValueError("the name of a parameter holds a line break")
    keys = [lark_text(f"<parameter={key}>\n") for key in parameters.named]
    named = [f"{key} {_bare_value(rules, each)}" for key, each in zip(keys, parameters.named.values(), strict=True)]
    other = None
    if parameters.others:
        key = rules.lexeme(r"/<parameter=[^<>\n]{1,128}>\n/" + (f" & ~({' | '.join(keys)})" if keys else ""))
        other = rules.rule(f"{key} {_bare_value(rules, parameters.others)}")
    arguments = rules.arguments(parameters, list(map(rules.rule, named)), other, "", lark_text("</function>\n"))
    return rules.rule(lark_text(f"<function={name}>\n") + " " + arguments)


def _bare_value(rules: _Rules, parameter: Parameter) -> str:
    """With its closing tag. A string ends at the first one that has a line to itself."""
    end, forms = lark_text(END_OF_VALUE), [_bare_string(each) for each in parameter.strings]
    if None in forms:  # which takes in every other type
        return rules.rule(_ANY_VALUE, "[lazy]")
    choices = []
    if texts := [*filter(None, forms), *map(lark_text, parameter.words)]:
        choices.append(rules.rule(f"(({' | '.join(texts)}) & ~{_HOLDS_THE_END}) {end}", "[lazy]"))
    if parameter.other_types:
        choices.append(f"{rules.json(parameter.schema, {'type': NOT_STRINGS, 'allOf': [parameter.node]})} {end}")
    return rules.rule(" | ".join(choices))


def _bare_string(alternative: Alternative) -> str | None:
    """None for any text."""
    if (values := constants(alternative)) is not None:
        return " | ".join(lark_text(value) for value in values if isinstance(value, str))
    patterns = []
    for node in alternative:
        if "minLength" in node or "maxLength" in node:
            most = int(node["maxLength"]) if "maxLength" in node else ""
            patterns.append(f"(?s:.{{{int(node.get('minLength', 0))},{most}}})")
        if "pattern" in node:
            patterns.append(_as_whole_match(node["pattern"]))
        if node.get("format") in _FORMATS:
            patterns.append(_FORMATS[node["format"]])
    return f"({' & '.join(map(lark_regex, patterns))})" if patterns else None


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, but for those of its alternatives that are anchored."""
    alternatives, depth = [list[str]()], 0
    for item in _PATTERN_ITEM.findall(pattern):
        depth += (item == "(") - (item == ")")
        if item == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(item)
    return "|".join(
        _ANYTHING * ("^" not in items)
        + "".join(item for item in items if item not in ("^", "$"))
        + _ANYTHING * ("$" not in items)
        for items in alternatives
    )
