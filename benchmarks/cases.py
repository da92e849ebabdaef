"""Comparisons: all sides in alternation, and the median of their ratios."""

import argparse
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

Measure = Callable[[], float]


class Case(NamedTuple):
    name: str
    ours: Measure
    others: dict[str, Measure]  # each gets a row
    unit: str = "tokens/s"
    warms_up: bool = False  # so that files are in memory, kernels compiled and weights repacked


def absolute(text: str) -> Path:
    return Path(text).absolute()


def new_parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=absolute)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--only", default="", help="a regular expression for the cases to run")
    return parser


def beside_both_peers(description: str | None, cases: Callable[[Path, Path, Path, int], list[Case]]) -> None:
    """A command whose `cases` take the folder, llama.cpp's and ik_llama.cpp's llama-bench, and the threads."""
    parser = new_parser(description, rounds=5)
    for name in ("--llama", "--ik"):
        parser.add_argument(name, type=absolute, required=True)
    arguments = parser.parse_args()
    print_table(cases(arguments.folder, arguments.llama, arguments.ik, arguments.threads), arguments)


def print_table(cases: Iterable[Case], arguments: argparse.Namespace) -> None:
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| Case | ternary | Against | Median ratio (range) |\n|---|---|---|---|")
    for case in cases:
        if re.search(arguments.only, case.name):
            print(*_rows(case, arguments.rounds), sep="\n", flush=True)


def _rows(case: Case, rounds: int) -> Iterator[str]:
    sides = [case.ours, *case.others.values()]
    for side in sides if case.warms_up else ():
        side()
    ours, *others = zip(*([side() for side in sides] for _ in range(rounds)), strict=True)
    if not others:
        yield f"| {case.name} | {summary(ours, f' {case.unit}')} | | |"
    for name, theirs in zip(case.others, others, strict=True):
        ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
        figures = f"{statistics.median(ours):.3g} {case.unit} | {name} {statistics.median(theirs):.3g}"
        yield f"| {case.name} | {figures} | **{statistics.median(ratios):.2f}** {_range(ratios, '.2f')} |"


def summary(values: Sequence[float], unit: str = "") -> str:
    return f"{statistics.median(values):.3g}{unit} {_range(values, '.3g')}"


def _range(values: Sequence[float], format: str) -> str:
    return f"({min(values):{format}}-{max(values):{format}})"
