"""Greedy runs of real models, kept on disk, and measures of the text they write."""

import hashlib
import json
import random
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from texts import split_of

import ternary
from ternary.loops import LoopDetector, find_loop
from ternary.loops.near import CHECK_EVERY

OPENINGS = (
    "Once upon a time, there was a girl who loved {}",
    "The most important thing about {} is",
    "Here are some facts about {}:\n1.",
    "Why do people care about {}? Because",
    "My grandfather always said that {}",
    "A short history of {}\n\n",
    "To learn about {}, first",
    "Yesterday I read a book about {}, and",
    "There are many kinds of {}. Some",
    "Dear friend,\nI am writing to tell you about {}",
    "What is special about {}?",
    "Some famous examples of {} are",
    "The little boy asked about {}, and his mother said,",
    "A poem about {}:\n",
    "The word for {} comes from",
    "In the year 1900, {}",
    "Three things I like about {}:",
    "The best place in the world for {} is the",
    "He knew nothing of {}, but he",
    "The difference between {} and",
)
TOPICS = (
    "water, music, cats, dogs, bread, trains, rain, gardens, chess, coffee, mountains, rivers, books, computers, "
    "sleep, money, birds, stars, football, painting, cheese, bicycles, history, winter, oceans, trees, maps, tea, "
    "medicine, bridges, horses, language, cooking, cities, farming, dancing, clocks, volcanoes, bees, schools, ships, "
    "poetry, electricity, deserts, friendship, photography, apples, exercise, robots, castles, fire, numbers, fish, "
    "travel, weather, glass, shoes, islands, flowers, planets"
)
REMEDIES: dict[str, dict[str, Any]] = {
    "none": {},
    "escape": {"on_loop": "escape"},
    "repeat-penalty 1.1": {"repeat_penalty": 1.1},
    "DRY 0.8": {"dry_multiplier": 0.8},
    # Stronger settings, to compare readability at an equal loop rate.
    "repeat-penalty 1.3, whole text": {"repeat_penalty": 1.3, "repeat_last_n": -1},
    "DRY 0.8, no breakers": {"dry_multiplier": 0.8, "dry_sequence_breakers": []},
}
BATCH = 16
TAIL = 256


@dataclass(frozen=True)
class Run:
    prompt: str
    prompt_tokens: list[int]
    tokens: list[int]
    text: str


class Model:
    """A model whose results are cached. Delete the cache after changing the engine or a sampling stage."""

    def __init__(self, path: Path, cache: Path, threads: int) -> None:
        self._path, self._cache, self._threads = path, cache, threads
        cache.mkdir(parents=True, exist_ok=True)

    @cached_property
    def _llm(self) -> Any:
        return ternary.LLM(self._path, n_threads=self._threads, n_ctx=1024)

    def _file(self, *key: object) -> Path:
        return self._cache / f"{hashlib.sha256(json.dumps([self._path.name, *key]).encode()).hexdigest()[:24]}.json"

    def generate(self, prompts: list[str], length: int, **options: Any) -> list[Run]:
        if not options and length < 768:
            return [self._cut(run, length) for run in self.generate(prompts, 768)]
        files = {prompt: self._file(prompt, length, options) for prompt in prompts}
        missing = [prompt for prompt in prompts if not files[prompt].exists()]
        settings = {"max_tokens": length, "temperature": 0, "ignore_eos": True, "on_loop": "off", **options}
        for first in range(0, len(missing), BATCH):
            batch = missing[first : first + BATCH]
            for prompt, result in zip(batch, self._llm.generate(batch, **settings), strict=True):
                run = Run(prompt, list(result.prompt_tokens), list(result.tokens), result.text)
                files[prompt].write_text(json.dumps(asdict(run)))
        return [Run(**json.loads(files[prompt].read_text())) for prompt in prompts]

    def _cut(self, run: Run, length: int) -> Run:
        return Run(run.prompt, run.prompt_tokens, run.tokens[:length], self._llm.detokenize(run.tokens[:length]))

    def perplexities(self, runs: list[Run]) -> tuple[str, str]:
        """Over all tokens, and over those that end a new 4-gram: repeats are easy to predict, and flatter the first."""
        every, new = [], []
        for run in runs:
            file = self._file("score", run.prompt, run.text)
            if not file.exists():
                logprobs = [float(value) for value in self._llm.score(run.prompt, [run.text])[0].logprobs]
                ids = self._llm.tokenize(run.prompt + run.text)[-len(logprobs) :]
                file.write_text(json.dumps([ids, logprobs]))
            ids, logprobs = json.loads(file.read_text())
            first_seen: dict[tuple[int, ...], float] = {}
            for end, logprob in enumerate(logprobs, 1):
                first_seen.setdefault(tuple(ids[max(end - 4, 0) : end]), logprob)
            every += logprobs
            new += first_seen.values()
        return (f"{np.exp(-np.mean(every)):.2f}", f"{np.exp(-np.mean(new)):.2f}") if runs else ("", "")


def looping(model: Model, split: str, count: int) -> list[Run]:
    """Those of the split's first `count` prompts whose greedy run of 768 tokens ends in an exact cycle."""
    prompts = [text.format(topic) for topic in TOPICS.split(", ") if split_of(topic) == split for text in OPENINGS]
    random.Random(0).shuffle(prompts)
    return [run for run in model.generate(prompts[:count], 768) if cycle(run.tokens)[1]]


def cycle(tokens: list[int]) -> tuple[int, int]:
    """The start and period of a cycle that fills the last 256 tokens at least twice, or a period of 0."""
    tail = tokens[-TAIL:]
    period = next((period for period in range(1, TAIL // 2 + 1) if tail[period:] == tail[:-period]), 0)
    start = len(tokens) - len(tail)
    while period and start and tokens[start - 1] == tokens[start - 1 + period]:
        start -= 1
    return start, period


def still_loops(run: Run) -> bool:
    """Whether the text ends in a loop, as tokens or as bare words, which also shows a respelled one."""
    words = re.findall(r"[^\W\d]+", run.text.lower())
    for ids in (run.tokens, [words.index(word) for word in words]):
        if any(list(map(LoopDetector().push, ids))[-CHECK_EVERY:]):
            return True
    return False


def loops_late(run: Run) -> bool:
    """Whether the last 256 tokens hold a loop anywhere, even one that the text has left."""
    return find_loop(run.tokens[-TAIL:]) is not None


def distinct_4grams(run: Run) -> float:
    grams = list(zip(*(run.tokens[offset:] for offset in range(4)), strict=False))
    return len(set(grams)) / len(grams)
