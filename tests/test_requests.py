"""What a request becomes: the file's defaults under its options, and its conversation within the context."""

import itertools

import numpy as np
import pytest
from conftest import DEMO
from model_files import random_model, rewritten

from ternary import LLM, ContextError, GenerationOptions, TernaryError
from ternary.sampling.file_defaults import file_defaults

SYSTEM = {"role": "system", "content": "Be brief."}


def sampling_keys(**values):
    return {f"general.sampling.{key}": value for key, value in values.items()}


def test_the_file_gives_the_defaults_and_the_caller_wins(demo, tmp_path):
    keys = sampling_keys(temp=1.3, top_k=5, top_p=0.9, min_p=0.0, penalty_repeat=1.2, penalty_last_n=8)
    same = {"temperature": 1.3, "top_k": 5, "top_p": 0.9, "min_p": 0, "repeat_penalty": 1.2, "repeat_last_n": 8}
    llm, run = LLM(rewritten(DEMO, tmp_path / "m.gguf", keys)), {"seed": 1, "max_tokens": 30}
    assert llm.loaded.options({}) == GenerationOptions(**same)
    assert llm.generate("A", **run).text == demo.generate("A", **same, **run).text != demo.generate("A", **run).text
    assert llm.loaded.options({"temperature": 0.8}) == GenerationOptions(**same | {"temperature": 0.8})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"top_k": -1, "temp": -1.0, "top_p": 1.5}, {"top_k": 0, "temperature": 0, "top_p": 1}),
        ({"top_k": 20.0, "temp": "0.5"}, {"top_k": 20, "temperature": 0.5}),
        ({"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "xtc_threshold": 0.1}, {}),
        ({"xtc_probability": 0.5, "xtc_threshold": 1.0}, {}),
        ({"sequence": "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"}, {}),
        ({"sequence": "Top-K;temp;dry", "penalty_repeat": 1.1}, {"top_p": 1, "min_p": 0, "repeat_penalty": 1}),
    ],
)
def test_sampling_keys_are_read_as_llama_cpp_reads_them(keys, expected):
    assert file_defaults(sampling_keys(**keys), {}) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("mirostat", 2), ("xtc_probability", 0.5), ("novel", 1), ("temp", float("nan")), ("top_k", "many")),
        *(("penalty_repeat", 0.0), ("sequence", "temperature;top_p"), ("sequence", "adaptive_p"), ("sequence", 1)),
    ],
)
def test_sampling_that_we_lack_is_refused_by_name(key, value):
    with pytest.raises(TernaryError, match=f"--ignore-key general.sampling.{key}"):
        file_defaults(sampling_keys(**{key: value}), {})


def test_a_refused_key_can_be_ignored(demo, tmp_path):
    path = rewritten(DEMO, tmp_path / "m.gguf", sampling_keys(mirostat=2))
    with pytest.raises(TernaryError, match="Mirostat"):
        LLM(path).generate("A")
    llm = LLM(path, ignore_keys=["general.sampling.mirostat"])
    assert llm.generate("A", seed=1, max_tokens=9).text == demo.generate("A", seed=1, max_tokens=9).text


def test_embedded_texts_get_the_eos_that_the_file_asks_for(demo, tmp_path):
    llm = LLM(rewritten(DEMO, tmp_path / "m.gguf", {"tokenizer.ggml.add_eos_token": True}))
    ids = demo.tokenize("Water")
    assert np.array_equal(
        llm.embed(["Water", ids], "last"), demo.embed([[*ids, llm.loaded.tokenizer.eos_id], ids], "last")
    )
    assert llm.generate("Water", max_tokens=0).prompt_tokens == ids


def test_a_prefix_goes_before_each_embedded_text(demo):
    assert np.array_equal(demo.embed(["a", "b"], prefix="query: "), demo.embed(["query: a", "query: b"]))
    with pytest.raises(TernaryError, match="token ids"):
        demo.embed([[5]], prefix="query: ")


def test_an_embedding_model_pools_as_its_file_says_and_writes_nothing(tmp_path):
    llm = LLM(random_model(tmp_path / "m.gguf", keys={"pooling_type": 3}))
    assert np.array_equal(llm.embed([[5, 6]]), llm.embed([[5, 6]], "last"))
    for attempt in (lambda: llm.generate([5]), lambda: llm.chat([SYSTEM])):
        with pytest.raises(TernaryError, match=r"embedding model.*use embed"):
            attempt()


@pytest.mark.parametrize(("own", "default"), [(8192, 8192), (131072, 32768)])
def test_the_default_context(tmp_path, own, default):
    assert LLM(rewritten(DEMO, tmp_path / "m.gguf", {"bitnet-b1.58.context_length": own})).n_ctx == default


def test_messages_are_dropped_only_when_asked():
    llm = LLM(DEMO, n_ctx=128)
    messages = [SYSTEM, {"role": "user", "content": "word " * 300}, {"role": "assistant", "content": "Yes."}]
    messages.append({"role": "user", "content": "Summarise the document above."})
    with pytest.raises(ContextError, match="no room"):
        llm.chat(messages)
    reply = llm.chat(messages, truncate=True, max_tokens=0)
    assert (reply.dropped_messages, reply.prompt_tokens) == (2, llm.chat([SYSTEM, messages[-1]]).prompt_tokens)
    with pytest.raises(ContextError, match="last turn"):
        llm.chat(messages[:2], truncate=True)
    with pytest.raises(TernaryError, match=r"messages\[0\]"):
        llm.chat([None] * 500, truncate=True)


def test_a_conversation_that_just_fits_is_kept_whole(demo):
    messages = [{"role": role, "content": "Some words"} for role in ["user", "assistant"] * 5][:-1]
    ids = demo.chat(messages, max_tokens=0).prompt_tokens
    assert LLM(DEMO, n_ctx=len(ids) + 1).chat(messages).prompt_tokens == ids


@pytest.mark.parametrize("seed", range(2))
def test_a_full_chat_keeps_its_start_for_several_turns(seed):
    llm, rng, messages, replies = LLM(DEMO, 1, 512), np.random.default_rng(seed), [SYSTEM], []
    for turn in range(45):
        messages.append({"role": "user", "content": f"Turn {turn}" + " and" * rng.integers(20)})
        replies.append(reply := llm.chat(messages, truncate=True, max_tokens=1))
        kept = [SYSTEM, *messages[1 + reply.dropped_messages :]]
        assert kept[1]["role"] == "user" and reply.prompt_tokens == llm.loaded.chat_template.encode(kept)
        assert not reply.dropped_messages or 512 // 3 < len(reply.prompt_tokens) < 512
        messages.append({"role": "assistant", "content": "So it is"})
    misses = [n for n in range(1, 45) if replies[n].cached_tokens < len(replies[n - 1].prompt_tokens) - 2]
    assert len(misses) >= 3 and min(later - earlier for earlier, later in itertools.pairwise(misses)) >= 4


@pytest.mark.parametrize(("refusal", "expected"), [("", "[a][b][c]"), ("{{ raise_exception('no') }}", "[a\n\nb][c]")])
def test_leading_system_messages_are_joined_only_for_a_template_that_takes_one(refusal, expected):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}REFUSAL{% endif %}"
        "[{{ m.content }}]{% endfor %}"
    )
    messages = [{"role": role, "content": text} for role, text in zip(["system", "system", "user"], "abc", strict=True)]
    with LLM(DEMO, chat_template=template.replace("REFUSAL", refusal)) as llm:
        assert llm.detokenize(llm.chat(messages, max_tokens=0).prompt_tokens) == expected
