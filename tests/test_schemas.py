"""Replies under a JSON schema are the model's own and fit it, and no schema can crash or hang the engine."""

import json
import re
import sys

import pytest
from conftest import DEMO
from hypothesis import given
from hypothesis import strategies as st
from test_embedding_in_programs import run_host

from ternary import LLM, TernaryError

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")


def write(llm, reply, schema):
    """Has the model give this reply and end, where the grammar lets it."""
    prompt = llm.tokenize("x")
    tokens = [*llm.tokenize(reply, add_bos=False), min(llm.loaded.tokenizer.stop_ids)]

    def scripted(candidates, history):
        return candidates.keep(candidates.ids == tokens[len(history) - len(prompt)])

    return llm.generate(prompt, json_schema=schema, stages=[scripted])


def misfit(schema, reply):
    from ternary.engine.schemas import reading, validation

    return validation.misfit(reading.Schema(json.dumps(schema)), reply)


@pytest.mark.parametrize("count", [60, 200])
def test_by_default_repeated_values_are_the_models_own(demo, count):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": count, "maxItems": count}
    zero, comma, space = (demo.tokenize(text, add_bos=False)[0] for text in "0, ")
    options = {"json_schema": schema, "temperature": 0, "logit_bias": {zero: 25.0, comma: 50.0, space: 50.0}}
    result = demo.generate("[0, 0]", max_tokens=900, **options)
    assert (json.loads(result.text), result.finish_reason) == ([0] * count, "eos")
    assert result.tokens == demo.generate("[0, 0]", on_loop="off", **options).tokens


@pytest.mark.parametrize(
    ("schema", "wrong", "cause", "right"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0", "minimum of 0", "0.25"),
        ({"items": {"exclusiveMinimum": 1, "exclusiveMaximum": 1.5}}, "[1.2,1]", r"\$\[1\]", "[1.2]"),
        ({"type": "object", "minProperties": 2}, '{"a":1,"a":2}', "'a' appears twice", '{"a":1,"b":2}'),
        ({"type": "array"}, '[{"a":1,"a":2}]', "'a' appears twice", '[{"a":1},{"a":2}]'),
    ],
)
def test_a_reply_that_does_not_fit_is_an_error(demo, schema, wrong, cause, right):
    with pytest.raises(TernaryError, match=f"does not fit the JSON schema.*{cause}|no token is left"):
        write(demo, wrong, schema)
    assert re.search(cause, misfit(schema, wrong))
    result = write(demo, right, schema)
    assert (result.text, result.finish_reason) == (right, "eos")


DRAFT7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
NODE = {"$id": "Node", "type": "array", "items": {"$ref": "Node"}}


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "number", "multipleOf": 0.1}, "0.3", "0.35"),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        (DRAFT7 | {"items": [{"type": "null"}, {"$ref": "#/items/0"}], "additionalItems": False}, "[null,null]", "[1]"),
        ({"type": "string", "pattern": r"^\p{Lu}\d$"}, '"A1"', '"a1"'),
        ({"patternProperties": {"^a": {"type": "null"}}, "additionalProperties": False}, '{"ab":null}', '{"b":null}'),
        ({"$defs": {"n": {"$anchor": "here", "type": "null"}}, "$ref": "#here"}, "null", "1"),
        ({"properties": {"tree": NODE}}, '{"tree":[[]]}', '{"tree":[1]}'),
        ({"properties": {"$ref": {"const": {"$ref": "x"}}}}, '{"$ref":{"$ref":"x"}}', '{"$ref":1}'),
        ({"type": "array", "maxItems": 2**31 - 1, "items": {"maxLength": 2**31 - 1}}, '["a"]', "1"),
    ],
)
def test_schemas_of_every_draft_are_checked_as_they_are_followed(demo, schema, right, wrong):
    assert write(demo, right, schema).text == right
    assert misfit(schema, wrong)


VALUES = st.recursive(
    st.none() | st.integers(-2, 2) | st.text('ab"é\x7f\x01', max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=2),
    max_leaves=4,
)


@given(st.lists(VALUES, min_size=10, max_size=10))
def test_the_check_agrees_with_plain_jsonschema(values):
    schema = {
        "pattern": "^[^b]*$",
        "exclusiveMinimum": -2,
        "items": {"$ref": "#"},
        "properties": {"a": {"multipleOf": 2}},
        "patternProperties": {"b$": {"$ref": "#"}},
        "additionalProperties": {"type": "null"},
    }
    for value in values:
        assert (misfit(schema, json.dumps(value)) is None) == jsonschema.Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": "a("}, "unclosed group"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"$ref": "other.json"}, "other.json.*nothing inside"),
        ({"$ref": DEMO.as_uri()}, "nothing inside"),
        *(({keyword: 7}, "schema") for keyword in ("$ref", "properties", "pattern", "$id", "$schema", "allOf")),
    ],
)
def test_errors_keep_their_cause(demo, schema, cause):
    with pytest.raises(TernaryError, match=cause):
        demo.generate("x", json_schema=schema)


def test_a_schema_that_changed_is_read_again(demo):
    schema = {"const": 1}
    assert demo.generate("x", json_schema=schema).text == "1"
    schema["const"] = 2
    assert demo.generate("x", json_schema=schema).text == "2"


def test_a_batch_shares_a_schema_but_not_its_progress():
    options = {"json_schema": {"type": "string", "maxLength": 9}, "seed": 1}
    llm, prompts = LLM(DEMO, 1), ["Water is", "A city", "One"]
    assert [r.text for r in llm.generate(prompts, **options)] == [llm.generate(p, **options).text for p in prompts]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_vast_schemas_and_options_are_refused_and_large_ones_work():
    result = run_host(
        """
        import itertools, json, psutil, resource, signal, threading
        from ternary import LLM, TernaryError
        from ternary.engine.schemas import reading, validation
        llm = LLM(DEMO, n_threads=1)
        llm.generate("x", json_schema={"const": 1})
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30),) * 2)
        signal.alarm(120)

        def chain(count, last={"type": "null"}):
            links = {f"{n}": {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(count)}
            return {"$defs": links | {f"{count}": last}, "$ref": "#/$defs/0"}

        shared = nested = {}
        for _ in range(40):
            shared = {"anyOf": [shared, shared]}
        for _ in range(150):
            nested = {"items": nested}
        properties = lambda count: {"properties": {f"p{n}": {} for n in range(count)}, "required": ["p0"]}
        vast = [
            chain(1000), chain(200), chain(200, {"$ref": "#"}), shared, nested, "[" * 100_000, properties(6000),
            chain(200) | {"anyOf": [{"$ref": f"#/$defs/{n}"} for n in range(200, 0, -1)]},
            {"pattern": "a?" * 100_000}, {"enum": list(range(10**6))}, {"required": list(map(str, range(50_000)))},
            {"const": dict.fromkeys(map(str, range(50_000)))}, {"anyOf": [{"const": n} for n in range(20_000)]},
            {"allOf": [{"pattern": f"a{n}"} for n in range(64)]},
            {"patternProperties": {f"^a{n}$": {} for n in range(1000)}}, {"prefixItems": [True] * 100_000},
            {"anyOf": [{"minimum": n / 7} for n in range(9000)]},
        ]
        calls = [lambda schema=schema: llm.generate("x", json_schema=schema) for schema in vast] + [
            lambda: llm.generate("x", dry_multiplier=1, dry_sequence_breakers=list(map(str, range(10_000)))),
            lambda: llm.generate("x", dry_sequence_breakers=["a" * 10**7]),
            lambda: llm.generate("x", logit_bias=dict.fromkeys(range(10**6), 1)),
            lambda: llm.generate("x", stages=[print] * 10**6),
            lambda: llm.generate("x", seed=1 << 10**7),
            lambda: llm.generate(["x"] * 10**7),
            lambda: llm.embed(itertools.repeat("x")),
            lambda: llm.logits(range(10**12)),
            lambda: llm.score("word " * 10**7, ["a"]),
            lambda: llm.score("a", ["word " * 10**7]),
            lambda: llm.chat([{"role": "user", "content": "word " * 10**6}]),
            lambda: llm.chat([{"role": "user", "content": "word"}] * 10**7, truncate=True),
        ]

        def attempt_all():
            for call in calls:
                try:
                    print("accepted", call())
                except TernaryError as error:
                    words = ("limit", "too deeply", "context", "at most", "bits")
                    print("refused" if len(str(error)) < 300 and any(map(str(error).__contains__, words)) else error)
            large = [chain(120), properties(300), {"enum": list(map(str, range(5000)))}, {"minItems": 10**9}]
            print(all(llm.generate("x", json_schema=schema, max_tokens=2).tokens for schema in large))
            # Exponential for a backtracking matcher, and for a validator that forgets.
            print(validation.misfit(reading.Schema('{"pattern": "^(a+)+$|b"}'), json.dumps("a" * 99 + "b")))
            twice = {"anyOf": [{"items": {"$ref": "#"}, "minItems": 2}, {"items": {"$ref": "#"}}]}
            print(validation.misfit(reading.Schema(json.dumps(twice)), "[" * 60 + "]" * 60))

        threading.stack_size(1_900_000)  # a little less than on Windows
        threading.Thread(target=attempt_all).start()
        """
    )
    assert result.stdout.splitlines() == ["refused"] * 29 + ["True", "None", "None"], result.stderr
