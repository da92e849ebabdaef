"""Small chat models with random weights in each family's format, and scripts that put words in their mouths."""

import contextlib
import json
from functools import cache

import numpy as np
import pytest
from conftest import DEMO
from model_files import random_model, random_qwen35

from ggufio import GGUFFile
from ternary import LLM

CONTROLS = ["<|im_start|>", "<|im_end|>"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

_CHATML = """\
{% if reasoning_effort | default('xhigh') not in ('low', 'medium', 'xhigh') %}{{ raise_exception('effort') }}{% endif %}
{% if tools or reasoning_effort or note %}
<|im_start|>system
{{ reasoning_effort }}{{ note }}
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}<|im_end|>
{% endif %}
{% set question = namespace(at=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set question.at = loop.index %}{% endif %}{% endfor %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.index > question.at %}
<think>
{{ m.reasoning_content }}
</think>

{% endif %}
{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content | trim -}}
{% for call in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>
CALL
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else OPENING }}
{%- endif %}"""
_TAGGED_CALL = """\
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}
<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}
</function>"""
_JSON_CALL = '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
_LISTED = """\
{% if tools %}<|system|>{{ tools | tojson }} Put a list of calls in <tool_call></tool_call>.{% endif %}
{% for m in messages if tools or m.role != 'tool' %}
{{ '<|assistant|><tool_response>' + m.content + '</tool_response>' if m.role == 'tool' -}}
{{ '<|' + m.role + '|>' + m.content if m.role != 'tool' -}}
{{ '<tool_call>' + m.tool_calls | tojson(indent=2) + '</tool_call>' if tools and m.tool_calls -}}
{{ eos_token if m.role == 'assistant' }}
{% endfor %}
<|assistant|>"""
_LIKE_QWEN35 = _CHATML.replace("CALL", _TAGGED_CALL).replace("OPENING", "'<think>\\n'")
_LIKE_QWEN3 = _CHATML.replace("CALL", _JSON_CALL).replace("OPENING", "''")
# Each has a template, and the type of its markup tokens if it has any.
FAMILIES = {
    "tagged": (_LIKE_QWEN35, 4),
    "recurrent": (_LIKE_QWEN35, 4),
    "json": (_LIKE_QWEN3, 4),
    "control tags": (_LIKE_QWEN3, 3),
    "text tags": (_LIKE_QWEN3, None),
    "listed": (_LISTED, None),  # like Falcon3
    "generic": ("chatml", None),
}


def chat_model(folder, family):
    template, markup_type = FAMILIES[family]
    return LLM(_model_file(folder, markup_type, family == "recurrent"), 1, chat_template=template)


@cache
def _model_file(folder, markup_type, is_recurrent):
    with GGUFFile(DEMO) as demo:
        keys = {key: value for key, value in demo.metadata.items() if key.startswith("tokenizer.ggml.")}
    added = dict.fromkeys(CONTROLS, 3) | (dict.fromkeys(MARKUP, markup_type) if markup_type else {})
    keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"], *added]
    keys["tokenizer.ggml.token_type"] = np.append(keys["tokenizer.ggml.token_type"], list(added.values()))
    keys["tokenizer.ggml.pre"] = "llama-bpe"
    sizes = {"vocab_size": len(keys["tokenizer.ggml.tokens"]), "context_length": 8192}
    path, shape = (
        folder / f"chat-{markup_type}-{is_recurrent}.gguf",
        {"width": 128, "ffn": 128, "heads": 2, "kv_heads": 1},
    )
    if is_recurrent:
        return random_qwen35(path, sizes, more=keys, **shape)
    return random_model(path, layers=1, keys=sizes, more=keys, **shape)


def user(content):
    return [{"role": "user", "content": content}]


def tool(name, properties=None, required=None, **schema):
    """All properties are required unless some are listed."""
    if properties is not None:
        schema |= {
            "type": "object",
            "properties": properties,
            "required": [*properties] if required is None else required,
        }
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}


def spelled(llm, ids):
    return b"".join(map(llm.loaded.tokenizer.spelling, ids)).decode()


class Refused(Exception):
    """The grammar does not allow the rest of the script, which is the message."""


@cache
def _tokens_by_spelling(tokenizer):
    return {tokenizer.spelling(token): token for token in range(len(tokenizer))}


class Script:
    """A sampling stage that writes a text in the longest tokens allowed, and then ends. No token spans a NUL."""

    def __init__(self, llm, text):
        self.rest, self._tokens = (text + "\0<|im_end|>").encode(), _tokens_by_spelling(llm.loaded.tokenizer)

    def __call__(self, candidates, history):
        self.rest = self.rest.lstrip(b"\0") or b"<|im_end|>"
        for length in range(20, 0, -1):
            if (token := self._tokens.get(self.rest[:length])) is not None and (kept := candidates.ids == token).any():
                self.rest = self.rest[length:]
                return candidates.keep(kept)
        raise Refused(self.rest.decode(errors="replace").removesuffix("\0<|im_end|>"))


def streamed(llm, messages, **options):
    """The result, once its events have been seen to add up to it."""
    stream = llm.chat(messages, stream=True, **options)
    events, result = list(stream.events()), stream.result
    assert all(bool(event.text) + bool(event.reasoning) + bool(event.call) <= 1 for event in events)
    assert "".join(event.text for event in events) == result.text
    assert "".join(event.reasoning for event in events) == result.reasoning
    assert [*event.logprobs for event in events] == (result.logprobs or [])
    deltas = [event.call for event in events if event.call]
    assert {delta.index for delta in deltas} == set(range(len(result.tool_calls)))
    for index, call in enumerate(result.tool_calls):
        first, *rest = own = [delta for delta in deltas if delta.index == index]
        assert (first.id, first.name, "".join(delta.arguments for delta in own)) == (call.id, call.name, call.arguments)
        assert not any(delta.id or delta.name for delta in rest)
    return result


def says(llm, text, messages=None, **options):
    return streamed(llm, messages or user("Hi"), stages=[Script(llm, text)], **options)


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def written(family, *calls):
    """Calls as the family's models write them."""
    if family in ("tagged", "recurrent"):

        def bare(value):
            return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

        blocks = [
            f"<function={name}>\n"
            + "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in arguments.items())
            + "</function>"
            for name, arguments in calls
        ]
    else:
        blocks = [json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls]
    if family in ("listed", "generic"):
        return f"<tool_call>[{', '.join(blocks)}]</tool_call>"
    return "\n".join(f"<tool_call>\n{block}\n</tool_call>" for block in blocks)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives each family's model, opened on first use."""
    with contextlib.ExitStack() as stack:
        yield cache(lambda family: stack.enter_context(chat_model(tmp_path_factory.getbasetemp(), family)))
