"""Each stage against a plain reference, the draw against its distribution, and the screening contract."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ternary.errors import TernaryError
from ternary.sampling import (
    Candidates,
    Dry,
    LogitBias,
    MinP,
    Penalties,
    Sampler,
    SamplingOptions,
    Temperature,
    TopK,
    TopP,
    Typical,
)

PIECES = [b"a", b"b", b" c", b"d:", b"\n", b"ef"]
seeds = st.integers(0, 2**32)
sizes = st.sampled_from([1, 2, 7, 50, 300, 4000])
shares = st.sampled_from([0.0, 0.03, 0.31, 0.77, 0.953, 1.0])
histories = st.lists(st.lists(st.integers(0, 5), max_size=5), max_size=4).flatmap(
    lambda phrases: st.lists(st.sampled_from([*phrases, [0]]), max_size=20).map(lambda parts: sum(parts, []))  # noqa: RUF017
)


def whole(logits):
    return Candidates(np.arange(len(logits)), np.array(logits, dtype=np.float32))


def random_logits(seed, size):
    """Coarse enough for many ties, with some tokens banned."""
    rng = np.random.default_rng(seed)
    logits = np.round(rng.normal(size=size) * rng.choice([2, 12])) / 4
    logits[1:][rng.random(size - 1) < 0.05] = -np.inf
    return logits.tolist()


def apply(stage, logits, history=()):
    """The stage's result by id, from read-only candidates, checked to be the same in any order."""
    results = []
    for order in (np.arange(len(logits)), np.random.default_rng(0).permutation(len(logits))):
        candidates = whole(logits).keep(order)
        candidates.ids.flags.writeable = candidates.logits.flags.writeable = False
        result = stage(candidates, list(history))
        assert result.logits.dtype == np.float32
        results.append(dict(zip(result.ids.tolist(), result.logits.tolist(), strict=True)))
    assert results[0] == results[1]
    return results[0]


def softmax(logits):
    best = max(logits)
    weights = [math.exp(logit - best) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def ranked(logits):
    return sorted(range(len(logits)), key=lambda token: -logits[token])


def take_until(order, probabilities, enough):
    total = 0
    for count, token in enumerate(order, 1):
        total += probabilities[token]
        if enough(total):
            return set(order[:count])
    return set(order)


@given(seeds, sizes, st.sampled_from([0, 1, 5, 40, 10**6]))
def test_top_k(seed, size, k):
    logits = random_logits(seed, size)
    assert apply(TopK(k), logits) == {token: logits[token] for token in ranked(logits)[: k or None]}


@given(seeds, sizes, shares)
def test_top_p(seed, size, p):
    logits = random_logits(seed, size)
    assert set(apply(TopP(p), logits)) == take_until(ranked(logits), softmax(logits), lambda total: 1 > p <= total)


@given(seeds, sizes, shares)
def test_min_p(seed, size, p):
    logits = random_logits(seed, size)
    probabilities = softmax(logits)
    floor = p * max(probabilities)
    assert set(apply(MinP(p), logits)) == {token for token in range(size) if probabilities[token] >= floor}


@given(seeds, sizes, shares)
def test_typical(seed, size, p):
    logits = random_logits(seed, size)
    probabilities = softmax(logits)
    entropy = -sum(q * math.log(q) for q in probabilities if q)
    distances = [abs(-math.log(q) - entropy) if q else math.inf for q in probabilities]
    order = sorted(range(size), key=distances.__getitem__)
    assert set(apply(Typical(p), logits)) == take_until(order, probabilities, lambda total: 1 > p < total)


@given(seeds, sizes, st.sampled_from([1e-300, 0.1, 0.8, 5, 1e30]))
def test_temperature(seed, size, temperature):
    logits = random_logits(seed, size)
    expected = softmax([logit / temperature for logit in logits])
    assert softmax(list(apply(Temperature(temperature), logits).values())) == pytest.approx(expected, abs=1e-6)


def test_logit_bias():
    stage = LogitBias({2: -math.inf, 0: 1.5, 3: 9, 77: 1})
    assert apply(stage, [1, 2, 3, -math.inf]) == {0: 2.5, 1: 2, 2: -math.inf, 3: -math.inf}


@given(seeds, histories, st.sampled_from([-1, 0, 1, 5, 64]), st.sampled_from([0.5, 1, 1.3]), shares, shares)
def test_penalties(seed, history, last_n, repeat, frequency, presence):
    logits = random_logits(seed, 8)
    expected = dict(enumerate(logits))
    for token, count in Counter(history if last_n < 0 else history[::-1][:last_n]).items():
        expected[token] *= 1 / repeat if logits[token] > 0 else repeat
        expected[token] -= count * frequency + presence
    assert apply(Penalties(repeat, frequency, presence, last_n), logits, history) == pytest.approx(expected, abs=1e-5)


@settings(max_examples=300)
@given(
    histories,
    st.sampled_from([1, 1.1, 1.75]),
    st.integers(0, 4),
    st.sampled_from([-1, -1, 0, 9]),
    st.sampled_from([(), ("\n", ":"), ("ab", "b ce")]),
)
def test_dry(history, base, allowed, last_n, breakers):
    def spell(tokens):
        return b"".join(PIECES[token] for token in tokens).decode()

    window = history if last_n < 0 else history[::-1][:last_n][::-1]
    ends = [end for end in range(len(window) + 1) for b in breakers if spell(window[:end]).count(b)]
    # A breaker ends in the token that raises its count.
    ends = [
        end for end in ends if any(spell(window[:end]).count(b) > spell(window[: end - 1]).count(b) for b in breakers)
    ]
    limit = len(window) - max(ends, default=0)
    expected = dict.fromkeys(range(6), 0.0)
    for place, token in list(enumerate(window))[1:]:
        for length in range(allowed, min(place, limit) + 1):
            repeats = window[place - length : place] == window[len(window) - length :]
            if repeats and not any(breaker in spell([token]) for breaker in breakers):
                expected[token] = min(expected[token], -0.8 * base ** (length - allowed))
    stage = Dry(0.8, base, allowed, last_n, breakers, PIECES.__getitem__)
    assert apply(stage, [0] * 6, history) == pytest.approx(expected)
    assert set(stage.touched(history).tolist()) == {token for token in expected if expected[token]}


@pytest.mark.parametrize("stage", [Dry(1e30), Penalties(1e38, -1e38), Penalties(1e-37, 1e38)])
def test_huge_penalties_leave_finite_logits(stage):
    assert all(map(math.isfinite, apply(stage, [-50, 50], [0, 1] * 2000).values()))


@pytest.mark.parametrize(
    ("options", "kept", "temperature"),
    [({"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1.5}, 6, 1.5), ({}, 4, 0.8), ({"top_k": 2}, 2, 0.8)],
)
def test_draw_follows_the_distribution(options, kept, temperature):
    logits, draws = [2, 1.5, 1, 0, -1.5, -2, -math.inf], 6000
    sampler = Sampler(SamplingOptions(seed=1, **options), 7, None)
    counts = Counter(sampler.pick(whole(logits), []) for _ in range(draws))
    assert set(counts) == set(range(kept))
    expected = [draws * p for p in softmax([logit / temperature for logit in logits[:kept]])]
    chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected))
    assert chi_square < {2: 10.8, 4: 16.3, 6: 20.5}[kept]  # the 0.1% points


def test_greedy_takes_the_lowest_id_after_bias_and_ignores_the_filters():
    options = SamplingOptions(temperature=0, typical_p=0.01, logit_bias={0: -1})
    assert Sampler(options, 104, None).pick(whole([3, 1, 3, 3] + [2] * 100), []) == 2


def test_a_seed_repeats_a_run_and_each_token_takes_one_random_number():
    def run(seed, first):
        sampler = Sampler(SamplingOptions(seed=seed), 30, None)
        return [sampler.pick(whole(logits), []) for logits in [first] + [[0] * 30] * 20][1:]

    assert run(5, [0] * 30) == run(5, [99] + [0] * 29) != run(6, [0] * 30)


@given(
    seeds,
    st.fixed_dictionaries(
        {},
        optional={
            "temperature": st.sampled_from([0, 2]),
            "top_k": st.integers(1, 60),
            "typical_p": shares,
            "repeat_penalty": st.sampled_from([0.5, 3]),
            "presence_penalty": st.sampled_from([-4, 4]),
            "dry_multiplier": st.just(2),
            "logit_bias": st.dictionaries(st.integers(1, 299), st.sampled_from([-math.inf, -3, 8])),
        },
    ),
)
def test_what_needs_names_is_enough_to_pick_the_same_token(seed, options):
    full, screened = (Sampler(SamplingOptions(seed=seed, **options), 300, None) for _ in range(2))
    history = [1, 2, 3, 1, 2]
    for step in range(12):
        logits = random_logits(seed + step % 3, 300)
        k, touched = screened.needs(history)
        touched = touched.tolist()
        ids = {*touched, *[token for token in ranked(logits) if token not in touched][:k], *range(step)}
        token = full.pick(whole(logits), history)
        assert screened.pick(whole(logits).keep(np.array(sorted(ids))), history) == token
        history.append(token)


@settings(max_examples=300)
@given(seeds, sizes, st.sampled_from([1, 3, 40, 128]), shares, shares, st.sampled_from([0, 1e-300, 0.3, 0.8, 5]))
def test_the_usual_ending_chooses_what_the_stages_do(seed, size, top_k, top_p, min_p, temperature):
    options = SamplingOptions(temperature, top_k, top_p, min_p, seed=seed)
    one_by_one = replace(options, stages=[*options.chain(), lambda candidates, history: candidates])
    samplers = [Sampler(each, size, None, banned=range(1, size, 9)) for each in (options, one_by_one)]
    for step in range(8):
        shuffled = whole(random_logits(seed + step, size)).keep(np.random.default_rng(step).permutation(size))
        assert samplers[0].pick(shuffled, []) == samplers[1].pick(shuffled, [])


def only_odd(candidates, history):
    return candidates.keep(candidates.ids % 2 == 1)


def test_a_users_chain():
    chain = SamplingOptions().chain()
    assert [type(stage) for stage in chain] == [TopK, Typical, TopP, MinP, Temperature]
    before = Sampler(SamplingOptions(stages=[only_odd, *chain]), 100, None)
    assert before.needs([]) is None
    assert before.pick(whole([50, 20] + [0] * 98), []) == 1
    assert Sampler(SamplingOptions(stages=[*chain, only_odd]), 100, None).needs([])[0] == 40
    assert Sampler(SamplingOptions(top_k=0), 100, None).needs([]) is None


def test_one_stage_can_serve_several_sequences():
    stage = Penalties(presence=1)
    assert [stage.touched(history).tolist() for history in ([1], [2], [1])] == [[1], [2], [1]]


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "temperature": [-1, math.nan, math.inf, "1", None, True, 10**400],
        "top_k": [-1, 1.5, True],
        "top_p": [1.1, -0.1, math.nan],
        "min_p": [2],
        "typical_p": [2],
        "repeat_penalty": [0, -1, math.nan],
        "frequency_penalty": [math.inf],
        "presence_penalty": [None],
        "repeat_last_n": [-2],
        "dry_multiplier": [-1],
        "dry_base": [0.5],
        "dry_allowed_length": [-1],
        "dry_penalty_last_n": [-2],
        "dry_sequence_breakers": ["\n", [""], [1], None],
        "logit_bias": [[1], {"1": 1}, {-1: 1}, {1: math.inf}, {1: math.nan}, {1: "x"}, {2**70: 1}],
        "seed": [-1, 0.5],
        "stages": [[1], TopK(1)],
    }.items(),
)
def test_bad_values_are_refused_by_name(name, values):
    for value in values:
        with pytest.raises(TernaryError, match=name):
            SamplingOptions(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {0: -math.inf, 1: -math.inf}}, "bans them all"),
        ({"logit_bias": {2: 1}}, "logit_bias names token 2"),
        ({"stages": [TopK(1), only_odd]}, "bans them all"),
        ({"stages": [lambda candidates, history: None]}, "must return Candidates"),
        ({"stages": [lambda candidates, history: whole([1, math.nan])]}, "nan"),
    ],
)
def test_a_chain_that_cannot_choose_is_an_error(options, message):
    with pytest.raises(TernaryError, match=message):
        Sampler(SamplingOptions(**options), 2, None).pick(whole([1, 0]), [])
