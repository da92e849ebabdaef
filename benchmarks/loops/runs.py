"""Runs of real models, kept on disk, and measures of the text they write."""

import hashlib
import json
import random
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from texts import split_of

import ternary
from ternary.loops import LoopDetector, find_loop
from ternary.loops.near import CHECK_EVERY, phrases
from ternary.loops.stop import HORIZON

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
# Both turn exact cycles into drifting ones.
SAMPLINGS: dict[str, dict[str, Any]] = {
    "temperature 0.2": {"temperature": 0.2, "seed": 0},
    "repeat-penalty 1.05": {"repeat_penalty": 1.05},
}
BATCH = 16
LENGTH = 1536  # of a run that shows whether the model ends by itself
FULL_LENGTH, FULL_CONTEXT = 4000, 4096  # for a run that has by then neither ended nor come into an exact cycle
SHORT_LENGTH = 512
TAIL, DRIFTING_TAIL = 256, 1536
FRESH_STRETCH = 32  # words and marks: about a sentence or two


@dataclass(frozen=True)
class Run:
    prompt: str
    prompt_tokens: list[int]
    tokens: list[int]
    text: str
    finish_reason: str


class Model:
    """A model whose results are cached. Delete the cache after changing the engine or a sampling stage."""

    def __init__(self, path: Path, cache: Path, threads: int) -> None:
        self.name, self._path, self._cache, self._threads = path.stem, path, cache, threads
        cache.mkdir(parents=True, exist_ok=True)

    @cached_property
    def llm(self) -> Any:
        return ternary.LLM(self._path, n_threads=self._threads, n_parallel=BATCH)

    @cached_property
    def _long_llm(self) -> Any:
        return ternary.LLM(self._path, n_threads=self._threads, n_ctx=FULL_CONTEXT)

    def _file(self, kind: str, *key: object) -> Path:
        digest = hashlib.sha256(json.dumps([self._path.name, *key]).encode()).hexdigest()[:24]
        return self._cache / f"{kind}-{digest}.json"

    def generate(self, prompts: list[str], length: int, on_loop: str = "off", **options: Any) -> list[Run]:
        files = {prompt: self._file(on_loop, prompt, length, options) for prompt in prompts}
        missing = [prompt for prompt in prompts if not files[prompt].exists()]
        settings = {"max_tokens": length, "temperature": 0, "on_loop": on_loop, **options}
        for batch in map(list, batched(missing, 2 * BATCH, strict=False)):
            for prompt, result in zip(batch, self.llm.generate(batch, **settings), strict=True):
                run = Run(prompt, result.prompt_tokens, result.tokens, result.text, result.finish_reason)
                files[prompt].write_text(json.dumps(asdict(run)))
        return [Run(**json.loads(files[prompt].read_text())) for prompt in prompts]

    def in_full(self, run: Run, **options: Any) -> Run:
        """The run, carried on under `off` if it is too early to say what becomes of it."""
        if run.finish_reason == "eos" or is_cycling(run):
            return run
        file = self._file("full", FULL_LENGTH, run.prompt, run.tokens, options)
        if not file.exists():
            settings = {"max_tokens": FULL_LENGTH - len(run.tokens), "temperature": 0, "on_loop": "off", **options}
            rest = self._long_llm.generate(run.prompt_tokens + run.tokens, **settings)
            tokens = run.tokens + rest.tokens
            full = replace(run, tokens=tokens, text=self.spell(tokens), finish_reason=rest.finish_reason)
            file.write_text(json.dumps(asdict(full)))
        return Run(**json.loads(file.read_text()))

    def spell(self, tokens: list[int]) -> str:
        return b"".join(map(self.llm.loaded.tokenizer.piece, tokens)).decode(errors="replace")

    def as_chat(self, request: str) -> str:
        """The raw prompt that the model's chat template makes of a request."""
        model = self.llm.loaded
        ids = model.chat_generation([{"role": "user", "content": request}], model.options({})).prompt
        return b"".join(map(model.tokenizer.spelling, ids)).decode()

    def answered(self, request: str, answer: str) -> Run | None:
        """As if the model had written the answer and ended. None if its context is too short for that."""
        prompt, tokens = self.llm.tokenize(request + "\n"), self.llm.loaded.tokenizer.encode_continuation(answer)
        text = self.spell(tokens)
        return Run(request, prompt, tokens, text, "eos") if len(prompt) + len(tokens) < self.llm.n_ctx else None

    def replay(self, run: Run) -> Run:
        """What the default makes of a run: the engine's own generation code, with the run in place of the logits."""
        model = (self.llm if len(run.prompt_tokens + run.tokens) <= self.llm.n_ctx else self._long_llm).loaded
        limit = len(run.tokens) + (run.finish_reason == "eos")
        generation = model.generation(run.prompt_tokens, model.options({"temperature": 0, "max_tokens": limit}))
        results: list[Any] = []
        generation.listener = results.append
        for token in [*run.tokens, min(generation.stop_ids)]:
            if not generation.done:
                only = np.array([token]), np.zeros(1, np.float32)
                generation.advance(SimpleNamespace(vocabulary=token + 1, candidates=lambda *_, only=only: only), 0)
        return Run(run.prompt, run.prompt_tokens, results[0].tokens, results[0].text, results[0].finish_reason)

    def perplexities(self, runs: list[Run]) -> tuple[str, str]:
        """Over all tokens, and over those that end a new 4-gram: repeats are easy to predict, and flatter the first."""
        every, new = [], []
        for run in runs:
            file = self._file("score", run.prompt, run.text)
            if not file.exists():
                logprobs = [float(value) for value in self.llm.score(run.prompt, [run.text])[0].logprobs]
                ids = self.llm.tokenize(run.prompt + run.text)[-len(logprobs) :]
                file.write_text(json.dumps([ids, logprobs]))
            ids, logprobs = json.loads(file.read_text())
            first_seen: dict[tuple[int, ...], float] = {}
            for end, logprob in enumerate(logprobs, 1):
                first_seen.setdefault(tuple(ids[max(end - 4, 0) : end]), logprob)
            every += logprobs
            new += first_seen.values()
        return (f"{np.exp(-np.mean(every)):.2f}", f"{np.exp(-np.mean(new)):.2f}") if runs else ("", "")


def openings(split: str, count: int) -> list[str]:
    prompts = [text.format(topic) for topic in TOPICS.split(", ") if split_of(topic) == split for text in OPENINGS]
    random.Random(0).shuffle(prompts)
    return prompts[:count]


def is_cycling(run: Run) -> bool:
    return run.finish_reason != "eos" and cycle(run.tokens)[1] > 0


def is_repetitive(run: Run, model: Model) -> bool:
    """Never ends and says next to nothing new, numbers aside, but is no exact cycle. No detector has a part in this."""
    if run.finish_reason == "eos" or is_cycling(run):
        return False
    return distinct_4grams(words_of(model, run.tokens[-DRIFTING_TAIL:])) < 0.25


def is_drifting(run: Run, model: Model) -> bool:
    return is_repetitive(run, model) and not comes_out(run, model)


def is_relapsing(run: Run, model: Model) -> bool:
    return is_repetitive(run, model) and comes_out(run, model)


def comes_out(run: Run, model: Model) -> bool:
    """Whether the run's tail has a stretch in which most 4-grams are new to the run."""
    first_places: dict[tuple[str, ...], int] = {}
    grams = enumerate(phrases(words_of(model, run.tokens), 4))
    is_new = [first_places.setdefault(gram, place) == place for place, gram in grams]
    tail = is_new[-len(words_of(model, run.tokens[-DRIFTING_TAIL:])) :]
    return any(2 * sum(stretch) > FRESH_STRETCH for stretch in phrases(tail, FRESH_STRETCH))


def words_of(model: Model, tokens: list[int]) -> list[str]:
    return re.findall(r"\w+|\S", re.sub(r"\d+", "0", model.spell(tokens).lower()))


def first_alarm(run: Run) -> int | None:
    detector = LoopDetector(run.prompt_tokens)
    return next((length for length, token in enumerate(run.tokens, 1) if detector.push(token)), None)


def ends_within_horizon(run: Run) -> bool:
    return run.finish_reason == "eos" and len(run.tokens) <= (first_alarm(run) or len(run.tokens)) + HORIZON


def ends_late(run: Run) -> bool:
    return run.finish_reason == "eos" and not ends_within_horizon(run)


def looping(model: Model, split: str, count: int) -> list[str]:
    """The openings whose greedy run repeats itself within the length at which remedies are compared."""
    plain = model.generate(openings(split, count), SHORT_LENGTH)
    return [run.prompt for run in plain if find_loop(run.tokens, run.prompt_tokens) or has_12_words_thrice(run)]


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


def has_12_words_thrice(run: Run) -> bool:
    words = re.findall(r"\w+", run.text.lower())
    return max(Counter(phrases(words, 12)).values(), default=0) >= 3


def distinct_4grams(items: Sequence[Hashable]) -> float:
    grams = list(phrases(items, 4))
    return len(set(grams)) / max(len(grams), 1)
