"""What watching for loops costs, in seconds of CPU time."""

import time
from collections.abc import Sequence
from functools import cache

import numpy as np

from ternary import LLM
from ternary.loops.stop import HORIZON, Stop
from ternary.sampling import Candidates, Temperature

PERIOD, ALARM = 16, 76
LONE_TOKENS = 48


def of_watching(llm: LLM, prose: str) -> float:
    """For each token."""
    tokens, times = llm.tokenize(prose)[:2000], []
    piece = cache(llm.loaded.tokenizer.piece)  # as in a generation, which has looked each token up for its text
    for _ in range(5):
        watch, started = Stop([], piece), time.process_time()
        for token in tokens:
            watch.push(token)
        times.append((time.process_time() - started) / len(tokens))
    return min(times)


def of_a_token(llm: LLM) -> float:
    llm.generate([1], max_tokens=2)
    started = time.process_time()
    llm.generate([1], max_tokens=LONE_TOKENS, ignore_eos=True, on_loop="off", draft=False, seed=0)
    return (time.process_time() - started) / LONE_TOKENS


class Cycle:
    """A last stage that puts a cycle in place of the greedy choice, so that any weights will do."""

    alarm = 0.0

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        if len(history) == ALARM:
            self.alarm = time.process_time()
        return Candidates(np.array([300 + len(history) % PERIOD]), candidates.logits)


def of_a_verdict(llm: LLM, draft: bool, tokens: int = HORIZON + 1) -> float:
    """From the alarm to the cut. Fewer `tokens` are scaled up, which leaves out the cost of a longer context."""
    llm.logits(list(range(2, 34)))  # the kernels for long passes are compiled on first use
    cycle = Cycle()
    result = llm.generate([1], stages=[Temperature(0), cycle], draft=draft, max_tokens=ALARM + tokens)
    assert result.finish_reason == "loop"
    return (time.process_time() - cycle.alarm) * (HORIZON + 1) / tokens
