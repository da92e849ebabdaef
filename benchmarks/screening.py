"""Check that the screened head gives the whole head's top tokens and logits, on trained models and real text.

    python -m benchmarks.screening MODEL.gguf... --text PROSE --text CODE --text OTHER_LANGUAGES

Windows of 256 tokens take turns among the texts, so the screen's centre mostly comes from another kind of text.
"""

import argparse
from pathlib import Path

import numpy as np

from ternary import LLM
from ternary.evaluation.scores import hidden_states
from ternary.model.weights import loading
from ternary.model.weights.screen import STANDARD_ERRORS

_WINDOW, _BATCH = 256, 16
_NONE = np.empty(0, np.int64)
_HEADER = """| Model | Positions | Mismatches | Past the first stage | Rescored | Fell back | Worst error |
|---|---|---|---|---|---|---|"""


def states_of(llm: LLM, texts: list[Path], positions: int) -> np.ndarray:
    engine, ids = llm.loaded.engine(), [llm.tokenize(text.read_text("utf-8")) for text in texts]
    windows = [ids[n % len(ids)][n // len(ids) * _WINDOW :][:_WINDOW] for n in range(positions // _WINDOW)]
    return np.concatenate([*hidden_states(engine, engine.model.new_state(), window, 0) for window in windows])


def check(llm: LLM, hidden: np.ndarray, k: int) -> list[tuple[float, ...]]:
    """For each position: a mismatch, rows past the first stage and the last, a fall back, the worst underestimate."""
    head, stages, figures = llm.loaded.engine().head, llm.loaded.weights.screen.stages, []
    screener = head.screener
    head.take(hidden)
    exact = [head.logits(row).copy() for row in range(len(hidden))]
    head.estimate(screener)
    llm.loaded.engine().pool.finish()
    for row, logits in enumerate(exact):
        level, query = np.partition(logits, -k)[-k], screener._queries[row]
        variances = stages[0].variances * query.rest_squared + stages[-1].variances * query.share**2
        estimates = screener._estimates[row] + screener._centre_logits * query.share + query.offset
        margins, best = np.sqrt(variances[: len(logits)]), np.flatnonzero(logits >= level)
        before = head.rescored
        found = head.screened(row, k, _NONE, None)
        same = found is None or (np.isin(best, found[0]).all() and np.array_equal(found[1], logits[found[0]]))
        worst = ((logits - estimates) / margins)[best].max() * STANDARD_ERRORS
        figures.append((not same, (estimates + margins >= level).mean(), head.rescored - before, found is None, worst))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, action="append", required=True)
    parser.add_argument("--positions", type=int, default=10240)
    parser.add_argument("--top-k", type=int, default=40)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--keep", type=Path, help="a folder for the hidden states, which take most of the time")
    arguments = parser.parse_args()
    loading.SCREEN_FROM_BYTES = loading.SCREEN_FROM_TILES = 0  # the tiny models' heads are too small otherwise
    print(_HEADER)
    for path in arguments.models:
        with LLM(path, arguments.threads) as llm:
            kept = arguments.keep and arguments.keep / f"{path.stem}.npy"
            hidden = np.load(kept) if kept and kept.exists() else states_of(llm, arguments.text, arguments.positions)
            if kept:
                np.save(kept, hidden)
            batches = np.array_split(hidden, len(hidden) // _BATCH)
            figures = [*check(llm, batch, arguments.top_k) for batch in batches]
            wrong, survivors, rescored, fell_back, errors = np.array(figures).T
            print(
                f"| {path.stem} | {len(figures):,} | {wrong.sum():.0f} | {survivors.mean():.1%} "
                f"| {rescored.mean():.0f} of {llm.n_vocab:,} | {fell_back.mean():.1%} | {errors.max():.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
