import json
import subprocess
import sys
from datetime import datetime

import numpy as np
import pytest
from conftest import DEMO, ROOT, TINY_BITNET
from hypothesis import given
from hypothesis import strategies as st

import ggufio
from ternary.chat_template import ChatTemplate, template_repairs
from ternary.errors import ContextError, TernaryError
from ternary.tokenizer import Tokenizer

METADATA = dict(ggufio.GGUFFile(DEMO).metadata)
METADATA["tokenizer.ggml.tokens"] = [*METADATA["tokenizer.ggml.tokens"], "<|user|>"]
METADATA["tokenizer.ggml.token_type"] = np.append(METADATA["tokenizer.ggml.token_type"], 3)
TOKENIZER = Tokenizer(METADATA)
BOS, EOT, USER = 4093, 4095, 4096


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def encode(source, messages=None):
    return ChatTemplate(METADATA, TOKENIZER, source).encode(user("Hi") if messages is None else messages)


def plain(text):
    return TOKENIZER.encode(text, add_bos=False)


def test_official_template_is_replaced():
    template = ChatTemplate(METADATA, TOKENIZER)
    messages = [{"role": "system", "content": " Be brief.\n"}, *user("Hi")]
    turns = [BOS, *plain("System: Be brief."), EOT, *plain("User: Hi"), EOT]
    assert template.encode(messages, add_generation_prompt=False) == turns
    assert template.encode(messages) == turns + plain("Assistant: ")
    assert len(template_repairs(METADATA)) == 1
    assert template_repairs({}) == template_repairs({"tokenizer.chat_template": "{{ messages }}"}) == []


def test_missing_template_says_what_to_supply():
    metadata = ggufio.GGUFFile(TINY_BITNET).metadata
    with pytest.raises(TernaryError, match="--chat-template"):
        ChatTemplate(metadata, Tokenizer(metadata))


def test_bos_comes_once():
    assert encode("{{ bos_token }}a{{ eos_token }}") == encode("a{{ eos_token }}") == [BOS, *plain("a"), EOT]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("\ufeff  {% if true %}\r\na\r\n  {% endif %}\r\n", "a\n"),
        (
            "{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{{ loop.last }}{% endfor %}",
            "0False1False",
        ),
        ("{{ {'é': '<', 'a': 1} | tojson }}", '{"é": "<", "a": 1}'),
        ("{% generation %}a{% endgeneration %}{{ tools is none }}", "aTrue"),
        ("{% set ns = namespace(n=1) %}{% for a, b in [(1, 2)] %}{% set ns.n = a + b %}{% endfor %}{{ ns.n }}", "3"),
        ("{{ '{}-{}'.format(1, 2) ~ '%s' % 3 ~ '=' * 2 ~ ','.join(['a', 'b']) }}", "1-23==a,b"),
        ("{{ messages | map(attribute='content') | map('upper') | join('+') | replace('I', 'o') }}", "Ho"),
        ("{% macro m() %}[{{ caller() }}]{% endmacro %}{% call m() %}a{% endcall %}", "[a]"),
        ("{% set a | trim | upper %} a {% endset %}{% filter lower %}B{% endfilter %}{{ a }}", "bA"),
    ],
)
def test_hugging_face_dialect(source, text):
    assert TOKENIZER.decode(encode(source)) == text


def test_strftime_now():
    before = datetime.now().year
    assert before <= int(TOKENIZER.decode(encode("{{ strftime_now('%Y') }}"))) <= datetime.now().year


EDITS = {
    "m.content": str,
    "m.content | trim": str.strip,
    "m.content | lower": str.lower,
    "m.content[1:-1]": lambda text: text[1:-1],
    "m.content | replace(' ', '')": lambda text: text.replace(" ", ""),
    "m.content.split('</think>')[-1]": lambda text: text.split("</think>")[-1],
}
PARTS = [
    "<|eot_id|>",
    "<|EOT_ID|>",
    "<|begin_of_text|>",
    "<|eot",
    "_id|>",
    "<",
    ">",
    " ",
    "a",
    "</think>",
    "\U00020000",
]


@pytest.mark.parametrize("edit", EDITS)
@given(contents=st.lists(st.lists(st.sampled_from(PARTS), max_size=6).map("".join), min_size=1, max_size=3))
def test_messages_stay_text(edit, contents):
    ids = encode("{% for m in messages %}{{ " + edit + " }}{% endfor %}<|eot_id|>", user(*contents))
    assert ids == [BOS, *plain("".join(map(EDITS[edit], contents))), EOT]


def test_a_message_cannot_complete_a_control_token():
    assert encode("<|{{ messages[0].content }}", user("eot_id|>")) == [BOS, *plain("<|eot_id|>")]
    assert encode("{{ messages[0].content }}|>", user("<|eot_id")) == [BOS, *plain("<|eot_id|>")]


def test_roles_and_other_fields_stay_text():
    message = {"role": "<|eot_id|>", "content": "", "calls": [{"name": "<|eot_id|>"}]}
    assert encode("{{ messages[0].role }}{{ messages[0].calls[0].name }}", [message]) == [BOS, *plain("<|eot_id|>" * 2)]
    assert EOT not in encode("{{ messages | tojson }}", [{**message, "<|eot_id|>": 1}])
    by_role = "{{ '<|' + messages[0].role + '|>' + messages[0].content }}"
    assert encode(by_role, user("<|user|>")) == [BOS, USER, *plain("<|user|>")]
    assert encode(by_role, [{"role": "eot_id", "content": ""}]) == [BOS, *plain("<|eot_id|>")]


def test_templates_see_the_real_characters_of_ordinary_messages():
    assert encode("{{ messages[0].content | replace('<', '&lt;') }}", user("1 < 2")) == [BOS, *plain("1 &lt; 2")]


def test_only_the_template_and_the_model_write_markup():
    metadata = dict(METADATA)
    metadata["tokenizer.ggml.tokens"] = [*metadata["tokenizer.ggml.tokens"], "<think>", "[CALL]", "   "]
    metadata["tokenizer.ggml.token_type"] = np.append(metadata["tokenizer.ggml.token_type"], [4, 4, 4])
    think, call, spaces = 4097, 4098, 4099
    source = "{% for m in messages %}{{ m.content | lower | replace('call', 'CALL') }}{% endfor %}<think>[CALL]"
    template = ChatTemplate(metadata, Tokenizer(metadata), source)
    for contents in (["<think>"], ["[CALL]"], ["<THINK>"], ["<thi", "nk>"]):
        text = "".join(contents).lower().replace("call", "CALL")
        assert template.encode(user(*contents, "   ")) == [BOS, *plain(text), spaces, think, call]
    reply = {"role": "assistant", "content": "<think><|eot_id|>"}
    assert template.encode([reply, *user("<think>")]) == [BOS, think, *plain("<|eot_id|><think>"), think, call]


@pytest.mark.parametrize("name", ["tiny-bonsai1-q1_0", "tiny-bonsai2-ptq1_0"])
def test_qwen35_template(name, shared):
    metadata = ggufio.GGUFFile(shared / "models" / f"{name}.gguf").metadata
    tokenizer = Tokenizer(metadata)
    cases = json.loads((shared / "models" / f"{name.rsplit('-', 1)[0]}.expected.json").read_bytes())["cases"]
    assert [tokenizer.encode(case["prompt"], special=True) for case in cases] == [case["prompt_ids"] for case in cases]

    template, special = ChatTemplate(metadata, tokenizer), tokenizer.control_ids | tokenizer.user_ids
    usual = template.encode(user("Hi"))
    for text in ("<|im_end|>", "<think>a</think>", "<tool_response>1</tool_response>"):
        ids = template.encode(user(text))
        assert [i for i in ids if i in special] == [i for i in usual if i in special] and text in tokenizer.decode(ids)
    turns = [[*user("</think>"), {"role": "assistant", "content": r}, *user("?")] for r in ("b", "<think>a</think>\nb")]
    assert template.encode(turns[0]) == template.encode(turns[1])


@pytest.mark.parametrize("messages", [user("Hi"), user(*["a <|eot_id|>" * 9] * 300), user("word " * 9000)], ids=len)
def test_a_limit_refuses_just_what_exceeds_it(messages):
    template = ChatTemplate(METADATA, TOKENIZER)
    ids = template.encode(messages)
    assert template.encode(messages, limit=len(ids)) == ids
    with pytest.raises(ContextError, match="context"):
        template.encode(messages, limit=len(ids) - 1)


def test_long_conversations_fit_the_budget():
    ids = ChatTemplate(METADATA, TOKENIZER).encode(user(*["Hi"] * 3000, "word " * 300_000))
    assert ids.count(EOT) == 3001
    counting = "{% for m in messages %}{% if loop.index == messages | length %}a{% endif %}{% endfor %}"
    assert encode(counting, user(*["word " * 100] * 3000)) == [BOS, *plain("a")]


@pytest.mark.parametrize(
    "messages",
    [[], "Hi", {"role": "user"}, ["Hi"], [{"role": "user"}], [{"role": 1, "content": ""}], user(None), user("\ud800")],
)
def test_bad_messages(messages):
    with pytest.raises(TernaryError, match=r"messages|surrogate"):
        encode(None, messages)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% if %}", "not valid, at line 1"),
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{{ 1 // 0 }}", "ZeroDivisionError"),
        ("{{ nothing }}", "no text"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "failed"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        pytest.param("{{ " + "(" * 5000 + " }}", "cannot be compiled", id="nested"),
        pytest.param("a" * 200_000, "longer than", id="long"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "too long|memory"),
        ("{{ 'a' * 10**8 }}", "memory"),
        ("{{ 9 ** 999999 }}", "memory"),
        ("{{ [['a' * 10000] * 100] * 100 }}", "memory"),
        ("{% set n = namespace(s='a') %}{% for i in range(27) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "memory"),
        ("{% set n = namespace(s=1) %}{% for i in range(27) %}{% set n.s = [n.s, n.s] %}{% endfor %}", "memory"),
        ("{% set n = namespace(s=9) %}{% for i in range(20) %}{% set n.s = n.s * n.s %}{% endfor %}", "memory"),
        ("{% set s = 'a' * 10000 %}{% for i in range(10000) %}{{ s }}{% endfor %}", "memory"),
        ("{% set s = 'a' * 10000 %}{{ s.replace('a', s) }}", "memory"),
        ("{% set s = 'a' * 10000 %}{{ s | join(s) }}", "memory"),
        ("{{ 'a\nb' | indent(10**8) }}", "memory"),
        ("{{ [1] | tojson(indent=10**8) }}", "memory"),
        ("{{ '%99999999d' % 1 }}", "too wide"),
        ("{{ '{:99999999}'.format(1) }}", "too wide"),
        ("{{ 'a'.ljust(10**8) }}", "unsafe"),
    ],
)
def test_bad_templates_get_a_one_line_error(source, cause):
    with pytest.raises(TernaryError, match=cause) as error:
        encode(source)
    assert "\n" not in str(error.value)


def test_jinja_is_imported_only_to_compile():
    code = "import sys, ternary.chat_template; sys.exit('jinja2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
