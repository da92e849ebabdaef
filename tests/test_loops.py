"""What counts as a loop and what does not, and the way out."""

import json
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
from conftest import DEMO
from hypothesis import given
from hypothesis import strategies as st

from ggufio import GGUFFile
from ternary.loops import Loop, find_loop
from ternary.loops.escape import Escape
from ternary.loops.exact import ExactCycles, kept_span
from ternary.loops.steering import Steering
from ternary.sampling import Candidates, Sampler, SamplingOptions
from ternary.tokenizer import Tokenizer

SENTENCES = [
    "She was so beautiful that she was called the most beautiful girl in the world.",
    "Nobody in the town knew where the old road ended.",
    "We walked home slowly and talked about our plans.",
    "It is important to drink enough water every day.",
]
NOUNS = ["cat", "dog", "house", "tree", "river", "friend", "book", "car", "garden", "city", "bird", "song"]
NUMBERS = range(1, 61)
RECORDS = [{"id": n, "name": f"user{n}", "active": True} for n in NUMBERS]
CHORUS = "Sing it loud and sing it clear,\nthe morning light is almost here.\n"
rng = random.Random(0)

NEAR_CYCLES = {
    "counter": " ".join(f"On day {n} she went to the market to buy some bread." for n in NUMBERS),
    "numbered": "\n".join(f"{n}. {SENTENCES[0]}" for n in NUMBERS),
    "word": " ".join(f"I think that my {rng.choice(NOUNS)} is the best thing in this world." for _ in NUMBERS),
    "shuffled": " ".join(sentence for _ in range(12) for sentence in rng.sample(SENTENCES, 4)),
}
ORDINARY = {
    "table": "| n | square | even |\n|---|---|---|\n" + "".join(f"| {n} | {n * n} | {n % 2 == 0} |\n" for n in NUMBERS),
    "table with one changing column": "".join(f"| {n} | yes | no | none | 0 |\n" for n in NUMBERS),
    "JSON": json.dumps(RECORDS),
    "indented JSON": json.dumps(RECORDS, indent=2),
    "CSV": "".join(f"2024-01-{n % 28 + 1:02},{rng.choice(NOUNS)},{rng.randrange(99)},USD\n" for n in NUMBERS),
    "bits": "".join(",".join(rng.choices("01", k=8)) + "\n" for _ in NUMBERS),
    "code": "".join(f"    def get_{noun}(self):\n        return self._{noun}\n\n" for noun in NOUNS * 2),
    "assertions": "".join(f"    assert double({n}) == {2 * n}\n" for n in NUMBERS),
    "list": "".join(f"- Item {n}\n" for n in NUMBERS),
    "counting": ", ".join(map(str, range(300))),
    "times table": "".join(f"7 times {n} is equal to {7 * n}.\n" for n in NUMBERS),
    "rulers": "".join(f"{'=' * 80}\n{sentence}\n{'-' * 80}\n" for sentence in SENTENCES),
    "refrain": "".join(f"{sentence}\n{CHORUS}{CHORUS}\n" for sentence in SENTENCES),
    "bottles": "".join(
        f"{n} bottles of beer on the wall, {n} bottles of beer.\nTake one down, pass it around, {n - 1} left.\n"
        for n in range(99, 70, -1)
    ),
}


@pytest.fixture(scope="module")
def encode():
    return partial(Tokenizer(GGUFFile(DEMO).metadata).encode, add_bos=False)


@pytest.mark.parametrize("period", [1, 2, 3, 7, 8, 16, 19, 24, 25, 64, 100, 512, 1024])
def test_an_exact_cycle_is_caught_in_time(period):
    ids = [*range(5000, 5048), *(list(range(period)) * 96)[: max(4 * period, 96)]]
    loop = find_loop(ids)
    assert (loop.start, loop.period) == (48, period)
    assert loop.repeats >= 3


@given(st.lists(st.integers(0, 6), min_size=1, max_size=60), st.integers(0, 50))
def test_cycles_with_repeats_inside_are_caught_in_time(cycle, lead):
    ids = [*range(100, 100 + lead), *(cycle * 96)[: max(4 * len(cycle), 96)]]
    loop = find_loop(ids)
    repeated = ids[loop.start : loop.start + loop.period * loop.repeats]
    assert repeated == repeated[: loop.period] * loop.repeats


@given(st.lists(st.tuples(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 5)), max_size=5))
def test_the_surplus_is_what_lies_past_any_cycles_kept_span(parts):
    tokens, cycles, matches = [], ExactCycles([]), Counter()
    for token in (token for cycle, copies in parts for token in cycle * copies):
        matches = Counter({p: matches[p] + 1 for p in range(1, len(tokens) + 1) if tokens[-p] == token})
        tokens.append(token)
        cycles.update(tokens)
        assert cycles.surplus == max([0, *(count + p - kept_span(p) for p, count in matches.items())])


def test_a_16_token_sentence_from_token_48_is_caught_before_128():
    assert find_loop([*range(100, 148), *list(range(16)) * 5][:127]) == Loop(start=48, period=16, repeats=4)


@pytest.mark.parametrize(("period", "repeats"), [(1, 95), (8, 9), (20, 3), (60, 3), (96, 2), (400, 2)])
def test_a_few_repeats_are_not_a_loop(period, repeats):
    assert find_loop(list(range(period)) * repeats) is None


def test_any_sequence_of_ids_will_do():
    assert find_loop([]) is None
    assert find_loop(np.full(96, 7), prompt=np.arange(5)) == Loop(0, 1, 96)


@pytest.mark.parametrize("name", NEAR_CYCLES)
def test_near_cycles_are_caught(encode, name):
    lead = list(range(1000, 1040))
    loop = find_loop([*lead, *encode(NEAR_CYCLES[name])[:400]])
    assert len(lead) - 2 <= loop.start <= len(lead) + loop.period
    assert loop.period >= 10
    assert loop.repeats >= 3


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_repetition_is_not_a_loop(encode, name):
    assert find_loop(encode(ORDINARY[name])) is None


@pytest.mark.parametrize("text", [" ".join([SENTENCES[0]] * 30), "-" * 900, *NEAR_CYCLES.values()], ids=range(6))
def test_copying_the_prompt_is_not_a_loop_but_running_on_is(encode, text):
    ids = encode(text)
    prompt = encode(f"Copy this:\n{text}\nCopy:\n")
    assert find_loop(ids)
    assert find_loop(ids, prompt) is None
    assert find_loop(ids * 4, prompt)


def test_repeating_a_sentence_that_the_prompt_has_once_is_a_loop():
    sentence = list(range(16))
    assert find_loop(sentence * 5, prompt=[99, *sentence]) == Loop(0, 16, 4)


WORDS = [f" {first}{second}o".encode() for first in "bdfgklmn" for second in "aeiu"]
PIECES = WORDS + [word.title() for word in WORDS]


def write(piece, margin):
    """Greedy text under `escape`, from a model that is `margin` sure of a cycle of 12 words in either spelling."""
    escape = Escape([], piece)
    sampler = Sampler(SamplingOptions(temperature=0), len(PIECES), piece, [escape.steering])
    noise, tokens = np.random.default_rng(0), [0]
    while len(tokens) <= 500:
        logits = noise.random(len(PIECES), dtype=np.float32)
        word = (tokens[-1] % len(WORDS) + 1) % 12
        logits[[word, word + len(WORDS)]] = margin, margin - 0.1
        k, touched = sampler.needs(tokens)
        ids = np.union1d(touched, np.argsort(-logits)[: k + len(touched)])
        tokens.append(sampler.pick(Candidates(ids, logits[ids]), tokens))
        if (kept := escape.push(tokens[-1])) is not None:
            del tokens[1 + kept :]
    return tokens[1:]


@pytest.mark.parametrize("margin", [3, 15, 60])
def test_escape_leaves_a_loop_and_its_respellings(margin):
    escaped = write(PIECES.__getitem__, margin)
    assert escaped[:12] == [*range(1, 12), 0]
    assert find_loop([token % len(WORDS) for token in escaped]) is None


def test_escape_works_without_a_tokenizer():
    assert find_loop(write(None, 8)) is None


@pytest.mark.parametrize("cycle", [[b"!"], [b"\n"], [b""], [b"ha"], [b" 0", b","], ["很".encode(), "好".encode()]])
def test_steering_also_lowers_cycles_without_words(cycle):
    steering = Steering(cycle.__getitem__)
    steering.extend([step % len(cycle) for step in range(96)])
    logits = steering(Candidates(np.arange(3), np.zeros(3, np.float32)), []).logits
    assert logits[0] < -20
    assert logits[1:].tolist() == [0, 0]


def test_steering_presses_between_words_rather_than_inside_one():
    steering = Steering([*WORDS[:10], b" beauti", b"ful"].__getitem__)
    level = Candidates(np.arange(12), np.zeros(12, np.float32))
    steering.extend([*range(12), 0, *range(3, 11)])
    assert steering(level, []).logits[11] > -3
    steering.extend([11])
    assert steering(level, []).logits[0] < -20
