"""Draw docs/speed.png from the tables in docs/performance.md, so that the two cannot differ.

python -m benchmarks.chart
"""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_DOCS = Path(__file__).parent.parent / "docs"
_LABEL = "Speed relative to the peer, on two cores of a Zen 3, or with AVX-512 a Zen 5"
_ROW = re.compile(r"^\| (.+?) \| .+? tokens/s \| (\S+\.cpp.*?) \S+ \| \*\*([\d.]+)\*\* \((.+)-(.+)\)", re.MULTILINE)


def main() -> None:
    page = (_DOCS / "performance.md").read_text("utf-8")
    sections = re.findall(r"^## ([^\n]+)$(.*?)(?=^## )", page, re.MULTILINE | re.DOTALL)
    rows = [(f"{family}: {case}", *rest) for family, text in sections for case, *rest in _ROW.findall(text)]
    cases, peers, *figures = zip(*reversed(rows), strict=True)
    ratios, lows, highs = np.array(figures, float)
    figure = Figure(figsize=(10, 0.28 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), ratios, xerr=[ratios - lows, highs - ratios], tick_label=cases, color="#2a7ab0")
    labels = [f"{ratio:.2f}× {peer}" for ratio, peer in zip(ratios, peers, strict=True)]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel=_LABEL, xlim=(0, 1.3 * highs.max()))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
