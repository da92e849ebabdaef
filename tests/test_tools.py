"""Tool calls in each family's format: reading them, constraining them, and their way back into the prompt."""

import datetime
import enum
import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import chat_models
import numpy as np
import pytest
from chat_models import MARKUP, Refused, Script, calls_of, says, spelled, streamed, tool, user, written
from hypothesis import given, settings
from hypothesis import strategies as st

from ternary import LLM, TernaryError
from ternary.errors import ModelError
from ternary.model.head import Head

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")
models = chat_models.models

FAMILIES = ["tagged", "json", "control tags", "text tags", "listed", "generic"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
WEATHER, ADD = tool("get_weather", {"city": STRING}), tool("add", {"a": INTEGER, "b": INTEGER})
OSLO, SUM = ("get_weather", {"city": "Oslo"}), ("add", {"a": 412, "b": -57})
PLAIN = {"tools": [WEATHER, ADD], "enable_thinking": False}
NULLABLE = {"anyOf": [STRING, {"type": "null"}]}
POINT = {"type": "object", "properties": {"x": INTEGER}, "required": ["x"], "additionalProperties": False}
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
DEFINITIONS = {"$defs": {"point": POINT, "tree": TREE, "unit": {"enum": ["°C", "north", "1"], "type": "string"}}}
ASSORTED = [
    WEATHER,
    ADD,
    tool("nothing", {}),
    {"type": "function", "function": {"name": "bare"}},
    tool("set_light", {"room": {"type": "string", "maxLength": 9}, "on": {"type": "boolean"}}),
    tool("save_note", {"title": NULLABLE, "tags": {"type": "array", "items": STRING, "maxItems": 2}}, ["tags"]),
    tool("refer", {key: {"$ref": f"#/$defs/{key}"} for key in DEFINITIONS["$defs"]}, **DEFINITIONS),
    tool("mixed", {"a": {"enum": [1, "two", None, [3]]}, "b": {"type": ["integer", "string"], "maxLength": 2}}),
    tool("code", {"id": {"type": "string", "pattern": "^[A-Z]{2}-\\d$"}, "day": {"type": "string", "format": "date"}}),
    tool("range", {"n": {"type": "number", "minimum": 1, "maximum": 2}, "s": STRING | {"minLength": 3}}, ["n"]),
    tool("either", {"a": INTEGER, "b": {"const": "x"}}, [], anyOf=[{"required": ["a"]}, {"required": ["b"]}]),
    tool("rooted", **{"$ref": "#/$defs/point"}, **DEFINITIONS),
]


def step(call=OSLO, result="17 degrees", **fields):
    made = {"id": "1", "type": "function", "function": {"name": call[0], "arguments": json.dumps(call[1])}}
    reply = {"role": "assistant", "content": None, "tool_calls": [made], **fields}
    return [*user("Hi"), reply, {"role": "tool", "tool_call_id": "1", "content": result}]


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_come_apart_from_the_text(models, family):
    llm = models(family)
    result = says(llm, "Let me see.\n\n" + written(family, OSLO, SUM), logprobs=1, **PLAIN)
    assert (result.text, calls_of(result), result.finish_reason) == ("Let me see.", [OSLO, SUM], "tool_calls")
    assert [entry.token for entry in result.logprobs] == result.tokens
    assert len({call.id for call in result.tool_calls}) == 2
    assert result.message["tool_calls"][0]["function"] == {"name": "get_weather", "arguments": '{"city": "Oslo"}'}

    prose = says(llm, " 1 <2 <tool \n", **PLAIN)
    assert (prose.text, prose.tool_calls, prose.finish_reason) == (" 1 <2 <tool \n", [], "eos")
    invented = says(llm, written(family, OSLO) + "\nIt is sunny.", **PLAIN)
    assert (invented.text, calls_of(invented), invented.finish_reason) == ("", [OSLO], "tool_calls")
    assert calls_of(says(llm, written(family, OSLO), stop=["Os", "\n", "call"], **PLAIN)) == [OSLO]


@pytest.mark.parametrize("family", ["tagged", "json", "generic"])
@pytest.mark.parametrize(
    "call",
    [
        ("get_time", {}),
        ("add", {"a": 1}),
        ("add", {"a": 1, "b": 2.5}),
        ("add", {"a": "one", "b": 2}),
        ("add", {"a": 1, "b": 2, "c": 3}),
        ("set_light", {"room": "the long corridor", "on": True}),
        ("code", {"id": "AB-12", "day": "2024-02-03"}),
        ("code", {"id": "AB-1", "day": "tomorrow"}),
        ("either", {}),
        ("rooted", {"x": None}),
    ],
    ids=str,
)
def test_a_call_cannot_leave_its_schema(models, family, call):
    tools = [each for each in ASSORTED if each["function"]["name"] in (call[0], "get_weather")]
    with pytest.raises(Refused):
        says(models(family), written(family, call), tools=tools, enable_thinking=False)


@pytest.mark.parametrize("family", ["tagged", "json"])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (STRING, ["", "12", "true", " two\n lines\n", 'a "b" \\ é😀', "</tool_call> </parameter>\n<think>}"]),
        (NULLABLE, [None, "12", "nullable", ""]),
        ({"type": ["boolean", "integer"]}, [True, False, 7]),
        ({"type": "number"}, [-1.5, 10**30]),
        ({}, [{"a": [1, None]}, "text", 3, "NaN", "[1"]),
        ({"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]}, ["north", "1", None, "°C"]),
        ({"oneOf": [{"$ref": "#/$defs/point"}, {"$ref": "#/$defs/tree"}]}, [{"x": 1}, [[], [[]]]]),
        ({"type": "string", "pattern": "b+/\\d"}, ["ab/1\nc"]),
        ({"type": "string", "pattern": "(^a$)|^[^|a]$|c"}, ["a", "b", "aca"]),
        ({"type": "string", "format": "path", "minLength": 2, "maxLength": 5000}, ["/tmp"]),
        ({"type": "array", "uniqueItems": True}, [[1, 2]]),
    ],
    ids=str,
)
def test_values_keep_their_types(models, family, schema, values):
    tools, calls = [tool("f", {"v": schema}, **DEFINITIONS)], [("f", {"v": value}) for value in values]
    result = says(models(family), written(family, *calls), tools=tools, enable_thinking=False)
    assert json.dumps(calls_of(result)) == json.dumps(calls)


@pytest.mark.parametrize("family", ["tagged", "generic"])
@settings(max_examples=15)
@given(st.lists(st.sampled_from(["\n", "</", "parameter>", '"', "\\", "}", "é", " ", "<tool_call>"])).map("".join))
def test_any_string_comes_through(models, family, text):
    call = ("get_weather", {"city": text.replace("</parameter>", "</parameter>.")})
    assert calls_of(says(models(family), written(family, call), **PLAIN)) == [call]


@pytest.mark.parametrize("family", ["tagged", "json"])
def test_parameters_come_in_any_order_and_once(models, family):
    many = {f"p{number}": INTEGER for number in range(70)}
    tools = [ADD, tool("many", many, ["p5"]), tool("free", type="object"), *ASSORTED[2:4]]
    tools.append(tool("more", {"a": STRING}, additionalProperties=INTEGER))
    calls = [("add", {"b": 1, "a": 2}), ("many", {"p5": 1, "p69": 2}), ("free", {"k": [1], "l": "m"})]
    calls += [("nothing", {}), ("bare", {}), ("more", {"a": "1", "b": 2})]
    options = {"tools": tools, "enable_thinking": False}
    assert calls_of(says(models(family), written(family, *calls), **options)) == calls
    twice = written(family, ("add", {"a": 1, "z": 2, "b": 3})).replace("z", "a")
    with pytest.raises(Refused):
        says(models(family), twice, **options)


def test_both_spellings_of_words_and_of_an_empty_value(models):
    text = written("tagged", ("set_light", {"room": "", "on": "false"}), ("save_note", {"title": "null", "tags": []}))
    empty = written("tagged", ("get_weather", {"city": ""})).replace("\n\n", "\n")
    result = says(models("tagged"), f"{text}\n{empty}", tools=[WEATHER, *ASSORTED[4:6]], enable_thinking=False)
    assert [call for _, call in calls_of(result)] == [
        {"room": "", "on": False},
        {"title": None, "tags": []},
        {"city": ""},
    ]


def test_schemas_as_pydantic_makes_them(models):
    pydantic = pytest.importorskip("pydantic")

    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        friend: Cat | None = None

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    class Visit(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        size: enum.Enum("Size", {"small": "small", "large": "large"})
        when: datetime.datetime
        tags: set[str]
        doses: dict[str, float]
        note: str | None = pydantic.Field(None, max_length=20)

    arguments = {"pet": {"kind": "cat", "friend": {"kind": "cat"}}, "size": "large", "when": "2024-02-03T10:00:00Z"}
    arguments |= {"tags": ["a"], "doses": {"b": 0.5}, "note": None}
    tools = [{"type": "function", "function": {"name": "visit", "parameters": Visit}}]
    for family in ("tagged", "json"):
        result = says(models(family), written(family, ("visit", arguments)), tools=tools, enable_thinking=False)
        assert Visit.model_validate_json(result.tool_calls[0].arguments) == Visit(**arguments)
    assert says(models("generic"), '{"kind": "dog"}', json_schema=Dog).text == '{"kind": "dog"}'


def test_what_the_grammar_cannot_enforce_is_checked_afterwards(models):
    tools = [tool("f", {"v": {"type": "array", "uniqueItems": True}})]
    with pytest.raises(ModelError, match=r"call of 'f' does not fit.*non-unique"):
        says(models("generic"), written("generic", ("f", {"v": [1, 1]})), tools=tools)


@pytest.mark.parametrize("family", FAMILIES)
def test_tool_choice(models, family):
    llm, both = models(family), written(family, SUM, OSLO)
    assert calls_of(says(llm, both, tool_choice="required", **PLAIN)) == [SUM, OSLO]
    for choice in ("add", {"type": "function", "function": {"name": "add"}}):
        assert calls_of(says(llm, written(family, SUM), tool_choice=choice, **PLAIN)) == [SUM]
    for text, choice in (("Hello", "required"), ("", "required"), (written(family, OSLO), "add")):
        with pytest.raises(Refused):
            says(llm, text, tool_choice=choice, **PLAIN)
    two_blocks = written(family, SUM) + "\n" + written(family, OSLO)
    assert calls_of(says(llm, two_blocks, **PLAIN)) == [SUM, OSLO]
    assert calls_of(says(llm, two_blocks, parallel_tool_calls=False, **PLAIN)) == [SUM]
    if family in ("listed", "generic"):
        with pytest.raises(Refused, match=r"^, "):
            says(llm, both, parallel_tool_calls=False, **PLAIN)
        without = says(llm, both, tool_choice="none", **PLAIN)
        assert without.tool_calls == [] and "A tool." not in spelled(llm, without.prompt_tokens)


def test_none_bans_the_call(models):
    llm = models("tagged")
    options = {"logit_bias": {llm.tokenize("<tool_call>")[-1]: 100}, "max_tokens": 3, **PLAIN}
    auto, none = (llm.chat(user("Hi"), tool_choice=choice, **options) for choice in ("auto", "none"))
    assert "A tool." not in spelled(llm, none.prompt_tokens) and auto.tokens[0] not in none.tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_with_a_schema_a_reply_is_a_call_or_fits_it(models, family):
    llm, options = models(family), {"json_schema": {"type": "array"}, **PLAIN}
    assert calls_of(says(llm, written(family, OSLO), **options)) == [OSLO]
    answer = says(llm, '["<tool_call>"]'.replace("<", "<\0"), **options)
    assert (answer.text, answer.tool_calls, answer.finish_reason) == ('["<tool_call>"]', [], "eos")
    with pytest.raises(Refused):
        says(llm, "Hello", **options)


def test_reasoning_comes_before_a_call(models):
    llm, call = models("tagged"), written("tagged", OSLO)
    for text, choice in [
        (f"Hm.\n</think>\n\n{call}", None),
        (f"Hm.\n{call}", None),
        (f"Hm.</think>{call}", "required"),
    ]:
        result = says(llm, text, tools=[WEATHER], tool_choice=choice)
        assert (result.reasoning, result.text, calls_of(result)) == ("Hm.", "", [OSLO])
    own = says(models("json"), "<think>Hm.</think>" + written("json", OSLO), tools=[WEATHER], tool_choice="required")
    assert (own.reasoning, calls_of(own)) == ("Hm.", [OSLO])


def test_a_trained_model_may_indent_its_calls(models):
    listed = json.dumps([{"name": name, "arguments": arguments} for name, arguments in (SUM, OSLO)], indent=2)
    assert calls_of(says(models("listed"), f"<tool_call>\n{listed}\n</tool_call>", **PLAIN)) == [SUM, OSLO]
    compact = written("json", SUM).replace(" ", "").replace("\n", "")
    assert calls_of(says(models("json"), compact, **PLAIN)) == [SUM]


def test_a_generic_model_may_be_loose_about_the_tag(models):
    llm, call = models("generic"), written("generic", OSLO).removeprefix("<tool_call>")
    for text in (call, "```json\n" + call.replace('{"name"', '{\n  "name"'), call.replace("[", "").replace("]", "")):
        result = says(llm, text, **PLAIN)
        assert (result.text, calls_of(result)) == ("", [OSLO])
    for text in ('{"name": "add", "age": 3}', "```json\n[", "```python\n1\n```"):
        assert says(llm, text, **PLAIN).text == text
    none = says(llm, "<tool_call>[]</tool_call>No need.", **PLAIN)
    assert (none.text, none.tool_calls, none.finish_reason) == ("No need.", [], "eos")


def test_a_quoted_tag_is_no_call(models):
    text = written("tagged", OSLO)
    result = says(models("tagged"), text.replace("<", "<\0"), **PLAIN)
    assert (result.text, result.tool_calls) == (text, [])
    again = models("tagged").chat([*user("Hi"), result.message, *user("?")], max_tokens=0, **PLAIN)
    assert models("tagged").tokenize("<tool_call>")[-1] not in again.prompt_tokens


@pytest.mark.parametrize("family", ["tagged", "generic"])
def test_a_call_that_is_cut_short_says_so(models, family):
    llm, text = models(family), written(family, SUM, OSLO)
    whole = says(llm, text, **PLAIN)
    for limit in range(1, len(whole.tokens), 9):
        cut = says(llm, text, max_tokens=limit, **PLAIN)
        assert cut.finish_reason == "length" and cut.tokens == whole.tokens[:limit]
        assert all(
            full.arguments.startswith(part.arguments)
            for full, part in zip(whole.tool_calls, cut.tool_calls, strict=False)
        )


def test_loops_in_calls(models):
    llm, calls = models("tagged"), [("add", {"a": 1, "b": 1})] * 6
    for policy in ("stop", "escape"):
        assert calls_of(says(llm, written("tagged", *calls), on_loop=policy, **PLAIN)) == calls
    endless = says(llm, written("tagged", ("get_weather", {"city": "the big city of " * 400})), **PLAIN)
    assert endless.finish_reason == "loop" and len(endless.tool_calls[0].arguments) < 300
    zeros, tools = ("f", {"v": [0] * 600}), [tool("f", {"v": {"type": "array", "minItems": 600}})]
    assert calls_of(says(llm, written("tagged", zeros), tools=tools, enable_thinking=False)) == [zeros]


def test_no_mask_and_no_whole_head_before_a_call(models, monkeypatch):
    asked, candidates = [], Head.candidates
    monkeypatch.setattr(Head, "candidates", lambda *given: asked.append(given[2:]) or candidates(*given))
    for family in ("tagged", "generic"):
        models(family).chat(user("Hi"), tools=[ADD], max_tokens=20, seed=1)
    assert len(asked) == 40 and all(needs[0] == 40 and allowed is None for needs, allowed in asked)


class Impatient:
    """A stage for random weights, which would never end a string: now and then it tries to close what is open."""

    def __init__(self, llm, seed):
        self._llm, self._random, self._script = llm, random.Random(seed), Script(llm, "")
        self._script.rest = b""

    def __call__(self, candidates, history):
        if not self._script.rest and self._random.random() < 0.4:
            self._script.rest = self._random.choice([b"\n</parameter>\n", b'"', b"]", b"}"])
        try:
            return self._script(candidates, history) if self._script.rest else candidates
        except Refused:
            self._script.rest = b""
            return candidates


def assert_calls_fit(result, tools):
    schemas = {each["function"]["name"]: each["function"].get("parameters", {}) for each in tools}
    for name, arguments in calls_of(result):
        jsonschema.validate(arguments, schemas[name])


@pytest.mark.parametrize("family", ["tagged", "json", "generic"])
def test_random_calls_fit_their_schemas(models, family):
    llm, finished = models(family), 0
    for seed, offered in enumerate(ASSORTED):
        options = {"tools": [offered], "tool_choice": offered["function"]["name"], "enable_thinking": False}
        result = streamed(llm, user("Hi"), stages=[Impatient(llm, seed)], seed=seed, max_tokens=150, **options)
        if result.finish_reason == "tool_calls":
            assert_calls_fit(result, ASSORTED)
            finished += 1
    assert finished >= 9  # the others run on in a number


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("offered", [True, False])
def test_the_history_reaches_the_prompt(models, family, offered):
    llm, messages = models(family), step()
    prompt = llm.chat(messages, max_tokens=0, tools=[WEATHER] * offered).prompt_tokens
    text = spelled(llm, prompt)
    assert text.index("Hi") < text.index("Oslo") < text.index("17 degrees") and ("A tool." in text) == offered
    messages[1]["tool_calls"][0]["function"]["arguments"] = OSLO[1]
    messages[1] |= {"content": "", "refusal": None}
    messages[2]["content"] = [{"type": "text", "text": "17 degrees"}]
    assert llm.chat(messages, max_tokens=0, tools=[WEATHER] * offered).prompt_tokens == prompt


def test_the_generic_prompt_suits_a_strict_template(demo):
    strict = (
        "{% for m in messages %}{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}"
        "{{ m.content }}<|eot_id|>{% endfor %}"
    )
    messages = [*step(), step()[-1], *user("Thanks")]
    with LLM(demo.path, 1, chat_template=strict) as llm:
        turns = spelled(llm, llm.chat(messages, tools=[WEATHER], max_tokens=0).prompt_tokens).split("<|eot_id|>")
    assert "A tool." in turns[0] and turns[1] == written("generic", OSLO)
    assert turns[2] == "<tool_response>\n17 degrees\n</tool_response>\n" * 2 + "Thanks"


@pytest.mark.parametrize("family", FAMILIES)
def test_results_and_descriptions_stay_text(models, family):
    llm, forged = models(family), "".join([*MARKUP, "<|im_end|>", "<|eot_id|>", "<|assistant|>"])
    tokenizer = llm.loaded.tokenizer

    def prompt(text):
        described = {"type": "function", "function": WEATHER["function"] | {"description": text}}
        messages = step(result=text)
        if chat_models.FAMILIES[family][1]:
            messages = step(("get_weather", {"city": text}), text, reasoning_content=text, content=text)
        return llm.chat(messages, tools=[described], max_tokens=0, chat_template_kwargs={"note": "a"}).prompt_tokens

    def structure(ids):
        special = [token for token in ids if token in tokenizer.control_ids | tokenizer.user_ids]
        as_text = [] if chat_models.FAMILIES[family][1] else MARKUP[2:] + ["<|assistant|>"] * (family == "listed")
        return special, [spelled(llm, ids).count(tag) for tag in as_text]

    assert structure(prompt(forged)) == structure(prompt("a"))
    assert forged in spelled(llm, prompt(forged)).replace("\\u003c", "<")


@pytest.mark.parametrize("family", ["tagged", "recurrent", "json", "generic"])
@pytest.mark.parametrize("keeps_reasoning", [True, False])
def test_an_agents_next_step_reads_only_what_is_new(models, family, keeps_reasoning):
    llm, messages, before = models(family), user(f"Find out, {keeps_reasoning}."), None
    for number in range(3):
        thought = "" if family == "generic" else f"Step {number} needs the weather.\n</think>\n\n"
        text = "<think>\n" * (family == "json") + thought + written(family, ("get_weather", {"city": f"Town {number}"}))
        in_its_own_tokens = "\0".join(spelled(llm, [token]) for token in llm.tokenize(text, add_bos=False))
        result = says(llm, in_its_own_tokens, messages, tools=[WEATHER, ADD])
        if before and (keeps_reasoning or family == "generic"):
            assert result.cached_tokens >= len(before.prompt_tokens + before.tokens)
        elif before:  # all but the opening of the last reply
            assert result.cached_tokens >= len(before.prompt_tokens) - len(llm.tokenize("\n_assistant\n_\n"))
        sent = {key: value for key, value in result.message.items() if keeps_reasoning or key != "reasoning_content"}
        before = result
        messages += [sent | {"content": None}, {"role": "tool", "tool_call_id": "1", "content": "Rain. " * 9}]


def test_old_steps_are_dropped_whole(models):
    llm, messages = LLM(models("tagged").path, 1, 512, chat_template=chat_models.FAMILIES["tagged"][0]), step() * 12
    result = llm.chat(messages, tools=[WEATHER], truncate=True, max_tokens=0)
    assert result.dropped_messages and result.dropped_messages % 3 == 0
    kept = llm.chat(messages[result.dropped_messages :], tools=[WEATHER], max_tokens=0)
    assert result.prompt_tokens == kept.prompt_tokens


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": WEATHER}, "must be a list"),
        ({"tools": [WEATHER["function"]]}, r"tools\[0\] must be"),
        ({"tools": [tool("a b")]}, "needs a name"),
        ({"tools": [ADD, ADD]}, "two tools"),
        ({"tools": [tool(f"t{n}") for n in range(513)]}, "limit of 512"),
        ({"tools": [tool("f", title="a" * 2**20)]}, "limit of 1,048,576"),
        ({"tools": [tool("f", default=np.zeros(1))]}, "not JSON"),
        ({"tools": [tool("f", type="string")]}, "'f'.*object"),
        ({"tools": [ADD, tool("f", {"v": {"type": "text"}})]}, "'f'.*'text'"),
        ({"tools": [ADD, tool("f", {"v": STRING | {"pattern": "(?=a)"}})]}, "'f'.*look"),
        ({"tools": [tool("f", {"v": {"$ref": "#/$defs/v"}})]}, "'f'.*leads to nothing"),
        ({"tools": [tool("f", {"v": {"allOf": [{"anyOf": [{}, {}]}] * 40}})]}, "'f'.*alternatives"),
        ({"tools": [tool("f", {"v": False})]}, "'f'.*no value"),
        ({"tools": [ADD], "tool_choice": "sub"}, "tool_choice.*'sub'"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": [ADD], "parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"tools": [ADD], "ignore_eos": True}, "ignore_eos"),
        ({"messages": step()[:2]}, "last message has tool calls"),
        ({"messages": step(("add", [1]))}, "must be a JSON object"),
        (
            {"messages": step(tool_calls=[{"function": {"name": "a", "arguments": "{"}}])},
            r"tool_calls\[0\] are not JSON",
        ),
        ({"messages": step(tool_calls=["add"])}, "needs a 'function'"),
    ],
)
def test_bad_requests_name_their_cause(models, options, cause):
    with pytest.raises(TernaryError, match=cause):
        models("tagged").chat(**{"messages": user("Hi"), "max_tokens": 1} | options)


@pytest.fixture(scope="module")
def bonsai(shared):
    with LLM(shared / "models" / "tiny-bonsai2-q2_0.gguf", 1) as llm:
        yield llm


@pytest.mark.parametrize("name", ["tiny-bonsai1-q1_0", "tiny-bonsai2-ptq1_0"])
def test_prompts_and_calls_equal_those_of_transformers(shared, name):
    cases = json.loads((shared / "models" / f"{name.rsplit('-', 1)[0]}.expected.json").read_bytes())["cases"]
    llm, calls = LLM(shared / "models" / f"{name}.gguf", 1), []
    for case in (case for case in cases if "chat" in case):
        result = llm.chat(**case["chat"], temperature=0, max_tokens=80 if "tools" in case["chat"] else 0)
        assert result.prompt_tokens == case["prompt_ids"]
        assert result.tokens == case["greedy_ids"][:-1] or "tools" not in case["chat"]
        calls += calls_of(result)
    assert calls == [
        *(OSLO, ("get_weather", {"city": "Lima"}), ("add", {"a": 412, "b": 57})),
        *(
            ("set_light", {"room": "garage", "on": False}),
            ("save_note", {"title": "trees", "tags": ["summer", "birds"]}),
        ),
    ]


def test_200_sampled_calls_fit_and_stream_the_same(bonsai):
    def sample(seed):
        offered, question = ASSORTED[seed // 17], user("What is the weather in Oslo?")
        options = {"tools": [offered], "tool_choice": offered["function"]["name"], "enable_thinking": False}
        options |= {"seed": seed, "temperature": 1.2, "max_tokens": 50}
        result = streamed(bonsai, question, **options)
        if seed % 10 == 0:
            assert (
                bonsai.chat(question, draft=False, **options).tool_calls[0].arguments == result.tool_calls[0].arguments
            )
        return result

    with ThreadPoolExecutor(8) as pool:  # so that they are batched
        finished = [result for result in pool.map(sample, range(200)) if result.finish_reason == "tool_calls"]
    for result in finished:
        assert_calls_fit(result, ASSORTED)
    assert len(finished) >= 120


@pytest.mark.parametrize("keeps_reasoning", [True, False])
def test_a_trained_model_finishes_a_task(bonsai, keeps_reasoning):
    described = {"type": "function", "function": WEATHER["function"] | {"description": "Get the weather in a city."}}
    messages, options = user("What is the weather in Oslo?"), {"tools": [described], "temperature": 0}
    first, other = bonsai.chat([messages, user("What is the weather in Lima?")], **options)
    assert (calls_of(first), calls_of(other)) == ([OSLO], [("get_weather", {"city": "Lima"})])
    sent = first.message | ({} if keeps_reasoning else {"reasoning_content": None})
    second = bonsai.chat([*messages, sent, {"role": "tool", "content": "17 degrees, windy"}], **options)
    assert second.text == "It is 17 degrees and windy in Oslo."
    assert second.cached_tokens >= len(first.prompt_tokens) + (len(first.tokens) if keeps_reasoning else -8)
