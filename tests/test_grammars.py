"""Replies under a regex or a GBNF grammar."""

import re

import chat_models
import pytest
from chat_models import Refused, says

from ternary import TernaryError

pytest.importorskip("llguidance")
models = chat_models.models
SUMS = """
# Recursive, and with a name that Lark has a use for.
root  ::= start ("+" start)*
start ::= [0-9]{1,3} | "(" root ")"
"""


@pytest.mark.parametrize(
    ("option", "source", "right", "wrong"),
    [
        ("regex", r"\d{2}/[a-c]+", "12/abc", "١٢/a"),
        ("regex", r"^(yes|no)$", "no", "no!"),
        ("regex", "(?i)a b\n.", "A b\né", "ab"),
        ("grammar", SUMS, "1+(20+300)", "(1+2"),
        ("grammar", 'root ::= [a-z]+ "ing"', "singing", "sang"),
        ("grammar", r'root ::= "\u00e9\x41\[#" [\u4e00-\u9fff\]] .', "éA[#中\n", "eA"),
        ("grammar", 'root ::= (\n  "a" |\n  "b"\n)+ item\r\nitem ::= | "."', "ab", "abc"),
    ],
)
def test_a_reply_follows_its_grammar(models, option, source, right, wrong):
    llm = models("generic")
    result = says(llm, right, **{option: source})
    assert (result.text, result.finish_reason) == (right, "eos")
    with pytest.raises(Refused):
        says(llm, wrong, **{option: source})


def test_sampled_text_matches(demo):
    pattern = r"[A-Z][a-z]{2,6}( [a-z]{1,6}){2}\."
    for result in demo.generate(["Water", "A city", "1, 2"], regex=pattern, seed=0):
        assert re.fullmatch(pattern, result.text) and result.finish_reason == "eos"


def test_only_counted_repetition_is_spared(models):
    llm = models("generic")
    assert says(llm, "the cat " * 100, regex="(the cat ){500}", max_tokens=150).finish_reason == "length"
    assert says(llm, "the cat " * 100, regex="(the cat )+", max_tokens=150).finish_reason == "loop"


@pytest.mark.parametrize(
    ("option", "source", "cause"),
    [
        ("regex", "(a", "regex"),
        ("regex", "(?=a)b", "look"),
        ("regex", "a" * 5000, "limit"),
        ("regex", "(" * 2000 + ")" * 2000, "invalid regex"),
        ("grammar", 'other ::= "a"', "'root' not found"),
        ("grammar", 'root ::= "a', "grammar cannot be used"),
        ("grammar", "root ::= " + "(" * 900 + '"a"' + ")" * 900, "levels"),
        ("grammar", "root ::= r0\n" + "".join(f'r{n} ::= ("a" r{n + 1})?\n' for n in range(500)), "levels"),
        ("grammar", "root ::= " + "[ab]? " * 5000, "repetitions"),
        ("grammar", "".join(f"r{n} ::= r{n + 1}\n" for n in range(2000)), "limit"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_grammar_is_refused(demo, option, source, cause):
    with pytest.raises(TernaryError, match=cause):
        demo.generate("a", max_tokens=1, **{option: source})
