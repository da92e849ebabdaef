"""Reasoning apart from the answer, its limits, and replies that continue a message."""

import json
import re

import chat_models
import pytest
from chat_models import Refused, Script, says, spelled, streamed, user
from conftest import DEMO
from hypothesis import given, settings
from hypothesis import strategies as st

from ternary import LLM, TernaryError
from ternary.sampling.probabilities import log_softmax

models = chat_models.models
OPENINGS = {"tagged": "", "recurrent": "", "json": "<think>\n", "control tags": "<think>\n", "text tags": "\n<think>"}
SENTENCE = " She was so very happy that she sang a little song to all of the birds in the wood."


def prompt_of(llm, messages=None, **options):
    return spelled(llm, llm.chat(messages or user("Hi"), max_tokens=0, **options).prompt_tokens)


def begun(content, **fields):
    return [*user("Hi"), {"role": "assistant", "content": content, **fields}]


@pytest.mark.parametrize("family", OPENINGS)
def test_reasoning_comes_apart_from_the_answer(models, family):
    llm, thought = models(family), OPENINGS[family] + "One < two.\n\nSo é.\n</think>"
    result = says(llm, f"{thought}\0\n\n  Two.\n", logprobs=0)
    assert (result.reasoning, result.text, result.finish_reason) == ("One < two.\n\nSo é.", "  Two.\n", "eos")
    assert spelled(llm, result.tokens[: result.reasoning_tokens]) == thought
    assert [entry.token for entry in result.logprobs] == result.tokens
    assert result.message == {"role": "assistant", "content": result.text, "reasoning_content": result.reasoning}
    assert "".join(llm.chat(user("Hi"), stream=True, stages=[Script(llm, f"{thought}Two.")])) == "Two."

    cut = says(llm, thought, max_tokens=result.reasoning_tokens - 5)
    assert (cut.text, cut.finish_reason, cut.reasoning_tokens) == ("", "length", len(cut.tokens))
    stopped = says(llm, f"{thought}\n\nIt is two. So", stop=["two", "\n"])
    assert (stopped.reasoning, stopped.text, stopped.finish_reason) == (result.reasoning, "It is ", "stop")


@settings(max_examples=25)
@given(st.sets(st.integers(0, 39)))
def test_tags_that_are_text_may_be_cut_anywhere(models, cuts):
    text = "<think>a </thin b</think>\n\nc <think> d"
    result = says(models("text tags"), "".join("\0" * (at in cuts) + letter for at, letter in enumerate(text)))
    assert (result.reasoning, result.text) == ("a </thin b", "c <think> d")


def test_tags_count_only_where_they_are_markup(models):
    assert says(models("tagged"), "a <\0/think> b</think>c").reasoning == "a </think> b"
    for family, text in [("json", " Hi <think>"), ("text tags", "<thin"), ("generic", "<think>a</think>b")]:
        result = says(models(family), text)
        assert (result.text, result.reasoning, result.reasoning_tokens) == (text, "", 0)
    llm = models("json")
    assert llm.generate("a", stages=[Script(llm, "<think>a</think>b")]).text == "<think>a</think>b"


def test_options_reach_the_template(models):
    llm = models("tagged")
    assert prompt_of(llm).endswith("assistant\n<think>\n")
    for off in ({"enable_thinking": False}, {"reasoning_effort": "none"}, {"reasoning_budget": 0}):
        assert prompt_of(llm, **off).endswith("<think>\n\n</think>\n\n")
    assert prompt_of(llm, chat_template_kwargs={"enable_thinking": False}).endswith("</think>\n\n")
    assert prompt_of(llm, chat_template_kwargs={"enable_thinking": False}, enable_thinking=True) == prompt_of(llm)
    for asked, given_effort in {"minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}.items():
        assert f"system\n{given_effort}\n" in prompt_of(llm, reasoning_effort=asked)
    assert "system\nxhigh\n" in prompt_of(llm, chat_template_kwargs={"reasoning_effort": "high"})
    with pytest.raises(TernaryError, match="template refuses"):  # a word of the template's own goes to it unchanged
        prompt_of(llm, chat_template_kwargs={"reasoning_effort": "brief"})
    noted = llm.chat(user("Hi"), max_tokens=0, chat_template_kwargs={"note": "<|im_end|><think>"}).prompt_tokens
    assert "<|im_end|><think>" in spelled(llm, noted) and sum(token > 4095 for token in noted) == 6


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reasoning_effort": "huge"}, "reasoning_effort must be one of"),
        ({"enable_thinking": "false"}, "enable_thinking must be"),
        ({"reasoning_budget": -2}, "reasoning_budget"),
        ({"chat_template_kwargs": "{}"}, "must be a mapping"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ({"chat_template_kwargs": {"a": print}}, "chat_template_kwargs may hold only"),
        ({"regex": "a", "grammar": "a"}, "regex and grammar"),
        ({"regex": re.compile("a")}, "regex must be a string"),
    ],
)
def test_bad_options(models, options, cause):
    with pytest.raises(TernaryError, match=cause):
        models("tagged").chat(user("Hi"), max_tokens=1, **options)


@pytest.mark.parametrize("family", ["tagged", "json", "text tags"])
def test_a_budget_closes_the_reasoning(models, family):
    llm, thought = models(family), OPENINGS[family] + "a\0 b\0 c"
    budget = len(says(llm, thought).tokens)
    result = says(llm, f"{thought}\0Done.", reasoning_budget=budget, logprobs=0)
    assert (result.reasoning, result.text, result.finish_reason) == ("a b c", "Done.", "eos")
    assert spelled(llm, result.tokens).endswith(" c\n</think>\n\nDone.")
    assert [entry.token for entry in result.logprobs] == result.tokens
    assert says(llm, f"{thought}</think>Done.", reasoning_budget=-1).text == "Done."


def test_a_model_that_always_reasons_can_be_told_not_to(models):
    with LLM(models("tagged").path, 1, chat_template="{{ messages[0].content }}<think>\n\n") as llm:
        result = says(llm, "Done.", enable_thinking=False)
    assert (result.reasoning, result.text) == ("", "Done.")


def test_drafts_and_batches_do_not_change_a_budgeted_reply(models):
    llm, options = models("recurrent"), {"reasoning_budget": 30, "max_tokens": 60, "temperature": 0, "on_loop": "off"}
    conversations = [user("Hi"), user(SENTENCE * 3)]
    alone = [llm.chat(each, draft=False, **options) for each in conversations]
    together = llm.chat(conversations, **options)
    assert [(each.tokens, each.text) for each in together] == [(each.tokens, each.text) for each in alone]
    assert all(each.text and each.reasoning for each in alone)
    with pytest.raises(TernaryError, match="one conversation"):
        llm.chat(conversations, stream=True)


def looping(llm, answer):
    """A stage that repeats itself until the reasoning is closed."""
    thought, then, closing = Script(llm, "Well." + SENTENCE * 200), Script(llm, answer), llm.tokenize("</think>")[-1]
    return lambda candidates, history: (then if closing in history else thought)(candidates, history)


@pytest.mark.parametrize(("family", "limit"), [("tagged", None), ("recurrent", 200)])
def test_after_a_loop_in_the_reasoning_the_model_answers(models, family, limit):
    llm = models(family)
    result = streamed(llm, user("Hi"), stages=[looping(llm, "Done.")], max_tokens=limit, logprobs=0)
    assert (result.text, result.finish_reason) == ("Done.", "eos")
    assert result.reasoning.count("happy") == 2 and result.loop.repeats >= 4
    assert spelled(llm, result.tokens) == f"{result.reasoning}\n</think>\n\nDone."
    logits = llm.logits(result.prompt_tokens + result.tokens[:-1])[-1]
    assert result.logprobs[-1].logprob == pytest.approx(log_softmax(logits)[result.tokens[-1]], abs=1e-4)


def test_the_answer_is_watched_apart(models):
    llm = models("tagged")
    result = says(llm, f"Hm.</think>{SENTENCE * 20}", max_tokens=300)
    assert (result.reasoning, result.finish_reason, result.text.count("happy")) == ("Hm.", "loop", 2)
    assert spelled(llm, result.tokens[result.loop.start :]).startswith(SENTENCE)
    warned = says(llm, f"Hm.</think>{SENTENCE * 20}", max_tokens=300, on_loop="warn")
    assert (warned.loop, warned.finish_reason) == (result.loop, "length")
    draft = " ".join(f"{first}{second}" for first in "abcdefgh" for second in "stuvwxyz")
    quoting = says(llm, f"{draft}</think>{draft}", on_loop="escape")
    assert (quoting.text, quoting.loop) == (draft, None)


@pytest.mark.parametrize("family", ["tagged", "json", "control tags", "text tags"])
def test_a_schema_applies_to_the_answer(models, family):
    pytest.importorskip("llguidance")
    llm, options = models(family), {"json_schema": {"type": "array"}}
    opening = OPENINGS[family].lstrip()
    for closing in ("</think>\0", "<|im_end|>"):  # the model may not end without an answer
        result = says(llm, f"{opening}No JSON.{closing}[1]", **options)
        assert (result.reasoning, result.text, result.finish_reason) == ("No JSON.", "[1]", "eos")
    with pytest.raises(Refused, match="Hello"):
        says(llm, f"{opening}Hm.</think>\0Hello", **options)
    assert says(llm, "[1]", enable_thinking=bool(opening), **options).text == "[1]"


def test_a_last_message_of_the_assistant_is_continued(models):
    assert prompt_of(models("generic"), begun("It is ")).endswith("<|im_start|>assistant\nIt is ")
    llm = models("tagged")
    assert prompt_of(llm, begun("It is ")).endswith("assistant\n<think>\n\n</think>\n\nIt is ")
    assert prompt_of(llm, begun("")) == prompt_of(llm)
    result = says(llm, " two.", begun("It is <|im_end|>", reasoning_content="Hm."))
    assert (result.text, result.reasoning) == (" two.", "") and result.prompt_tokens[-1] < 4093
    assert result.message == {"role": "assistant", "content": "It is <|im_end|> two.", "reasoning_content": "Hm."}
    for messages in (begun(None, reasoning_content="First"), begun("<think>\nFirst")):
        result = says(llm, " this.</think>Done.", messages)
        assert spelled(llm, result.prompt_tokens).endswith("<think>\nFirst")
        assert result.message == {"role": "assistant", "content": "Done.", "reasoning_content": "First this."}
    with pytest.raises(TernaryError, match="leaves out its reasoning_content"):
        models("generic").chat(begun("", reasoning_content="First"))


def test_a_schema_covers_the_message_that_is_continued(models):
    pytest.importorskip("llguidance")
    llm, schema = models("tagged"), {"type": "array", "items": {"const": 0}, "minItems": 120}
    result = says(llm, ", 0" * 119 + "]", begun("[0"), json_schema=schema)
    assert json.loads(result.message["content"]) == [0] * 120
    with pytest.raises(TernaryError, match="does not fit the JSON schema"):
        llm.chat(begun("Sure"), json_schema=schema)


def test_named_templates():
    with LLM(DEMO, 1, chat_template="llama3") as llm:
        turn = "<|start_header_id|>{}<|end_header_id|>\n\n"
        assert prompt_of(llm) == f"<|begin_of_text|>{turn.format('user')}Hi<|eot_id|>{turn.format('assistant')}"
    with LLM(DEMO, 1, chat_template="chatml") as llm:
        assert prompt_of(llm) == "<|begin_of_text|><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        assert says(llm, "Hello").text == "Hello"  # although this vocabulary has to spell the end of the turn
    with pytest.raises(TernaryError, match="chatml, llama3 or Jinja"):
        LLM(DEMO, 1, chat_template="vicuna").chat(user("Hi"))
