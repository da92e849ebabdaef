"""Real text that should raise no alarm, and made near cycles that should."""

import random
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest
from pathlib import Path

from ternary.loops.drift import Drift
from ternary.loops.near import CHECK_EVERY
from ternary.loops.stop import Stop
from ternary.sampling import Piece

Encode = Callable[[str], list[int]]
SUFFIXES = {
    "prose": (".md", ".rst"),
    "code": (".py", ".js", ".c", ".h", ".cpp"),
    "Markdown tables": (".md",),
    "JSON": (".json",),
    "CSV": (".csv", ".tsv"),
}
READ_CHARACTERS = 40_000
WINDOWS_PER_FILE = 20
NEAR_CYCLE_TOKENS = 512
SHORTEST_FILE, LONGEST_FILE = 2048, 4096  # tokens


def split_of(name: str) -> str:
    """Thresholds are chosen on the `tune` half, and figures come from the `report` half."""
    return ("tune", "report")[zlib.crc32(name.encode(errors="replace")) % 2]


def list_files(folders: list[Path], split: str) -> list[Path]:
    """The split's files, shuffled. Only one file of each name is used, so that copies do not count twice."""
    by_name = {path.name: path for folder in folders for path in sorted(folder.rglob("*.*"))}
    files = [path for name, path in sorted(by_name.items()) if split_of(name) == split and path.is_file()]
    random.Random(0).shuffle(files)
    return files


def documents(files: list[Path], kind: str) -> Iterator[tuple[Path, str]]:
    for path in files:
        if path.suffix in SUFFIXES[kind]:
            text = path.read_text(encoding="utf-8", errors="replace")
            if kind == "Markdown tables":
                text = "\n".join(re.findall(r"(?m)(?:^\|.*\n){3,}", text))
            if len(text) >= 1000:
                yield path, text[:READ_CHARACTERS]


def windows(texts: list[tuple[Path, list[int]]], size: int, count: int) -> list[tuple[Path, list[int]]]:
    """Up to `count` windows that do not overlap, taken from each file in turn."""
    per_file = []
    for path, ids in texts:
        starts = range(0, len(ids) - size + 1, size)
        chosen = random.Random(path.name).sample(starts, min(len(starts), WINDOWS_PER_FILE))
        per_file.append([(path, ids[start : start + size]) for start in chosen])
    return list(islice((window for turn in zip_longest(*per_file) for window in turn if window), count))


def is_suspected(ids: list[int], piece: Piece) -> bool:
    drift = Drift([], piece)
    for end in range(CHECK_EVERY, len(ids) + 1, CHECK_EVERY):
        drift.update(ids[:end])
        if drift.loop:
            return True
    return False


def is_cut(ids: list[int], piece: Piece) -> bool:
    return any(kept is not None for kept in map(Stop([], piece).push, ids))


def sentences(files: list[Path], count: int) -> list[str]:
    """Plain sentences of 8 to 24 words from the prose files."""
    found: dict[str, None] = {}
    for _, text in documents(files, "prose"):
        plain = re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [A-Za-z]+){7,23}\.(?= )", " ".join(text.split()))
        found.update(dict.fromkeys(plain[:3]))
        if len(found) >= count:
            break
    return list(found)


def with_counter(pool: list[str], rng: random.Random) -> Iterator[str]:
    words = rng.choice(pool).split()
    place, first = rng.randrange(len(words)), rng.choice([1, 1, 17, 1990])
    for number in range(first, first + NEAR_CYCLE_TOKENS):
        yield " ".join([*words[:place], str(number) if place else f"{number}.", *words[place:]])


def with_word_changed(pool: list[str], rng: random.Random, anywhere: bool = False) -> Iterator[str]:
    words = rng.choice(pool).split()
    others = rng.sample(re.findall(r"\b[a-z]{3,}\b", " ".join(pool)), rng.choice([4, 12, 200]))
    place = rng.randrange(1, len(words) - 1)
    while True:
        place = rng.randrange(1, len(words) - 1) if anywhere else place
        yield " ".join([*words[:place], rng.choice(others), *words[place + 1 :]])


def shuffled(pool: list[str], rng: random.Random, drawn: bool = False) -> Iterator[str]:
    few = rng.sample(pool, rng.randint(3, 5))
    while True:
        yield from rng.choices(few) if drawn else rng.sample(few, len(few))


NEAR_CYCLES: dict[str, Callable[[list[str], random.Random], Iterator[str]]] = {
    "a counter": with_counter,
    "one word changes": with_word_changed,
    "any word changes": lambda pool, rng: with_word_changed(pool, rng, anywhere=True),
    "shuffled sentences": shuffled,
    "sentences drawn at random": lambda pool, rng: shuffled(pool, rng, drawn=True),
}


def near_cycle(kind: str, pool: list[str], encode: Encode, seed: int) -> list[int]:
    """Two unrelated sentences, then the cycle."""
    rng = random.Random(f"{kind} {seed}")
    parts = [*rng.sample(pool, 2), *islice(NEAR_CYCLES[kind](pool, rng), NEAR_CYCLE_TOKENS // 8)]
    return encode(rng.choice([" ", "\n"]).join(parts))[:NEAR_CYCLE_TOKENS]
