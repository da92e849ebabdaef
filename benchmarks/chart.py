"""Draw docs/speed.png from the tables of one CPU in docs/performance.md, so that the two cannot differ.

python -m benchmarks.chart
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

_DOCS = Path(__file__).parent.parent / "docs"
_CPU = "Zen 1"
_ROW = re.compile(r"^\| (.+?) \| .+? \| (\S+\.cpp) \S+ \| \*\*([\d.]+)\*\*", re.MULTILINE)


def main() -> None:
    page = (_DOCS / "performance.md").read_text("utf-8")
    sections = re.findall(rf"^## ([^\n]+), on the {_CPU}$(.*?)(?=^## )", page, re.MULTILINE | re.DOTALL)
    rows = [(f"{family} {case}", peer, ratio) for family, text in sections for case, peer, ratio in _ROW.findall(text)]
    cases, peers, ratios = zip(*reversed(rows), strict=True)
    figure = Figure(figsize=(9, 0.32 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), list(map(float, ratios)), tick_label=cases, color="#2a7ab0")
    axes.bar_label(bars, [f"{ratio}× {peer}" for ratio, peer in zip(ratios, peers, strict=True)], padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel=f"Speed relative to the peer, on two {_CPU} cores", xlim=(0, 1.3 * max(map(float, ratios))))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
