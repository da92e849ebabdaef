"""The candidates that a head gives to sampling, screened or not, against all of its logits."""

import numpy as np
import pytest
from conftest import DEMO
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from model_files import random_model, rewritten, tensor

from ternary import LLM
from ternary.evaluation.scores import hidden_states

NONE = np.empty(0, np.int64)


@pytest.fixture
def head_and_states(each_isa, screen_small_heads):
    with LLM(DEMO) as llm:
        engine, ids = llm.loaded.engine(), llm.tokenize("Once upon a time, there was a girl who loved the sea.")
        yield engine.head, np.concatenate([*hidden_states(engine, engine.model.new_state(), ids, 0)])


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 99), k=st.integers(1, 60), touched=st.integers(0, 30), share=st.sampled_from([1, 0.5, 0.003])
)
def test_it_holds_the_touched_rows_and_the_best_others(head_and_states, seed, k, touched, share):
    (head, states), rng = head_and_states, np.random.default_rng(seed)
    row, allowed = seed % len(states), rng.random(head.vocabulary) < share
    head.take(states)
    logits = head.logits(row).copy()
    fixed = np.sort(rng.choice(np.argsort(-logits)[:100], touched, replace=False))
    others = np.setdiff1d(np.flatnonzero(allowed), fixed)
    expected = np.union1d(fixed[allowed[fixed]], others[np.argsort(-logits[others])[:k]])
    ids, values = head.screened(row, k, fixed, None if share == 1 else allowed)
    assert np.array_equal(np.sort(ids), expected) and np.array_equal(values, logits[ids])


def test_too_many_rows_near_the_best_leave_it_to_the_whole_head(head_and_states):
    head, states = head_and_states
    head.take(np.stack([states[0] * 0, states[0]]))
    assert head.screened(0, 5, NONE, None) is None
    assert len(head.screened(1, 5, NONE, None)[0]) == 5
    assert not head.candidates(0, (5, NONE), None)[1].any()


def test_a_whole_head_gives_sampling_only_the_touched_rows_and_the_likeliest(each_isa, tmp_path):
    """Every logit is negative, so the zeros that pad the last lot would be its peak."""
    source, rng = random_model(tmp_path / "source.gguf", width=96, ffn=96, heads=2), np.random.default_rng(0)
    rows = tensor("output.weight", -rng.random((301, 96)))
    with LLM(rewritten(source, tmp_path / "model.gguf", tensors=[rows])) as llm:
        head = llm.loaded.engine().head
        head.take(rng.random((96, 96)))
        for row in range(96):
            ids, values = head.candidates(row, (1, NONE), None)
            assert ids.tolist() == [head.logits(row).argmax()] and values[0] == head.logits(row).max()


@given(seed=st.integers(0, 99), k=st.integers(1, 10), touched=st.integers(0, 6))
def test_the_likeliest_of_a_whole_head_hold_the_best(demo, seed, k, touched):
    head, rng = demo.loaded.engine().head, np.random.default_rng(seed)
    head.take(rng.normal(size=(1, demo.loaded.config.width)))
    order = np.argsort(-head.logits(0))
    fixed = np.sort(rng.choice([*order[:6], *order[-6:]], touched, replace=False))
    ids, values = head.candidates(0, (k, fixed), None)
    assert {*fixed, *order[~np.isin(order, fixed)][:k]} <= set(ids) and len(set(ids)) == len(ids) < len(order) / 4
    assert np.array_equal(values, head.logits(0)[ids])
