"""Log-probabilities in OpenAI's two shapes. Long arrays are iterators, made as they are sent."""

import codecs
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from ternary.engine.generation import token_logprob
from ternary.engine.loaded import LoadedModel
from ternary.engine.results import TokenLogprob
from ternary.engine.thread import Engine
from ternary.evaluation.scores import hidden_states, map_logits
from ternary.sampling.probabilities import log_softmax
from ternary.server.fields import Fields


def score_prompt(alternatives: int, engine: Engine, ids: list[int]) -> list[TokenLogprob]:
    """For each token but the first, which nothing predicts."""
    scored: list[TokenLogprob] = []

    def score(row: int, logits: np.ndarray) -> TokenLogprob:
        return token_logprob(ids[1 + len(scored) + row], log_softmax(logits), alternatives)

    for hidden in hidden_states(engine, engine.model.new_state(), ids[:-1], 0):
        scored.extend(map_logits(engine, hidden, score))
    return scored


class TextOffsets:
    """Where each token stands in the prompt followed by the reply: at the character that holds its first byte."""

    def __init__(self, start: int) -> None:
        self._characters, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, piece: bytes) -> int:
        self._characters += len(self._decoder.decode(piece[:1]))
        unfinished, _ = self._decoder.getstate()
        offset = self._characters - 1 if piece and not unfinished else self._characters
        self._characters += len(self._decoder.decode(piece[1:]))
        return offset


class Logprobs:
    """Describes the tokens of one reply."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._spellings: dict[int, bytes] = {}

    def of_chat(self, entries: list[TokenLogprob]) -> Fields:
        def described(token: int, logprob: float) -> Fields:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        return {
            "content": (
                {**described(entry.token, entry.logprob), "top_logprobs": [described(*pair) for pair in entry.top]}
                for entry in entries
            )
        }

    def of_text(self, entries: list[TokenLogprob], offsets: TextOffsets) -> dict[str, Iterator[object]]:
        return self._columns(entries, (offsets.add(self._piece(entry.token)) for entry in entries))

    def of_prompt(self, text: str, ids: list[int], scored: list[TokenLogprob]) -> dict[str, Iterator[object]]:
        first: Fields = {
            "tokens": [self._name(ids[0])],
            "token_logprobs": [None],
            "top_logprobs": [None],
            "text_offset": [],
        }
        return joined(first, self._columns(scored, map(TextOffsets(0).add, self._cut(text.encode(), ids))))

    def _columns(self, entries: list[TokenLogprob], offsets: Iterator[int]) -> dict[str, Iterator[object]]:
        return {
            "tokens": (self._name(entry.token) for entry in entries),
            "token_logprobs": (entry.logprob for entry in entries),
            "top_logprobs": map(self._alternatives, entries),
            "text_offset": offsets,
        }

    def _cut(self, text: bytes, ids: Sequence[int]) -> Iterator[bytes]:
        """Each token's part of a prompt, which may spell control tokens, but has no added BOS or dummy space."""
        start = 0
        for token in ids:
            readings = (self._bytes(token), self._bytes(token).removeprefix(b" "))
            size = len(next((each for each in readings if text.startswith(each, start)), self._piece(token)))
            yield text[start : start + size]
            start += size

    def _alternatives(self, entry: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the sampled one. Of two with one name, the sampled or else the likelier stands."""
        named: dict[str, float] = {}
        for token, logprob in entry.top:
            named.setdefault(self._name(token), logprob)
        return named | {self._name(entry.token): entry.logprob}

    def _piece(self, token: int) -> bytes:
        return self._model.tokenizer.piece(token) if token < len(self._model.tokenizer) else b""

    def _bytes(self, token: int) -> bytes:
        if token not in self._spellings:
            tokenizer = self._model.tokenizer
            self._spellings[token] = tokenizer.spelling(token) if token < len(tokenizer) else b""
        return self._spellings[token]

    def _name(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")


def joined(
    first: Mapping[str, Iterable[object]], second: Mapping[str, Iterable[object]]
) -> dict[str, Iterator[object]]:
    return {name: chain(column, second[name]) for name, column in first.items()}
