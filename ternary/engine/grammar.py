"""JSON schemas, through llguidance: which tokens may come next."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ternary.errors import TernaryError
from ternary.tokenizer import Tokenizer

try:
    import llguidance
except ImportError:
    raise TernaryError("JSON schemas need llguidance: install the `json` extra of ternary-llm") from None

# Bounded, because a weak model would otherwise write blank space until the context ends.
_WHITESPACE = r"[ ]?|\n[ \t]{0,20}"
_LARGEST_EXACT = 2**53


def _exact(node: dict[str, Any]) -> dict[str, Any]:
    """llguidance holds numbers as floats. Bounds that a float would round are narrowed, and such constants refused."""
    for keyword, value in node.items():
        if (
            keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
            and type(value) is int
            and abs(value) > _LARGEST_EXACT
        ):
            if (value > 0) == keyword.lower().endswith("minimum"):
                raise ValueError(f"its {keyword} {value} is beyond 2**53, where integers would be rounded")
            node[keyword] = _LARGEST_EXACT if value > 0 else -_LARGEST_EXACT
        elif keyword in ("const", "enum"):
            json.loads(json.dumps(value), parse_int=_refuse_if_inexact)
    return node


def _refuse_if_inexact(digits: str) -> None:
    if abs(int(digits)) > _LARGEST_EXACT:
        raise ValueError(f"its constant {digits} is beyond 2**53, where integers would be rounded; use a string")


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

    def constraint(self, schema: Mapping[str, Any] | str) -> "JsonConstraint":
        try:
            parsed = json.loads(schema if isinstance(schema, str) else json.dumps(dict(schema)), object_hook=_exact)
            if not isinstance(parsed, dict):
                raise TypeError("it is not a JSON object")
            parsed.pop("x-guidance", None)  # it could turn checks off
            grammar = llguidance.LLMatcher.grammar_from_json_schema(
                json.dumps(parsed, allow_nan=False), overrides={"whitespace_pattern": _WHITESPACE}
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise TernaryError(f"the JSON schema cannot be used: {error}") from None
        return JsonConstraint(
            llguidance.LLMatcher(self._tokens, grammar, log_level=0), self._stop_ids, self._vocabulary
        )


class JsonConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, stop_ids: list[int], vocabulary: int) -> None:
        self._matcher, self._stop_ids, self._vocabulary = matcher, stop_ids, vocabulary
        self._check()

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool)
        mask[self._stop_ids] = self._matcher.is_accepting()
        return mask

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().splitlines()[0]
            raise TernaryError(f"the JSON schema cannot be followed: {cause[:300]}")
