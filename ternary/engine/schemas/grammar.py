"""Following a schema, through llguidance: which tokens may come next."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import numpy as np

from ternary.engine.schemas.bounds import Bounds
from ternary.engine.schemas.reading import Schema, schema_text
from ternary.engine.schemas.validation import misfit
from ternary.errors import ModelError, TernaryError
from ternary.sampling import Piece
from ternary.tokenizer import Tokenizer

# Bounded, because a weak model would otherwise write blank space until the context ends.
_WHITESPACE = r"[ ]?|\n[ \t]{0,20}"
_CAUSE_CHARACTERS = 300


class _Vocabulary:
    """A tokenizer as llguidance wants it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_ids:
            raise TernaryError("JSON schemas need an end-of-text token, which this model lacks")
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), None
        pieces = [tokenizer.piece(token) for token in range(len(tokenizer))]
        self.special_token_ids = [
            token for token, piece in enumerate(pieces) if not piece or token in tokenizer.stop_ids
        ]
        self.tokens = [piece or b"<%d>" % token for token, piece in enumerate(pieces)]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # llguidance probes with bytes to learn which kind is wanted
            raise TypeError("text is expected")
        return self._tokenizer.encode_continuation(text)


class JsonGrammars:
    """Built once for a model, as indexing a vocabulary takes a while."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._stop_ids, self._vocabulary = sorted(tokenizer.stop_ids), vocabulary
        self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer)))
        self._last: tuple[str, Schema, llguidance.LLMatcher] | None = None  # a batch shares one schema

    def constraint(self, schema: Mapping[str, Any] | str | type) -> "JsonConstraint":
        try:
            text, last = schema_text(schema), self._last
            if last is None or last[0] != text:
                self._last = last = (text, *self._compile(text))
        except RecursionError:
            raise TernaryError("the JSON schema cannot be used: it is nested too deeply") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise TernaryError(f"the JSON schema cannot be used: {_cause(str(error))}") from None
        return JsonConstraint(last[1], last[2], self._stop_ids, self._vocabulary)

    def _compile(self, text: str) -> tuple[Schema, llguidance.LLMatcher]:
        schema = Schema(text)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(
            schema.text, overrides={"whitespace_pattern": _WHITESPACE}
        )
        matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0)
        _check(matcher)
        return schema, matcher


class JsonConstraint:
    def __init__(self, schema: Schema, start: llguidance.LLMatcher, stop_ids: list[int], vocabulary: int) -> None:
        self._schema, self._start, self._stop_ids, self._vocabulary = schema, start, stop_ids, vocabulary
        self._matcher: llguidance.LLMatcher | None = None  # copied only once it runs, as a batch may be long

    def allowed(self) -> np.ndarray:
        self._matcher = matcher = self._matcher or self._start.deep_copy()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _check(matcher)
        mask = np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool)
        mask[self._stop_ids] = matcher.is_accepting()
        return mask

    def push(self, token: int) -> None:
        assert self._matcher
        self._matcher.consume_token(token)
        _check(self._matcher)

    def restart(self, tokens: Sequence[int]) -> None:
        """Go back to where only `tokens` had been pushed."""
        self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(list(tokens))
        _check(self._matcher)

    def bounds(self, piece: Piece) -> Bounds:
        return Bounds(self._schema, piece)

    def validate(self, reply: str) -> None:
        self._matcher = None
        if reason := misfit(self._schema, reply):
            raise ModelError(f"the reply does not fit the JSON schema: {_cause(reason)}")


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise TernaryError(f"the JSON schema cannot be followed: {_cause(matcher.get_error())}")


def _cause(message: str) -> str:
    """One line. The reason may come first or last, around a long quotation, and a dump of state may follow."""
    line = " ".join(re.split(r"^(?:<state>|<backtrace>|Stack backtrace)", message, flags=re.MULTILINE)[0].split())
    half = _CAUSE_CHARACTERS // 2
    return line if len(line) <= _CAUSE_CHARACTERS else f"{line[:half]} ... {line[-half:]}"
