"""Perplexity as llama-perplexity defines it, and the distance between two models' predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ternary.engine.loaded import LoadedModel
from ternary.errors import TernaryError
from ternary.evaluation.scores import check_fits, hidden_states, judge, map_logits
from ternary.sampling.checks import check_integer
from ternary.sampling.probabilities import log_softmax


@dataclass(frozen=True)
class Comparison:
    """Against another model, on the same positions."""

    perplexity: float  # the other model's
    kl_divergence: float  # the mean of KL(other || this), in nats
    top_agreement: float  # the share of positions with the same likeliest token


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    error: float  # its standard error
    tokens: int  # how many were scored
    windows: list[float]  # each window's own perplexity
    bits_per_byte: float
    against: Comparison | None = None


class _Window(NamedTuple):
    start: int
    first_scored: int  # within the window


def measure_perplexity(
    model: LoadedModel,
    text: str,
    size: int,
    chunks: int | None,
    stride: int | None,
    other: LoadedModel | None,
    progress: Callable[[int, int, float], None] | None,
) -> Perplexity:
    size = check_integer("n_ctx", size, 3)
    if not isinstance(text, str):
        raise TernaryError(f"the text must be a string, not {type(text).__name__}")
    models = [model] if other is None else [model, other]
    for each in models:
        check_fits(each.engine(), size)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    ids, tokenizer = model.ids(text), model.tokenizer
    if other and (other.config.vocabulary != model.config.vocabulary or other.ids(text) != ids):
        raise TernaryError(f"{other.file.path.name} has another vocabulary, so the two models cannot be compared")
    windows = _windows(len(ids), size, chunks, stride)
    states = [each.engine().model.new_state() for each in models]
    moments, values, scored_bytes, compared = np.zeros(3), [], 0, np.zeros(3)
    for start, first in windows:
        window = ids[start : start + size]
        if tokenizer.adds_bos and tokenizer.bos_id is not None:
            window[0] = tokenizer.bos_id
        pieces = [hidden_states(m.engine(), s, window[:-1], first - 1) for m, s in zip(models, states, strict=True)]
        losses: list[float] = []
        for hidden, *others in zip(*pieces, strict=True):
            targets = window[first + len(losses) :]
            if other is None:
                losses += [-logprob for logprob, _ in judge(model.engine(), hidden, targets)]
            else:
                rows = np.array(_compare(model, hidden, other, others[0], targets), np.float64)
                losses += rows[:, 0].tolist()
                compared += rows[:, 1:].sum(axis=0)
        moments += len(losses), sum(losses), sum(loss * loss for loss in losses)
        values.append(_exp(sum(losses) / len(losses)))
        scored_bytes += sum(len(tokenizer.spelling(token)) for token in window[first:])
        if progress:
            progress(len(values), len(windows), _exp(moments[1] / moments[0]))
    count, total, squares = moments.tolist()
    mean, (other_loss, divergence, agreement) = total / count, (compared / count).tolist()
    return Perplexity(
        perplexity=_exp(mean),
        error=_exp(mean) * math.sqrt(max(squares / count - mean * mean, 0) / max(count - 1, 1)),
        tokens=int(count),
        windows=values,
        bits_per_byte=total / math.log(2) / max(scored_bytes, 1),
        against=Comparison(_exp(other_loss), divergence, agreement) if other else None,
    )


def _windows(tokens: int, size: int, chunks: int | None, stride: int | None) -> list[_Window]:
    """Whole windows, scored from their middle on; or sliding ones, each scored where it passes the one before."""
    if chunks not in (None, -1):
        check_integer("chunks", chunks, 1)
    if stride is not None:
        stride = check_integer("stride", stride, 1)
        if stride >= size:
            raise TernaryError(f"the stride must be less than the window of {size} tokens, not {stride}")
    if tokens < size:
        raise TernaryError(f"the text has {tokens} tokens, but a window needs {size}: give more text or a smaller -c")
    starts = range(0, tokens - size + 1, stride or size)[: None if chunks == -1 else chunks]
    return [_Window(start, size // 2 + 1 if stride is None else size - stride if start else 1) for start in starts]


def _compare(
    model: LoadedModel, hidden: np.ndarray, other: LoadedModel, other_hidden: np.ndarray, targets: list[int]
) -> list[tuple[float, float, float, float]]:
    """For each position: this model's loss, the other's, their divergence, and whether their top tokens agree."""
    reference = map_logits(other.engine(), other_hidden, lambda _, logits: log_softmax(logits))

    def figures(row: int, logits: np.ndarray) -> tuple[float, float, float, float]:
        own, theirs = log_softmax(logits), reference[row]
        divergence = (np.exp(theirs) * (theirs - own)).sum()
        return -own[targets[row]], -theirs[targets[row]], divergence, own.argmax() == theirs.argmax()

    return map_logits(model.engine(), hidden, figures)


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # a nonsensical model must not overflow
