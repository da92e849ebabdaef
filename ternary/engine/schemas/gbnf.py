"""llama.cpp's grammars as llguidance's, through its converter."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

MAX_CHARACTERS = 1 << 18
MAX_RULES = 1000  # llguidance follows them on the native stack
MAX_NESTING = 1000  # of all groups together, for the same reason
_LEXEME = re.compile(r'#.*|"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|\{[^{}]*\}|[\w-]+|::=|[.()]')
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")


def lark_of(gbnf: str) -> str:
    """Raises ValueError for a grammar that cannot be used."""
    if len(gbnf) > MAX_CHARACTERS:
        raise ValueError(f"it has more than the limit of {MAX_CHARACTERS:,} characters")
    _check_size(_LEXEME.findall(gbnf))
    # llguidance's lexer is greedy. Below a new root, a grammar without recursion is one lexeme, and so is exact.
    source = f"{_LEXEME.sub(_respelled, gbnf)}\nroot ::= r-root\n"
    try:
        return gbnf_to_lark(source)
    except RecursionError:
        raise
    except Exception as error:  # the converter raises plain ones
        raise ValueError(re.sub(r"\br-", "", str(error))) from None


def _check_size(lexemes: list[str]) -> None:
    if lexemes.count("::=") > MAX_RULES:
        raise ValueError(f"it has more than the limit of {MAX_RULES:,} rules")
    total = depth = deepest = 0
    for lexeme in [*lexemes, "::="]:
        depth += (lexeme == "(") - (lexeme == ")")
        deepest = max(deepest, depth)
        if lexeme == "::=":
            total, deepest = total + deepest, 0
    if total > MAX_NESTING:
        raise ValueError(f"its rules together have more than the limit of {MAX_NESTING:,} levels of parentheses")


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
