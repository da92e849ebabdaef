"""Check that the screened head gives the whole head's top tokens and logits, on trained models and real text.

python -m benchmarks.screening TEXT MODEL.gguf...
"""

import argparse
from pathlib import Path

import numpy as np

from ternary import LLM
from ternary.evaluation.scores import hidden_states
from ternary.model.head import Head
from ternary.model.weights import loading
from ternary.model.weights.screen import STANDARD_ERRORS

_WINDOW = 256
_NONE = np.empty(0, np.int64)


def check(head: Head, hidden: np.ndarray, margins: np.ndarray, k: int) -> list[tuple[bool, int, bool, float]]:
    """For each position: a mismatch, rows rescored, a fall back to the whole head, and the worst underestimate."""
    head.take(hidden)
    exact, figures = [head.logits(row).copy() for row in range(len(hidden))], []
    head.take(hidden)
    for row, logits in enumerate(exact):
        before = head.rescored
        found = head._screened(row, k, _NONE, None)
        bounds, offset = head._upper_bounds(row)
        margin = margins * np.linalg.norm(head._rotated[row])
        errors = (logits - (bounds + offset - margin)) / margin * STANDARD_ERRORS
        best = np.flatnonzero(logits >= np.partition(logits, -k)[-k])
        same = found is None or (np.isin(best, found.ids).all() and np.array_equal(found.values, logits[found.ids]))
        figures.append((not same, head.rescored - before, found is None, errors[best].max()))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--positions", type=int, default=10240)
    parser.add_argument("--top-k", type=int, default=40)
    arguments = parser.parse_args()
    loading.SCREEN_FROM_BYTES = 0  # the tiny models' heads are too small to be screened otherwise
    print("| Model | Positions | Mismatches | Rows rescored | Fell back | Worst error |\n|---|---|---|---|---|---|")
    for path in arguments.models:
        with LLM(path) as llm:
            engine, margins = llm.loaded.engine(), llm.loaded.weights.screen.errors
            ids, figures = llm.tokenize(arguments.text.read_text("utf-8"))[: arguments.positions], []
            for start in range(0, len(ids), _WINDOW):
                for hidden in hidden_states(engine, engine.model.new_state(), ids[start : start + _WINDOW], 0):
                    figures += check(engine.head, hidden, margins, arguments.top_k)
            wrong, rescored, fell_back, errors = np.array(figures).T
            print(
                f"| {path.stem} | {len(figures):,} | {wrong.sum():.0f} | {rescored.mean():.0f} of {llm.n_vocab:,} "
                f"| {fell_back.mean():.1%} | {errors.max():.1f} |"
            )


if __name__ == "__main__":
    main()
