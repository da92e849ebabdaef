"""Every promise about batches, threads, drafts and reuse holds although a recurrent state cannot be rewound."""

import numpy as np
import pytest
from conftest import DEMO
from hypothesis import given, settings
from hypothesis import strategies as st
from model_files import random_qwen35, rewritten, rotation_keys

from ggufio import GGUFFile
from ternary import LLM
from ternary.kernels.delta_layout import MAX_GUESSES
from ternary.model.graph import Feed
from ternary.model.layers import recurrent_state

IDS = np.random.default_rng(0).integers(0, 300, 300).tolist()
ENDLESS = {"max_tokens": 24, "ignore_eos": True, "on_loop": "off", "logprobs": 1, "seed": 3}
# Like Qwen3.5's, it opens a reply with something that later turns leave out.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|eot_id|>{% endfor %}assistant: think:\n"
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    with GGUFFile(DEMO) as demo:
        tokenizer = {key: value for key, value in demo.metadata.items() if key.startswith("tokenizer.")}
    tokenizer |= {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.chat_template": TEMPLATE}
    source = random_qwen35(folder / "source.gguf", {"vocab_size": 4096, "context_length": 2048})
    return rewritten(source, folder / "model.gguf", tokenizer | rotation_keys(source, 128))


@pytest.fixture(scope="module")
def llm(path):
    with LLM(path) as llm:
        yield llm


def forward(llm, *feeds):
    engine = llm.loaded.engine()
    return engine.call(lambda: engine.model.forward(feeds))


def fresh(llm, ids):
    state = llm.loaded.engine().model.new_state()
    return np.concatenate(
        [forward(llm, Feed(state, ids[at:][:256], len(ids[at:][:256]))) for at in range(0, len(ids), 256)]
    )


def step_back(state, source, count):
    wanted = source.tokens[: max(0, len(source.tokens) - count)]
    state.fork(source, len(wanted))
    assert state.tokens == wanted[: len(state.tokens)]


def assert_as_fresh(llm, states):
    together = forward(llm, *(Feed(state, [5, 9], 1) for state in states))
    assert np.array_equal(together, [fresh(llm, state.tokens)[-1] for state in states])


def outcome(result):
    return result.tokens, result.logprobs


def test_a_prompt_at_once_equals_token_by_token(each_isa, path):
    with LLM(path) as llm:
        state = llm.loaded.engine().model.new_state()
        assert np.array_equal(fresh(llm, IDS), np.concatenate([forward(llm, Feed(state, [token], 1)) for token in IDS]))


def test_any_number_of_threads_gives_the_same_bits(many_cpus, path):
    results = []
    for threads in (1, 3, 18):
        with LLM(path, n_threads=threads) as llm:
            results.append(
                (llm.logits(IDS[:70]).tobytes(), outcome(llm.generate(IDS[:70], **ENDLESS | {"max_tokens": 4})))
            )
    assert results[0] == results[1] == results[2]


ACTIONS = st.one_of(
    st.tuples(st.just("feed"), st.integers(1, 90), st.integers(1, 90)),
    st.tuples(st.just("guess"), st.integers(1, MAX_GUESSES), st.integers(0, MAX_GUESSES)),
    st.tuples(st.sampled_from(["rewind", "fork"]), st.integers(0, 9) | st.integers(0, 200), st.just(0)),
)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 1), ACTIONS), max_size=10))
def test_a_state_goes_on_as_a_fresh_one_would_whatever_it_has_been_through(llm, actions):
    model, rng = llm.loaded.engine().model, np.random.default_rng(0)
    states = [model.new_state(), model.new_state()]
    for which, (action, first, second) in [(0, ("feed", 120, 60)), *actions]:
        state, other = states[which], states[1 - which]
        if action == "feed":
            state.marks = [len(state.tokens) + second]
            forward(llm, Feed(other, [7], 0), Feed(state, rng.integers(0, 300, first).tolist(), 1))
        elif action == "guess":
            forward(llm, Feed(state, rng.integers(0, 300, 1 + first).tolist(), 1 + first, first))
            state.rewind(kept := len(state.tokens) - min(first, second))
            assert len(state.tokens) == kept
        else:
            step_back(state, state if action == "rewind" else other, first)
    assert_as_fresh(llm, states)


def test_batches_drafts_and_reuse_do_not_change_a_result(path, llm, monkeypatch):
    prompts = [IDS[:200], IDS[:3], IDS[:150] + IDS[:40], IDS[:200]]
    alone = [outcome(LLM(path).generate(prompt, draft=False, **ENDLESS)) for prompt in prompts]

    def guess(drafter, history, most):
        """Right for a varying number of tokens, and then wrong."""
        whole = next(p + t for p, (t, _) in zip(prompts, alone, strict=True) if (p + t)[: len(history)] == history)
        guesses.append([*whole[len(history) :][: len(history) % 9], 1, 2][:most])
        return guesses[-1]

    guesses = []
    monkeypatch.setattr("ternary.engine.drafts.Drafter.guess", guess)
    assert list(map(outcome, llm.generate(prompts, **ENDLESS))) == alone
    again = [llm.generate(prompt, **ENDLESS) for prompt in prompts]
    assert list(map(outcome, again)) == alone
    assert again[0].cached_tokens == 199 and max(map(len, guesses)) == MAX_GUESSES


@pytest.mark.parametrize("budget", [recurrent_state.CHECKPOINT_BYTES, 0], ids=["small states", "room for two"])
def test_a_chat_reads_only_what_is_new_and_keeps_its_system_prompt(path, monkeypatch, budget):
    monkeypatch.setattr(recurrent_state, "CHECKPOINT_BYTES", budget)
    llm, system = LLM(path), {"role": "system", "content": "Answer in a few plain words. " * 40}
    messages, seen, end_of_turn = [system], 0, 4095
    for number in range(4):
        messages.append({"role": "user", "content": f"What is the question with the number {number}?"})
        reply = llm.chat(messages, **ENDLESS)
        assert reply.cached_tokens >= seen
        seen = len(reply.prompt_tokens) - reply.prompt_tokens[::-1].index(end_of_turn)
        messages.append({"role": "assistant", "content": "A reply of some length, without its reasoning."})
    assert outcome(reply) == outcome(LLM(path).chat(messages[:-1], **ENDLESS))
    other = llm.chat([system, {"role": "user", "content": "Something else."}], **ENDLESS)
    assert other.cached_tokens >= other.prompt_tokens.index(end_of_turn) + 1


def test_a_new_question_after_the_same_plain_text_reads_little_of_it_again(path):
    llm, document = LLM(path), IDS * 2
    cached = [llm.generate(document + [question] * 12, max_tokens=2).cached_tokens for question in (1, 2, 3)]
    assert cached[1] >= len(document) - 32 and cached[2] == len(document)


def test_checkpoints_keep_to_their_budget(path, monkeypatch):
    llm = LLM(path)
    monkeypatch.setattr(recurrent_state, "CHECKPOINT_BYTES", 3 * llm.loaded.config.memory_bytes(0))
    state = llm.loaded.engine().model.new_state()
    for start in range(0, 100, 10):
        state.marks = [start + 5]
        forward(llm, Feed(state, IDS[start : start + 10], 0))
    assert {state.resumable(length) for length in range(100)} == {0, 5, 85, 95}


def test_scores_and_vectors_equal_those_of_fresh_states(llm):
    context, continuations = IDS[:270], [IDS[5:9], [3], IDS[20:60]]
    together = llm.score(context, continuations)
    assert together == [llm.score(context, [continuation])[0] for continuation in continuations]
    texts = [IDS, IDS[:5], IDS[7:40]]
    assert np.array_equal(llm.embed(texts, "last", normalize=False), [fresh(llm, text)[-1] for text in texts])
