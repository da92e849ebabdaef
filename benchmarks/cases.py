"""One comparison: both sides in alternation, and the median of their ratios."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

Measure = Callable[[], float]


class Case(NamedTuple):
    name: str
    ours: Measure
    others: dict[str, Measure]  # the ratio is to the best of them
    target: float
    unit: str = "tokens/s"  # in any other unit less is better, and the target is a ceiling
    warms_up: bool = False
    more_rounds: int = 1  # a factor


TABLE_HEADER = "| Case | ternary | Against | Median ratio (range) | Target |\n|---|---|---|---|---|"


def measure(case: Case, rounds: int) -> dict:
    best = max if case.unit == "tokens/s" else min
    if case.warms_up:
        for side in (case.ours, *case.others.values()):
            side()  # so that files are in memory, kernels compiled and weights repacked
    rounds *= case.more_rounds
    samples = [(case.ours(), {name: other() for name, other in case.others.items()}) for _ in range(rounds)]
    others = {name: statistics.median(theirs[name] for _, theirs in samples) for name in case.others}
    against = best(others, key=others.__getitem__)
    ratios = [ours / theirs[against] for ours, theirs in samples]
    ratio = statistics.median(ratios)
    return {
        "case": case.name,
        "unit": case.unit,
        "ours": statistics.median(ours for ours, _ in samples),
        "others": others,
        "against": against,
        "ratios": ratios,
        "ratio": ratio,
        "target": case.target,
        "met": best(ratio, case.target) == ratio,
    }


def table_row(result: dict) -> str:
    sign = "≥" if result["unit"] == "tokens/s" else "≤"
    others = "; ".join(f"{name} {value:.4g}" for name, value in result["others"].items())
    ratio = f"**{result['ratio']:.2f}** ({min(result['ratios']):.2f}-{max(result['ratios']):.2f})"
    target = f"{sign} {result['target']}{'' if result['met'] else ', not met'}"
    return f"| {result['case']} | {result['ours']:.4g} {result['unit']} | {others} | {ratio} | {target} |"
