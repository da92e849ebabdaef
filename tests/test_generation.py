"""The generation loop: its endings, and that batching, drafts, caches and screening change no token."""

import json

import numpy as np
import pytest
from conftest import DEMO, TINY_BITNET, looping_prompt
from hypothesis import given
from hypothesis import strategies as st
from model_files import random_model, rewritten, tensor

from ggufio import Codes, GGUFFile
from ternary import LLM, TernaryError, find_loop
from ternary.engine.text import TextFilter
from ternary.sampling import Temperature
from ternary.sampling.probabilities import log_softmax

PROMPT = "Once upon a time, there was a girl who"
GREEDY = {"temperature": 0, "on_loop": "off"}
LOOPING = {"temperature": 0, "ignore_eos": True, "max_tokens": 600}
PROMPTS = [PROMPT, "Water is", "", "The three best " * 90, "List three facts about water.", PROMPT + " was", "é 😀"]


@pytest.fixture
def passes(demo, monkeypatch):
    """The number of tokens that each sequence feeds in each pass."""
    model, seen = demo.loaded.engine().model, []
    start = model.start
    monkeypatch.setattr(model, "start", lambda feeds: seen.append([len(f.tokens) for f in feeds]) or start(feeds))
    return seen


def test_greedy_text_follows_the_logits_and_streams_the_same(demo):
    result = demo.generate(PROMPT, max_tokens=60, **GREEDY)
    logits = demo.logits(result.prompt_tokens + result.tokens)[len(result.prompt_tokens) - 1 : -1]
    assert result.tokens == logits.argmax(axis=1).tolist()
    assert (result.finish_reason, result.text) == ("length", demo.detokenize(result.tokens))
    assert "".join(demo.stream(PROMPT, max_tokens=60, **GREEDY)) == result.text


def test_endings(demo):
    ended = demo.generate("User: List three facts about water.<|eot_id|>Assistant: ", **GREEDY)
    assert ended.finish_reason == "eos"
    assert not set(ended.tokens) & demo.loaded.tokenizer.stop_ids
    assert demo.generate(PROMPT, max_tokens=0).tokens == []
    with LLM(DEMO, n_ctx=32) as small:
        full = small.generate(PROMPT, ignore_eos=True, **GREEDY)
        assert (full.finish_reason, len(full.prompt_tokens + full.tokens)) == ("context", 32)
        assert small.generate([5] * 32).finish_reason == "context"
        for prompt in ([5] * 33, "word " * 10**6):
            with pytest.raises(TernaryError, match="context of 32"):
                small.generate(prompt)


def test_control_tokens_are_spelled_only_where_allowed(demo):
    text = "<|begin_of_text|>a<|eot_id|>"
    assert demo.generate(text, max_tokens=0).prompt_tokens == [4093, *demo.tokenize("a", add_bos=False), 4095]
    assert 4095 not in demo.generate(text, max_tokens=0, special=False).prompt_tokens + demo.tokenize(text)


@pytest.mark.parametrize(
    "options",
    [{"temprature": 1}, {"max_tokens": -5}, {"stop": ""}, {"stop": 3}, {"on_loop": "x"}, {"logprobs": 10**6}],
)
def test_bad_options_are_named(demo, options):
    with pytest.raises(TernaryError, match=next(iter(options))):
        demo.generate(PROMPT, **options)


@pytest.mark.parametrize("ids", [[4096], [-1], [1.5], b"ab", None])
def test_bad_token_ids_are_refused(demo, ids):
    for call in (demo.generate, demo.logits, demo.detokenize):
        with pytest.raises(TernaryError):
            call(ids)


def test_a_stop_string_may_span_tokens(demo):
    text = demo.generate(PROMPT, max_tokens=40, **GREEDY).text
    stop = text[22:37]
    stream = demo.stream(PROMPT, max_tokens=40, stop=["never said", stop], **GREEDY)
    assert "".join(stream) == text[: text.index(stop)] == stream.result.text
    assert stream.result.finish_reason == "stop"


@given(st.text("abé😀", max_size=30), st.text("abé😀", min_size=1, max_size=4), st.integers(1, 5))
def test_text_comes_in_whole_characters_without_the_stop_string(text, stop, size):
    text_filter, data, shown = TextFilter([stop]), text.encode(), ""
    for start in range(0, len(data), size):
        if not text_filter.stopped:
            shown += text_filter.push(data[start : start + size])
    assert shown + text_filter.flush() == text.split(stop)[0]


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|begin_of_text|>", "one"),
        ("e<|begin_of_text|> t", "on"),
        ("e t", "on"),
        (["begin", "<", "<|begin_of_text|>x"], "one two"),
    ],
)
def test_a_stop_string_may_spell_a_control_token(demo, stop, text):
    tokens = demo.tokenize("one<|begin_of_text|> two", add_bos=False, special=True)
    stages = [lambda candidates, history: candidates.keep(candidates.ids == tokens[len(history) - 1])]
    stream = demo.stream([5], stop=stop, stages=stages, max_tokens=len(tokens))
    assert "".join(stream) == stream.result.text == text
    assert stream.result.finish_reason == ("length" if text == "one two" else "stop")


SPELLED = st.lists(st.sampled_from(["a", "b", "<c>"]), min_size=1, max_size=12)


@given(SPELLED, SPELLED)
def test_text_ends_where_a_stop_with_control_tokens_starts(tokens, stop):
    stop, whole = "".join([*stop[:1], "<c>", *stop[1:2]]), "".join(tokens)
    text_filter, shown = TextFilter([stop]), ""
    for token in tokens:
        if not text_filter.stopped:
            shown += text_filter.push(b"", token) if token == "<c>" else text_filter.push(token.encode())
    assert (shown + text_filter.flush(), text_filter.stopped) == (
        whole.split(stop)[0].replace("<c>", ""),
        stop in whole,
    )


def test_a_list_of_prompts_longer_than_the_queue(demo, monkeypatch):
    expected = [result.tokens for result in demo.generate(PROMPTS, max_tokens=3, **GREEDY)]
    monkeypatch.setattr("ternary.llm._QUEUED_PROMPTS", 3)
    assert [result.tokens for result in demo.generate(PROMPTS, max_tokens=3, **GREEDY)] == expected


def test_log_probabilities_are_the_models_own(demo):
    result = demo.generate(PROMPT, max_tokens=10, seed=3, logprobs=3, repeat_penalty=1.3)
    logits = demo.logits(result.prompt_tokens + result.tokens)[len(result.prompt_tokens) - 1 : -1]
    for token, entry, row in zip(result.tokens, result.logprobs, map(log_softmax, logits), strict=True):
        assert (entry.token, entry.logprob) == (token, row[token])
        assert entry.top == [(best, row[best]) for best in np.argsort(-row)[:3]]


def test_loop_policies():
    llm = LLM(TINY_BITNET)
    prompt = looping_prompt(llm)
    off, warn, stop, escape = (llm.generate(prompt, on_loop=p, **LOOPING) for p in ("off", "warn", "stop", "escape"))
    assert (off.loop, warn.tokens, warn.finish_reason) == (None, off.tokens, "length")
    assert warn.loop == find_loop(off.tokens, off.prompt_tokens) != None  # noqa: E711
    assert (stop.finish_reason, escape.finish_reason) == ("loop", "length")
    assert stop.tokens == off.tokens[: stop.loop.start + max(2 * stop.loop.period, 32)]
    first_copy = escape.loop.start + escape.loop.period
    assert escape.tokens[:first_copy] == off.tokens[:first_copy]
    assert find_loop(escape.tokens) is None


@pytest.mark.parametrize("options", [GREEDY, {"seed": 5, "repeat_penalty": 1.1}])
def test_a_batch_gives_each_prompt_the_tokens_it_gets_alone(demo, passes, options):
    batched = [result.tokens for result in demo.generate(PROMPTS * 2, max_tokens=40, **options)]
    assert max(map(len, passes)) == 8
    assert batched == [LLM(DEMO).generate(p, max_tokens=40, draft=False, **options).tokens for p in PROMPTS] * 2


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 2, "temperature": 0.3}])
def test_drafts_save_passes_and_change_nothing(demo, passes, options):
    options = options | {"max_tokens": 300, "ignore_eos": True, "on_loop": "off"}
    plain = demo.generate(PROMPT, draft=False, **options)
    assert len(passes) == 300
    assert demo.generate(PROMPT, **options).tokens == plain.tokens
    assert len(passes) < 580


def test_a_known_prefix_is_not_processed_again(demo, passes):
    first = demo.generate(PROMPTS[3], max_tokens=5, **GREEDY)
    longer = first.prompt_tokens + first.tokens + [70, 80]
    passes.clear()
    resumed = demo.generate(longer, max_tokens=1, logprobs=5)
    assert (passes, resumed.cached_tokens) == ([[3]], len(longer) - 3)
    assert resumed.logprobs[0].top == LLM(DEMO).generate(longer, max_tokens=1, logprobs=5).logprobs[0].top


def test_a_long_prompt_goes_in_pieces_while_others_write(demo, passes):
    demo.generate([[9], [17] * 600], max_tokens=30, ignore_eos=True, draft=False, **GREEDY)
    assert [1, 64] in passes


def test_a_failing_stage_disturbs_only_its_own_sequence(demo):
    def broken(candidates, history):
        raise ZeroDivisionError

    other = demo.stream(PROMPT, max_tokens=200, **GREEDY)
    with pytest.raises(ZeroDivisionError):
        demo.generate(PROMPT, stages=[broken, Temperature(0)])
    with pytest.raises(TernaryError, match="cannot call the model"):
        demo.generate(PROMPT, stages=[lambda candidates, history: demo.logits([1])])
    assert other.wait().tokens == demo.generate(PROMPT, max_tokens=200, **GREEDY).tokens


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1.5, "top_p": 1, "min_p": 0},
        {"repeat_penalty": 1.5, "presence_penalty": 2},
        {"dry_multiplier": 0.8, "logit_bias": {77: 9.0, 11: -np.inf}},
        {"temperature": 0, "on_loop": "escape"},
    ],
)
def test_the_screened_head_picks_the_same_tokens(demo, screen_small_heads, options):
    options = {"max_tokens": 150, "seed": 0, "ignore_eos": True, "on_loop": "off"} | options
    with LLM(DEMO) as screened:
        tokens = [result.tokens for result in screened.generate(PROMPTS, **options)]
        assert screened.loaded.engine().head.rescored > 0
    assert tokens == [result.tokens for result in demo.generate(PROMPTS, **options)]
    assert LLM(DEMO, full_head=True).loaded.weights.screen is None


SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 12},
            "age": {"type": "integer", "minimum": 0, "maximum": 99},
        },
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"enum": ["red", "grün", 3, None]}, "minItems": 2, "maxItems": 4},
    {"type": "string", "pattern": "^[a-z]{2,5}-[0-9]{2}$"},
    {"anyOf": [{"type": "boolean"}, {"type": "number", "minimum": -1, "maximum": 1}]},
    {"$defs": {"n": {"type": "array", "items": {"$ref": "#/$defs/n"}, "maxItems": 2}}, "$ref": "#/$defs/n"},
]


@pytest.mark.parametrize("path", [DEMO, TINY_BITNET])
def test_sampled_json_fits_its_schema(path, screen_small_heads):
    pytest.importorskip("llguidance")
    validate, ended = pytest.importorskip("jsonschema").validate, 0
    screened, whole = LLM(path), LLM(path, full_head=True)
    for seed in range(100):
        options = {"json_schema": SCHEMAS[seed % len(SCHEMAS)], "seed": seed, "max_tokens": 120, "temperature": 1}
        result = screened.generate("Here is the data: ", **options)
        assert result.tokens == whole.generate("Here is the data: ", **options).tokens
        if result.finish_reason == "eos":
            validate(json.loads(result.text), options["json_schema"])
            ended += 1
    assert ended >= 50  # the others run on in a number or in nested arrays


@pytest.mark.parametrize("schema", ["{", "[]", {"type": "nothing"}, {"type": "array", "uniqueItems": True}])
def test_a_schema_that_cannot_be_enforced_is_refused(demo, schema):
    pytest.importorskip("llguidance")
    with pytest.raises(TernaryError, match="schema"):
        demo.generate(PROMPT, json_schema=schema)


def test_repetition_that_a_schema_demands_is_not_cut_short(demo):
    pytest.importorskip("llguidance")
    schema = {"type": "array", "items": {"const": 0}, "minItems": 150, "maxItems": 150}
    assert json.loads(demo.generate("x", json_schema=schema, temperature=0).text) == [0] * 150


def test_integers_that_a_float_would_round(demo):
    pytest.importorskip("llguidance")
    for schema in ({"enum": [2**53 + 1]}, {"const": {"id": [-(2**60)]}}, {"type": "integer", "minimum": 2**53 + 1}):
        with pytest.raises(TernaryError, match="rounded"):
            demo.generate("x", json_schema=schema)
    wide = {"type": "integer", "minimum": 2**53 - 1, "maximum": 2**63 - 1}
    assert 2**53 - 1 <= json.loads(demo.generate("x", json_schema=wide, seed=0).text) < 2**63


def test_numpy_integers_are_integers():
    llm = LLM(DEMO, np.int64(1), np.int16(300), n_parallel=np.uint8(2))
    assert len(llm.generate(PROMPT, max_tokens=np.uint8(255), ignore_eos=True, on_loop="off").tokens) == 255
    assert llm.perplexity("a b c " * 99, np.int64(64), np.int8(1)).tokens == 31


def test_the_screen_bounds_rows_that_point_along_the_hidden_state(tmp_path, screen_small_heads):
    """At a real model's width, where a bias that the tiny models hide would be many standard errors."""
    llm = LLM(random_model(tmp_path / "wide.gguf", width=4096, ffn=32, heads=32, kv_heads=1, layers=1))
    head, tensors = llm.loaded.engine().head, llm.loaded.file.tensors
    hidden = tensors["token_embd.weight"].floats(0, 96) * tensors["output_norm.weight"].floats() ** 2
    for common in (0, 3 * hidden[0], -3 * hidden[1]):  # the centre is first none, then right, then wrong
        head.take(hidden + common)
        for _ in range(3):
            head.screener.estimate(96)
        for row in range(96):
            logits = head.logits(row)
            for level in (logits[row], logits[0], np.partition(logits, -40)[-40]):
                assert np.isin(np.flatnonzero(logits >= level), head.screener.reaching(row, level)).all()
        assert np.median([len(head.screener.reaching(row, head.logits(row).max())) for row in range(96)]) == 1


def test_a_quantized_head_is_screened_with_the_same_logits(tmp_path, screen_small_heads):
    """The demo's trained rows come last, after many small ones, so that they end in an incomplete tile."""
    with GGUFFile(DEMO) as file:
        trained = file.tensors["token_embd.weight"].floats()
    table = np.concatenate([np.random.default_rng(0).normal(size=(40_007, 512)) * trained.std() / 4, trained])
    groups = table.reshape(len(table), -1, 32)
    scales = (np.abs(groups).max(axis=2) / 127).astype(np.float16).astype(np.float32)
    codes = (np.rint(groups / scales[..., None]).clip(-127, 127) + 128).astype(np.uint8).reshape(table.shape)
    changed = [tensor("token_embd.weight", Codes(codes, scales), "Q8_0")]
    path = rewritten(DEMO, tmp_path / "q8.gguf", {"bitnet-b1.58.vocab_size": len(table)}, changed)
    screened, prompt = LLM(path), [token + 40_007 for token in LLM(DEMO).tokenize(PROMPT)]
    options = {"seed": 1, "max_tokens": 80, "logit_bias": {len(table) - 3: 1.0}}
    assert screened.generate(prompt, **options).tokens == LLM(path, full_head=True).generate(prompt, **options).tokens
    assert screened.loaded.engine().head.rescored > 80 * 40
