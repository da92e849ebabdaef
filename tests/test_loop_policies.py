"""`stop` and `escape` through the engine: what is delivered, when, and at what cost."""

import json
import random
import re
from itertools import permutations

import numpy as np
import pytest
from conftest import TINY_BITNET
from hypothesis import given
from hypothesis import strategies as st

from ternary import LLM, Loop, find_loop
from ternary.loops import LoopDetector
from ternary.loops.counters import MOST_PER_ROW, Counters
from ternary.loops.passages import Passages
from ternary.loops.stop import HORIZON, Stop
from ternary.sampling import Candidates, Temperature
from ternary.sampling.probabilities import log_softmax

PROMPT = [5, 6]
STORY = "Once upon a time, there was a girl who"
CYCLE = list(range(300, 320))
FRESH = list(range(400, 700))
SENTENCE = " She was so very happy that she sang a little song to all of the birds in the wood."


@pytest.fixture(scope="module")
def llm():
    with LLM(TINY_BITNET, n_threads=1, n_ctx=4096) as model:
        yield model


def encode(llm, text):
    return llm.loaded.tokenizer.encode_continuation(text)


def script(llm, tokens):
    """Options under which the model writes `tokens` after PROMPT, and ends."""
    tokens = [*tokens, min(llm.loaded.tokenizer.stop_ids)]

    def force(candidates, history):
        return Candidates(np.array([tokens[len(history) - len(PROMPT)]]), candidates.logits)

    return {"stages": [Temperature(0), force]}


def streamed(llm, prompt=PROMPT, **options):
    """The result, once the stream, text, tokens and log-probabilities have been seen to agree."""
    stream = llm.stream(prompt, logprobs=0, **options)
    text, result = "".join(stream), stream.result
    spelled = b"".join(map(llm.loaded.tokenizer.piece, result.tokens)).decode(errors="replace")
    assert text == result.text and spelled.startswith(text)
    assert result.finish_reason == "stop" or len(spelled) - len(text) <= 1  # half a character
    assert [entry.token for entry in result.logprobs] == result.tokens
    return result


def watch(tokens, piece=None):
    """Where `stop` cuts, if it does, and how many tokens it had settled after each."""
    stop, settled = Stop([], piece), []
    for token in tokens:
        if (kept := stop.push(token)) is not None:
            return kept, settled
        settled.append(stop.settled)
    return None, settled


def alarm(tokens):
    detector = LoopDetector()
    return next(length for length, token in enumerate(tokens, 1) if detector.push(token))


def counted(count):
    return [token for number in range(count) for token in (1000 + number, *CYCLE[:12])]


@pytest.mark.parametrize(
    "answer",
    [
        "".join(f"Day {day}: [ ] Drink water and go for a walk\n" for day in range(1, 31)),
        "I will not talk in class.\n" * 30,
        json.dumps([0] * 120),
    ],
    ids=["checklist", "lines", "zeros"],
)
def test_a_right_answer_that_raises_the_alarm_is_delivered_whole(llm, answer):
    tokens = encode(llm, answer)
    assert find_loop(tokens)
    result = streamed(llm, **script(llm, tokens))
    assert (result.text, result.tokens, result.finish_reason, result.loop) == (answer, tokens, "eos", None)


@pytest.mark.parametrize(("period", "kept"), [(1, 32), (5, 32), (20, 40), (150, 300)])
def test_an_exact_cycle_has_until_the_horizon(period, kept):
    tokens = FRESH[:9] + list(range(period)) * 2000
    last = alarm(tokens) + HORIZON
    cut, settled = watch(tokens)
    assert (cut, len(settled), max(settled)) == (9 + kept, last, 9 + kept)
    cut, settled = watch(tokens[:last] + FRESH[9:], lambda token: b"word")
    assert (cut, settled[last + 16]) == (None, last + 17)


def test_a_near_cycle_is_cut_at_the_alarm_unless_it_is_left():
    tokens = counted(200)
    at = alarm(tokens)
    assert watch(tokens)[0] == at
    cut, settled = watch(tokens[: at + HORIZON] + FRESH)
    assert (cut, settled[at + HORIZON - 1], settled[at + HORIZON + 16]) == (None, at, at + HORIZON + 17)


def test_a_drifting_cycle_of_words_is_a_loop_but_sparse_numbers_are_not():
    tokens = [token for turn in range(12) for token in [1, 2] * (70 + turn) + [3]]
    assert watch(tokens, lambda token: b" word")[0] == 32
    assert watch(tokens, lambda token: b"0")[0] is None


def test_text_that_does_not_repeat_is_not_held():
    tokens = FRESH + CYCLE * 2 + FRESH[:100]
    assert watch(tokens) == (None, list(range(1, len(tokens) + 1)))


@given(st.lists(st.tuples(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 60)), max_size=6))
def test_what_is_settled_stays_and_nothing_is_cut_before_the_horizon(parts):
    tokens = [token for cycle, copies in parts for token in cycle * copies][:1500]
    cut, settled = watch(tokens, lambda token: b"word")
    assert settled == sorted(settled)
    if cut is not None:
        assert cut >= settled[-1] and len(settled) >= alarm(tokens) + HORIZON


def read(text, prompt=""):
    """The text that `stop` delivers, and the most tokens that it holds. Each digit is a token, as in most models."""
    pieces = [re.findall(r" ?[A-Za-z]+|.", each, re.DOTALL) for each in (prompt, text)]
    vocabulary = sorted({*pieces[0], *pieces[1]})
    ids = {piece: token for token, piece in enumerate(vocabulary)}
    stop, held = Stop([ids[piece] for piece in pieces[0]], lambda token: vocabulary[token].encode()), 0
    for length, piece in enumerate(pieces[1], 1):
        if (kept := stop.push(ids[piece])) is not None:
            return "".join(pieces[1][:kept]), held
        held = max(held, length - stop.settled)
    return text, held


def rows(row, numbers):
    return "".join(row.replace("#", str(number)) for number in numbers)


def drawn(choices, count, weights=None):
    return random.Random(0).choices(choices, weights, k=count)


CHECKLIST = "Day #: [ ] Drink water and go for a walk\n"
TEAMS = ["Ash", "Beech", "Cedar", "Elm", "Fir", "Hazel", "Larch", "Maple", "Oak", "Pine", "Rowan", "Yew"]
RAMBLING = ["To start a new year, you begin a new year. ", "You begin a new year to start a new year. ", "A new year. "]
DRIFTS = {
    "counter": ("", rows("goes to #, ", range(1, 400))),
    "two counters": ("", "".join(f"then {n} is followed by {3 * n}, " for n in range(5, 300))),
    "despite a date": ("Today is 2 May 2024.", rows("#. Cats are nice.\n", range(1, 400))),
    "rows past the request": ("Write 30 rows.", rows("#,open,0\n", range(1, 400))),
    "sentences at random": ("", "".join(drawn(RAMBLING, 300))),
    "without spaces": ("", rows("然后是第#个。", range(1, 400))),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_drift_is_cut_although_the_detector_may_not_see_it(name):
    prompt, text = DRIFTS[name]
    assert 0 < len(read(text, prompt)[0]) < len(text) / 4


def test_stray_words_do_not_end_a_rut_unless_the_prompt_has_them():
    strays, phrases = ["joy", "calm", "hope", "pride", "age", "luck", "trust", "fear"], ["a sense of ", "a source of "]
    text = "".join("".join(drawn(phrases, 70 + number, [9, 1])) + stray + " " for number, stray in enumerate(strays))
    assert len(read(text)[0]) < len(text) / 2
    assert read(text, " ".join(strays))[0] == text


def test_a_cycle_that_loses_its_period_has_not_been_left_unless_it_has_rows():
    cycle, items = "shared, " * 60, drawn(["shared, ", "and shared, ", "shared joys, "], 900)
    assert read(cycle + "".join(items))[0] == "shared, " * 16 + "shared"
    grid = cycle + "".join(item + "\n" * (place % 30 == 0) for place, item in enumerate(items))
    flips = "".join(drawn(["heads, ", "tails, "], 1000))
    assert (read(grid)[0], read(flips)[0]) == (grid, flips)


def test_a_form_letter_with_one_new_word_each_time_is_no_rut():
    words = ["".join(letters) for letters in permutations("abcdef", 3)]
    text = "".join(f"Dear {name} " + " ".join(words) + ".\n" for name in map("".join, permutations("wxyz")))
    assert read(text)[0] == text


def test_drift_that_is_left_in_time_is_delivered_whole():
    text = rows("goes to #, ", range(1, 210))
    delivered, held = read(text + "and there it ends. " + text)
    assert delivered == text + "and there it ends. " + text and held > 950


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("Make a 365-day checklist.", rows(CHECKLIST, range(1, 366))),
        ("Make a checklist for each day of a year.", rows(CHECKLIST, range(1, 366))),
        ("Write 200 inserts, from id 5001.", rows("INSERT INTO users (id) VALUES (#);\n", range(5001, 5201))),
        ("Go on to 1,500.", rows("goes to #, ", range(1100, 1501))),
        ("Go on to four hundred.", rows("goes to #, ", range(1, 401))),
        ("Count down from 400.", rows("# seconds are left\n", range(400, 0, -1))),
        ("Number these:" + "\nx" * 300, rows("# is done now\n", range(1, 301))),
        ("Zähle bis tausend.", rows("# ", range(1, 1001))),
        ("", "".join(f"It was {n} degrees outside. " for n in drawn(range(40), 400))),
        ("", "".join(f"{n},{label}\n" for n, label in enumerate(drawn(["yes", "no"], 500, [3, 1])))),
        ("", "".join(f"{home} is host to {away} today.\n" for home, away in permutations(TEAMS, 2)) * 2),
    ],
    ids=lambda value: value[:24],
)
def test_a_long_list_that_is_getting_somewhere_is_neither_cut_nor_held(prompt, text):
    delivered, held = read(text, prompt)
    assert delivered == text and held < 32


def test_a_near_cycle_is_spared_until_its_counter_passes_the_number_asked_for(llm):
    tokens, piece = encode(llm, rows(CHECKLIST, range(1, 201))), llm.loaded.tokenizer.piece
    assert alarm(tokens) + 2 * HORIZON < len(tokens)

    def days_kept(prompt):
        kept = next(filter(None, map(Stop(encode(llm, prompt), piece).push, tokens)), None)
        return b"".join(map(piece, tokens[:kept])).count(b"Day")

    assert days_kept("Make a 200-day checklist.") == 200
    assert 80 <= days_kept("Make an 80-day checklist.") <= 80 + MOST_PER_ROW + 1
    assert days_kept("Make a checklist.") < 25


def test_a_counter_that_keeps_starting_again_is_not_spared_for_ever():
    counters, spared = Counters(lambda: b"30 days"), []
    for _ in range(15):
        for day in range(1, 30):
            counters.push(day)
        spared.append(counters.is_heading_somewhere())
    assert spared == [True] * 13 + [False] * 2  # 12 rounds of 30 rows end in the 13th of 29


def test_drift_through_the_engine(llm):
    tokens = encode(llm, rows(" goes to #,", range(1, 400)))
    assert find_loop(tokens) is None
    cut, whole = (streamed(llm, max_tokens=limit, **script(llm, tokens)) for limit in (None, 600))
    assert (cut.finish_reason, cut.tokens) == ("loop", tokens[: len(cut.tokens)]) and len(cut.tokens) < 400
    assert (whole.finish_reason, whole.tokens, whole.loop) == ("length", tokens[:600], cut.loop)


def test_a_schema_spares_drift_that_it_bounds(llm):
    tokens, piece = encode(llm, rows(" goes to #,", range(1, 400))), llm.loaded.tokenizer.piece
    bounded = Stop([], piece, lambda tokens, start: len(tokens))
    assert not any(map(bounded.push, tokens))
    assert (bounded.at_limit(), bounded.settled, bounded.loop) == (None, len(tokens), None)


def test_a_verdict_takes_few_passes_and_other_requests_go_on(llm, monkeypatch):
    model, passes = llm.loaded.engine().model, []
    start = model.start
    monkeypatch.setattr(model, "start", lambda feeds: passes.append(len(feeds)) or start(feeds))
    result = streamed(llm, **script(llm, CYCLE * 100))
    assert (result.tokens, result.finish_reason, result.loop) == (CYCLE * 2, "loop", Loop(0, 20, 4))
    assert len(passes) < 60  # 23 before the cycle can be known, and 1,100 without drafts

    def force(candidates, history):
        token = CYCLE[len(history) % 20] if history[0] == 5 else random.Random(len(history)).choice(FRESH)
        return Candidates(np.array([token]), candidates.logits)

    passes.clear()
    looping, other = llm.generate([[5], [6]], max_tokens=300, stages=[Temperature(0), force])
    assert (looping.finish_reason, len(other.tokens), len(passes)) == ("loop", 300, 300)


def test_at_the_limit_an_exact_cycle_is_cut_and_a_near_one_is_not(llm):
    early, exact = (streamed(llm, max_tokens=limit, **script(llm, CYCLE * 9)) for limit in (79, 80))
    assert (len(early.tokens), early.finish_reason, early.loop) == (79, "length", None)
    assert (len(exact.tokens), exact.finish_reason) == (40, "loop")
    tokens = [token % 1000 + 500 * (token >= 1000) for token in counted(40)]
    near = streamed(llm, max_tokens=300, **script(llm, tokens))
    assert (near.tokens, near.finish_reason, near.loop) == (tokens[:300], "length", find_loop(tokens))


def test_a_stop_string_ends_held_text(llm):
    text = SENTENCE * 8
    result = streamed(llm, stop=["wood. The"], **script(llm, encode(llm, text + " The" + text)))
    assert (result.text, result.finish_reason) == (text.removesuffix("wood."), "stop")


def array(**keywords):
    return {"type": "array", "items": {"type": "integer"}, **keywords}


ZEROS = json.dumps([0] * 900)


@pytest.mark.parametrize(
    ("schema", "text", "least"),
    [
        (array(maxItems=5000), ZEROS, None),
        (array(minItems=800), ZEROS, None),
        ({"properties": {"a": {"$ref": "#/$defs/b"}}, "$defs": {"b": array(maxItems=900)}}, f'{{"a": {ZEROS}}}', None),
        ({"type": "string", "maxLength": 9000}, json.dumps('say "no", ' * 300), None),
        (array(), ZEROS, 5),
        (array(minItems=25), ZEROS, 25),
        ({"type": "array", "items": array(), "maxItems": 2}, f"[{ZEROS}]", 5),
    ],
    ids=["bounded", "demanded", "by reference", "string", "free", "past the demand", "free inside bounded"],
)
def test_a_schema_spares_what_it_demands_or_bounds(llm, schema, text, least):
    pytest.importorskip("llguidance")
    result = llm.generate(PROMPT, json_schema=schema, **script(llm, encode(llm, text)))
    if least is None:
        assert (result.text, result.finish_reason, result.loop) == (text, "eos", None)
        short = llm.generate(PROMPT, json_schema=schema, max_tokens=200, **script(llm, result.tokens))
        assert (short.tokens, short.finish_reason, short.loop) == (result.tokens[:200], "length", None)
    else:
        assert result.finish_reason == "loop" and least <= result.text.count("0") <= least + 14


def leaning(tokens):
    """A first stage that leans to whatever followed the last two tokens in `tokens`."""
    after = {tuple(tokens[at - 2 : at]): token for at, token in reversed(list(enumerate(tokens))) if at >= 2}

    def lean(candidates, history):
        return candidates.adjust(np.array([after.get(tuple(history[-2:]), tokens[2])]), lambda logits: logits + 25)

    return lean


def test_escape_takes_the_repeat_back(llm):
    options = {"stages": [leaning(PROMPT + CYCLE * 2), Temperature(0)], "max_tokens": 200, "ignore_eos": True}
    assert llm.generate(PROMPT, on_loop="off", **options).tokens == CYCLE * 10
    result = streamed(llm, on_loop="escape", **options)
    assert (result.tokens[:20], len(result.tokens), result.finish_reason) == (CYCLE, 200, "length")
    assert bytes(token % 256 for token in result.tokens).count(bytes(token % 256 for token in CYCLE)) == 1
    assert result.loop.start < 20 and result.loop.period == 20


def test_escape_leaves_text_without_repeats_alone(llm):
    tokens = encode(llm, SENTENCE) + FRESH + encode(llm, SENTENCE)
    result = streamed(llm, on_loop="escape", **script(llm, tokens))
    assert (result.tokens, result.loop) == (tokens, None)


def test_a_sentence_that_keeps_coming_back_is_a_repeat_unless_the_prompt_has_it_as_often(llm):
    sentence, piece = encode(llm, SENTENCE), llm.loaded.tokenizer.piece
    tokens = [token for turn in range(3) for token in (*sentence, *encode(llm, f" Part {turn} ends."))]
    assert find_loop(tokens) is None
    assert next(filter(None, map(Passages([], piece).push, tokens))) == Loop(0, len(tokens) // 3, 3)
    assert not any(map(Passages(tokens, piece).push, tokens))


def test_escape_keeps_to_a_schema_after_its_rewind(llm):
    pytest.importorskip("llguidance")
    schema = {"type": "array", "items": {"enum": [0, 1, 2]}, "minItems": 70, "maxItems": 70}
    result = streamed(llm, on_loop="escape", json_schema=schema, temperature=0)
    assert result.loop and len(json.loads(result.text)) == 70


@pytest.mark.parametrize("on_loop", ["stop", "escape"])
@pytest.mark.parametrize("recurrent", [False, True])
def test_results_are_the_same_across_batches_drafts_and_pauses(request, on_loop, recurrent):
    path = request.getfixturevalue("shared") / "models" / "tiny-bonsai2-q2_0.gguf" if recurrent else TINY_BITNET

    def lean(candidates, history):  # into a cycle that ends, so that a long draft misses
        amount = 40 * (len(history) < 300)
        return candidates.adjust(np.array([CYCLE[len(history) % 20]]), lambda logits: logits + amount)

    options = {"max_tokens": 330, "ignore_eos": True, "seed": 1, "stages": [lean, Temperature(0.7)], "stop": "@@"}
    with LLM(path, n_threads=1) as model:
        alone = model.generate(STORY, on_loop=on_loop, draft=False, logprobs=0, **options)
        batched = model.generate([STORY, "Water"], on_loop=on_loop, logprobs=0, **options)[0]
        paused = streamed(model, STORY, on_loop=on_loop, **options)
        assert len(alone.tokens) == 330 and (alone.loop is None) == (on_loop == "stop")
        assert alone.logprobs == batched.logprobs == paused.logprobs
        logits = model.logits(alone.prompt_tokens + alone.tokens)[-2]
        assert alone.logprobs[-1].logprob == log_softmax(logits)[alone.tokens[-1]]
