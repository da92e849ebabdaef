"""Requests share slots and passes fairly, and caches only within a scope. Time is counted in passes."""

import gc
import itertools
import queue
import threading
import weakref

import pytest
from conftest import DEMO
from hypothesis import given, settings
from hypothesis import strategies as st

from ternary import LLM
from ternary.engine.options import GenerationOptions
from ternary.engine.results import Paused, Result

ENDLESS = {"ignore_eos": True, "on_loop": "off", "draft": False, "seed": 1}
SECRET = list(range(100, 140))


class Rig:
    """An engine whose requests arrive at given passes, so that no test depends on timing."""

    def __init__(self, llm):
        self.model, self.engine = llm.loaded, llm.loaded.engine()
        self.passes, self.before_pass, self.ended, self._events = [], {}, {}, queue.SimpleQueue()
        self._start = self.engine.model.start
        self.engine.model.start = self._counted

    def _counted(self, feeds):
        self.passes.append([len(feed.tokens) for feed in feeds])
        wanted = self._start(feeds)
        for action in self.before_pass.pop(len(self.passes), []):
            action()
        return wanted

    def generation(self, prompt, tokens, scope=None, reuses=True, **options):
        generation = self.model.generation(prompt, GenerationOptions(max_tokens=tokens, **ENDLESS | options))
        generation.cache_scope, generation.reuses_prefix = scope, reuses
        key = id(generation)
        generation.listener = lambda event: self._events.put((key, event, len(self.passes)))
        return generation

    def at(self, passes, action):
        self.before_pass.setdefault(len(self.passes) + passes, []).append(action)

    def arrive(self, passes, *generations):
        self.at(passes, lambda: self.engine._scheduler.add(generations))

    def wait(self, generation):
        """Its result, and the number of passes by then."""
        while id(generation) not in self.ended:
            key, event, passes = self._events.get(timeout=60)
            assert isinstance(event, Result), event
            self.ended[key] = event, passes
        return self.ended.pop(id(generation))

    def cached(self, prompt, scope=None, reuses=True):
        self.engine.start(generation := self.generation(prompt, 1, scope, reuses))
        return self.wait(generation)[0].cached_tokens


@pytest.fixture
def rig():
    with LLM(DEMO, 1, n_parallel=3) as llm:
        yield Rig(llm)


@pytest.mark.parametrize("prompt_tokens", [2, 900])
def test_a_small_request_does_not_wait_for_a_large_one(rig, prompt_tokens):
    large = [rig.generation([10 + index] * prompt_tokens, 100) for index in range(128)]
    rig.arrive(1, small := rig.generation([7, 8, 9], 4))
    rig.engine.start(*large)
    assert rig.wait(small)[1] == 1 + 4


def test_with_one_slot_requests_take_turns():
    with LLM(DEMO, 1, n_parallel=1) as llm:
        rig = Rig(llm)
        rig.arrive(1, small := rig.generation([7], 4))
        rig.engine.start(*[rig.generation([9], 10) for _ in range(128)])
        assert rig.wait(small)[1] == 10 + 4


def test_prompts_share_a_pass_and_leave_no_room_unused(rig):
    rig.arrive(1, rig.generation([8] * 900, 1))
    rig.arrive(1, short := rig.generation([9] * 20, 1))
    rig.engine.start(rig.generation([7] * 900, 1))
    assert rig.wait(short)[1] == 2
    assert rig.passes[:2] == [[256], [20, 118, 118]]


def test_cancelled_work_is_dropped_while_it_waits(rig):
    busy = [rig.generation([7], 50) for _ in range(3)]
    for generation in busy[1:]:
        rig.arrive(1, generation)
    rig.arrive(2, gone := rig.generation([8] * 40, 5))
    reference, seen = weakref.ref(gone), []
    rig.at(3, gone.cancel)
    rig.at(5, gc.collect)
    rig.at(5, lambda: seen.append(reference()))
    del gone
    rig.engine.start(busy[0])
    rig.wait(busy[2])
    assert seen == [None]
    assert max(map(max, rig.passes)) == 1


def test_a_request_that_is_not_read_pauses_without_waiting_for_slots(rig):
    events, unread = [], [rig.generation([8], 5) for _ in range(5)]
    for generation in unread:
        generation.listener, generation.reader_is_behind = events.append, lambda: True
    rig.arrive(1, rig.generation([7], 50))
    rig.arrive(1, rig.generation([7], 50))
    rig.arrive(2, *unread)
    rig.at(3, lambda: events.append("third pass"))
    rig.engine.start(first := rig.generation([7], 10))
    rig.wait(first)
    assert list(map(type, events)) == [Paused] * 5 + [str]


def test_a_prefix_is_shared_only_within_a_scope(rig):
    assert [rig.cached(SECRET, scope) for scope in ("a", "b", None, "a", "b", None)] == [0, 0, 0, 39, 39, 39]
    assert [rig.cached(SECRET, scope) for scope in ("c", "b", "a")] == [0, 39, 0]  # the oldest made room


def test_a_running_prefix_is_shared_only_within_a_scope(rig):
    rig.arrive(2, other := rig.generation(SECRET, 1, "b"))
    rig.arrive(2, same := rig.generation(SECRET, 1, "a"))
    rig.engine.start(rig.generation(SECRET, 20, "a"))
    assert [rig.wait(generation)[0].cached_tokens for generation in (other, same)] == [0, 39]


def test_without_reuse_a_prompt_neither_finds_a_prefix_nor_leaves_one(rig):
    assert [rig.cached(SECRET, reuses=reuses) for reuses in (False, False, True, False, True)] == [0, 0, 0, 0, 39]


def test_what_a_scope_sees_does_not_depend_on_the_prompts_of_another():
    def seen(secret):
        with LLM(DEMO, 1, n_parallel=2) as llm:
            rig = Rig(llm)
            rig.cached(secret, "other")
            return [rig.cached(prompt, scope) for prompt, scope in [(SECRET, "a"), (SECRET[:9], "b"), (SECRET, "a")]]

    assert seen(SECRET) == seen([5]) == seen([6] * 200) == [0, 0, 39]


JOBS = st.tuples(st.integers(1, 50), st.integers(4, 10), st.sampled_from("ab"), st.booleans(), st.booleans())


def test_pausing_and_resuming_changes_no_result(rig):
    @settings(max_examples=10)
    @given(st.lists(st.lists(JOBS, min_size=1, max_size=5), min_size=2, max_size=4))
    def check(requests):
        def made(length, tokens, scope, reuses, draft):
            return rig.generation((SECRET * 2)[:length], tokens, scope, reuses, draft=draft, logprobs=1)

        first, *later = generations = [[made(*job) for job in jobs] for jobs in requests]
        for passes, request in enumerate(later, 1):
            rig.arrive(passes, *request)
        rig.engine.start(*first)
        results = [rig.wait(generation)[0] for request in generations for generation in request]
        for (length, tokens, *_), result in zip(itertools.chain(*requests), results, strict=True):
            rig.engine.start(alone := made(length, tokens, None, False, False))
            expected, _ = rig.wait(alone)
            assert (result.tokens, result.logprobs) == (expected.tokens, expected.logprobs)

    check()
    assert max(map(len, rig.passes)) == 3


def test_a_lone_sequence_is_fed_before_its_token_is_reported(rig):
    generation, reported = rig.generation([7, 8], 4, logit_bias={300: 100}), []
    on_result, generation.reports_progress = generation.listener, True
    generation.listener = lambda each: on_result(each) if isinstance(each, Result) else reported.append(len(rig.passes))
    rig.engine.start(generation)
    assert (rig.wait(generation)[1], reported) == (4, [2, 3, 4, 4])


@pytest.mark.parametrize("ending", ["eos", "stop"])
def test_no_pass_is_started_after_a_reply_has_ended(rig, ending):
    tokenizer = rig.model.tokenizer
    options = {"ignore_eos": False, "logit_bias": {tokenizer.eos_id: 100}}
    if ending == "stop":
        options = {"stop": tokenizer.piece(300).decode(), "logit_bias": {300: 100}}
    rig.engine.start(generation := rig.generation([7, 8], 50, **options))
    assert rig.wait(generation)[0].finish_reason == ending
    assert rig.engine.call(lambda: rig.passes) == [[2]]


def test_other_work_does_not_wait_for_a_lone_sequence(rig):
    generation, other = rig.generation([7, 8], 50), rig.generation([9], 1)
    rig.at(5, threading.Thread(target=rig.engine.start, args=[other]).start)
    rig.at(5, lambda: rig.engine._tasks.put(rig.engine._tasks.get(timeout=60)))  # until it has arrived
    rig.engine.start(generation)
    assert (rig.wait(other)[1], rig.wait(generation)[1]) == (6, 50)
