"""Every promise about batches, threads, drafts and reuse holds for experts, and for a cache of a window."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_files import random_maple
from test_recurrent_state import assert_as_fresh, forward, fresh, outcome, step_back

from ternary import LLM
from ternary.model.graph import Feed
from ternary.model.layers.kv_cache import WindowCache

IDS = np.random.default_rng(0).integers(0, 300, 4000).tolist()
ENDLESS = {"max_tokens": 24, "ignore_eos": True, "on_loop": "off", "logprobs": 1, "seed": 3}
WINDOW = 150


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = {"width": 96, "units": 200, "types": ["I2_S"], "experts": 6, "used": 2}
    return random_maple(tmp_path_factory.mktemp("maple") / "model.gguf", {"context_length": 8192}, WINDOW, **shape)


@pytest.fixture(scope="module")
def llm(path):
    with LLM(path, n_threads=1) as llm:
        yield llm


def test_a_prompt_at_once_equals_token_by_token_on_any_threads(many_cpus, path, llm):
    expected = fresh(llm, IDS[:420])
    for threads, cuts in [(1, range(420)), (3, [0, 250, *range(270, 290), 400, 403, 419]), (9, [0, 200, 410, 419])]:
        with LLM(path, n_threads=threads) as other:
            state, pieces = other.loaded.engine().model.new_state(), np.split(IDS[:420], cuts[1:])
            got = [forward(other, Feed(state, piece.tolist(), len(piece))) for piece in pieces]
            assert np.array_equal(np.concatenate(got), expected)


def test_the_cache_stays_the_size_of_the_window(llm):
    state, config = llm.loaded.engine().model.new_state(), llm.loaded.config
    ((layer, cache),) = (entry for entry in state.memories.items() if isinstance(entry[1], WindowCache))
    for start in range(0, 2000, 250):
        forward(llm, Feed(state, IDS[start : start + 250], 0))
        assert cache.nbytes <= layer.memory_bytes(2, 8192) == layer.memory_bytes(2, 5 * 128)
    forward(llm, Feed(state, [1], 0))
    assert cache.nbytes == layer.memory_bytes(2, 2 * 128)
    for start in range(2001, 4000, 250):  # however many marks it is given
        state.marks = [start + 10, start + 200]
        forward(llm, Feed(state, IDS[start : start + 250], 0))
        assert cache.nbytes <= layer.memory_bytes(2, 8192) + config.checkpoint_bytes()
    assert [state.resumable(length) for length in (1000, 2011, 3951)] == [0, 2011, 3951]


ACTIONS = st.one_of(
    st.tuples(st.just("feed"), st.integers(1, 255), st.integers(1, 400)),
    st.tuples(st.just("guess"), st.integers(1, 96), st.integers(0, 96)),
    st.tuples(st.sampled_from(["rewind", "fork"]), st.integers(0, 9) | st.integers(0, 500), st.just(0)),
)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 1), ACTIONS), min_size=3, max_size=10))
def test_a_state_goes_on_as_a_fresh_one_would_whatever_it_has_been_through(llm, actions):
    model, rng = llm.loaded.engine().model, np.random.default_rng(0)
    states = [model.new_state(), model.new_state()]
    for which, (action, first, second) in [*[(0, ("feed", 250, 300))] * 2, (1, ("feed", 200, 300)), *actions]:
        state, other = states[which], states[1 - which]
        if action == "feed":
            state.marks = [len(state.tokens) + second]
            forward(llm, Feed(other, [7], 0), Feed(state, rng.integers(0, 300, first).tolist(), 1))
        elif action == "guess":
            forward(llm, Feed(state, rng.integers(0, 300, 1 + first).tolist(), 1 + first))
            state.rewind(kept := len(state.tokens) - min(first, second))
            assert len(state.tokens) == kept
        else:
            step_back(state, state if action == "rewind" else other, first)
    assert_as_fresh(llm, states)


def test_batches_drafts_and_reuse_do_not_change_a_result(path, llm, monkeypatch):
    prompts = [IDS[:630], IDS[:3], IDS[:500] + IDS[:40], IDS[:630], IDS[:100] + IDS[:300]]
    alone = [outcome(LLM(path, n_threads=1).generate(prompt, draft=False, **ENDLESS)) for prompt in prompts]

    def guess(drafter, history, most):
        """Right for a varying number of tokens, and then wrong."""
        whole = next(p + t for p, (t, _) in zip(prompts, alone, strict=True) if (p + t)[: len(history)] == history)
        return [*whole[len(history) :][: len(history) % 9], 1, 2][:most]

    monkeypatch.setattr("ternary.engine.drafts.Drafter.guess", guess)
    assert list(map(outcome, llm.generate(prompts, **ENDLESS))) == alone
    assert [outcome(llm.generate(prompt, **ENDLESS)) for prompt in prompts] == alone


def test_a_prompt_is_reused_after_a_reply_longer_than_the_window(path):
    with LLM(path, n_threads=1, n_parallel=1) as llm:
        llm.generate(IDS[:600], **ENDLESS | {"max_tokens": 400})
        again = llm.generate([*IDS[:599], 1, 2, 3], **ENDLESS)
    assert again.cached_tokens == 599
    assert outcome(again) == outcome(LLM(path, n_threads=1).generate([*IDS[:599], 1, 2, 3], **ENDLESS))
