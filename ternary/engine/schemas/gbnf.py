"""llama.cpp's grammars as llguidance's, through its converter."""

import re
from itertools import accumulate, pairwise

from llguidance.gbnf_to_lark import gbnf_to_lark

from ternary.engine.schemas.reading import check_limit, longest_way

MAX_CHARACTERS = 1 << 18
MAX_RULES = 1000
MAX_DEPTH = 256  # of rules and groups, which llguidance follows on the native stack
MAX_REPETITIONS = 4096  # a row of optional items takes quadratic time
_LEXEME = re.compile(r'#.*|"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|\{[^{}]*\}|[\w-]+|::=|[.()?*+]')
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")


def lark_of(gbnf: str) -> str:
    """Raises ValueError for a grammar that cannot be used."""
    check_limit(len(gbnf), MAX_CHARACTERS, "characters")
    _check_size([lexeme for lexeme in _LEXEME.findall(gbnf) if lexeme[0] != "#"])
    # llguidance's lexer is greedy. Below a new root, a grammar without recursion is one lexeme, and so is exact.
    source = f"{_LEXEME.sub(_respelled, gbnf)}\nroot ::= r-root\n"
    try:
        return gbnf_to_lark(source)
    except RecursionError:
        raise
    except Exception as error:  # the converter raises plain ones
        raise ValueError(re.sub(r"\br-", "", str(error))) from None


def _check_size(lexemes: list[str]) -> None:
    check_limit(sum(lexeme[0] in "?*+{" for lexeme in lexemes), MAX_REPETITIONS, "repetitions")
    starts = [index for index, lexeme in enumerate(lexemes[1:]) if lexeme == "::="]
    check_limit(len(starts), MAX_RULES, "rules")
    rules: dict[str, list[str]] = {"root": []}
    rules |= {lexemes[start]: lexemes[start:end] for start, end in pairwise([*starts, len(lexemes)])}
    bits = {name: 1 << number for number, name in enumerate(rules)}
    heights = [max(accumulate(((each == "(") - (each == ")") for each in rule), initial=1)) for rule in rules.values()]
    reach = [sum(bits.get(each, 0) for each in {name, *rule}) for name, rule in rules.items()]
    check_limit(longest_way(heights, reach), MAX_DEPTH, "levels of rules and groups")


def _respelled(match: re.Match[str]) -> str:
    """Avoids what the converter reads otherwise than llama.cpp."""
    lexeme = match[0]
    if lexeme == ".":
        return "[\\x00-\U0010ffff]"  # also a line break
    if lexeme[0] in '"[':
        return _ESCAPE.sub(lambda escape: _character(escape[0], lexeme[0] == '"'), lexeme)
    if lexeme[0] == "#":
        return ""
    return f"r-{lexeme}" if re.match(r"[\w-]", lexeme) else lexeme  # `start` is Lark's own name


def _character(escape: str, in_string: bool) -> str:
    if len(escape) > 2:
        code = int(escape[2:], 16)
        return chr(code) if code > 0x7F else f"\\x{code:02x}"
    return escape[1] if in_string and escape[1] in "[]" else escape
