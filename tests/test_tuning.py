"""Choices that rest on a timing: they follow it, are made once, and change no bit. The timings here are made up."""

import numpy as np
import pytest
from conftest import DEMO

from ternary import LLM
from ternary.kernels import density, tuning
from ternary.kernels import isa as isas


@pytest.fixture
def forget():
    def clear():
        tuning._crossover_seconds.cache_clear()
        tuning._prefers_many.cache_clear()

    clear()
    yield clear
    clear()


def is_dense(isa, threads, size=1 << 28):
    return density.choose(isa, threads, size).row_scales


def test_the_faster_kernel_serves_each_number_of_tokens_and_the_timing_is_kept(tmp_path, monkeypatch, forget):
    isa, timed = isas.choose(), []

    def seconds(programs, tokens):
        timed.append(tokens)
        return np.array([tokens, 10 + tokens / 2])

    monkeypatch.setattr(tuning, "least_seconds", seconds)
    is_many = tuning.Crossover(isa, str(tmp_path), lambda program, subject: None, 8, overtakes=False)
    assert not is_many(isa.lanes) and not timed
    for _ in range(2):
        assert [tokens for tokens in range(1, 257) if is_many(tokens)] == [23, 24, *range(27, 257)]
        forget()
    assert len(timed) == len(set(timed))


@pytest.mark.parametrize("overtakes", [False, True])
def test_a_timing_on_a_busy_computer_does_not_decide_the_longest_passes(tmp_path, monkeypatch, forget, overtakes):
    monkeypatch.setattr(tuning, "least_seconds", lambda programs, tokens: np.array([tokens, 2 * tokens]))
    is_many = tuning.Crossover(isas.choose(), str(tmp_path), lambda program, subject: None, 8, overtakes)
    assert [is_many(tokens) for tokens in (127, 128, 256)] == [False, overtakes, overtakes]


@pytest.mark.parametrize(("dense_seconds", "expected"), [(0.85, True), (0.99, False), (1.3, False)])
def test_trits_are_dense_where_that_is_faster(tmp_path, monkeypatch, dense_seconds, expected):
    monkeypatch.setenv("TERNARY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(density, "_mix_seconds", lambda isa, threads: [dense_seconds if threads == 8 else 2, 1])
    timed = [isa for isa in isas.ALL if isa.name == "avxvnni" or "dotprod" in isa.features]
    assert [[is_dense(isa, threads) for threads in (2, 8)] for isa in timed] == [[False, expected]] * 2


def test_plain_avx2_is_dense_from_eight_threads_whatever_a_timing_says(tmp_path, monkeypatch):
    monkeypatch.setenv("TERNARY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(density, "_mix_seconds", lambda isa, threads: [0.8 if threads == 4 else 2, 1])
    avx2 = next(isa for isa in isas.ALL if isa.name == "avx2")
    assert [is_dense(avx2, threads) for threads in (2, 4, 6, 8)] == [False, True, False, True]
    assert is_dense(avx2, 2, 1 << 20) and is_dense(avx2, 2, 2 << 30)
    assert density.choose(avx2, 2, 1 << 28) == (False, True, True)


def test_the_timing_of_the_two_densities_runs(monkeypatch):
    monkeypatch.setattr(density, "_MATRICES", 1)
    assert (density._mix_seconds(isas.choose(), 2) > 0).tolist() == [True, True]


def test_no_choice_changes_a_bit(demo, monkeypatch):
    ids = list(range(100, 140))
    expected = demo.logits(ids)
    for dense, many in [(False, False), (False, True), (True, False), (True, True)]:
        monkeypatch.setattr(density, "choose", lambda *_, dense=dense: density.Density(dense, dense, dense))
        monkeypatch.setattr(tuning.Crossover, "__call__", lambda self, tokens, many=many: many and tokens > 1)
        with LLM(DEMO) as llm:
            assert np.array_equal(llm.logits(ids), expected)
