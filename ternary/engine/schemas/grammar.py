"""Following a grammar, through llguidance: which tokens may come next."""

import contextlib
import json
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher, LLParserLimits

from ternary.engine.schemas import gbnf
from ternary.engine.schemas.bounds import Bounds
from ternary.engine.schemas.reading import MAX_PATTERN_CHARACTERS, Schema, check_limit, schema_text
from ternary.engine.schemas.validation import misfit
from ternary.errors import ModelError, TernaryError
from ternary.loops.stop import Vouched
from ternary.sampling import Piece
from ternary.tokenizer import Tokenizer

# Bounded, because a weak model would otherwise write blank space until the context ends.
WHITESPACE = r"[ ]?|\n[ \t]{0,20}"
_CAUSE_CHARACTERS = 300
_REMEMBERED = 4  # grammars; a batch shares its own, and so do an agent's steps
_COUNT = re.compile(r"\{\s*\d")


class _Vocabulary:
    """A tokenizer as llguidance wants it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_ids:
            raise TernaryError("schemas, grammars and tools need an end-of-text token, which this model lacks")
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
        parts = self._tokenizer.split(text, special=False)  # one by one, so that none gets a dummy space
        return [*self._tokenizer.encode_parts([part], None, continues=True) for part in parts]


@dataclass(frozen=True)
class Grammar:
    what: str  # for errors
    start: LLMatcher
    tokens: llguidance.LLTokenizer
    stop_ids: list[int]
    vocabulary: int
    schema: Schema | None = None
    counts: bool = False  # whether it may demand or bound a repetition, where there is no schema to ask

    def follow(self) -> Constraint:
        return Constraint(self)

    def validate(self, reply: str) -> None:
        if self.schema and (reason := misfit(self.schema, reply)):
            raise ModelError(f"the reply does not fit the JSON schema: {cause(reason)}")

    def vouching(self, piece: Piece, begun: bytes) -> Vouched:
        """For one reply: which of its repetitions are not loops."""
        if self.schema:
            return Bounds(self.schema, piece, begun).vouched
        return lambda tokens, start: len(tokens) * self.counts


class Grammars:
    """Built once for a model, as indexing a vocabulary takes a while."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._stop_ids, self._vocabulary = sorted(tokenizer.stop_ids), vocabulary
        self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer)))
        self._latest: dict[Hashable, Any] = {}

    def json_schema(self, schema: Any) -> Grammar:
        def compiled() -> Grammar:
            read = Schema(text)
            source = LLMatcher.grammar_from_json_schema(read.text, overrides={"whitespace_pattern": WHITESPACE})
            return replace(self._grammar(what, source), schema=read)

        with refusals(what := "the JSON schema"):
            text = schema_text(schema)
            return self.remembered((what, text), compiled)

    def regex(self, pattern: str) -> Grammar:
        with refusals(what := "the regex"):
            check_limit(len(pattern), MAX_PATTERN_CHARACTERS, "characters")
            grammar = self.remembered((what, pattern), lambda: self.lark(what, f"start: {lark_regex(pattern)}"))
        return replace(grammar, counts=bool(_COUNT.search(pattern)))

    def gbnf(self, text: str) -> Grammar:
        with refusals(what := "the grammar"):
            grammar = self.remembered((what, text), lambda: self.lark(what, gbnf.lark_of(text)))
        return replace(grammar, counts=bool(_COUNT.search(text)))

    def lark(self, what: str, source: str, limits: LLParserLimits | None = None) -> Grammar:
        return self._grammar(what, LLMatcher.grammar_from_lark(source), limits)

    def remembered[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads may race, so the table is replaced rather than changed."""
        latest = dict(self._latest)
        latest[key] = found = latest.pop(key) if key in latest else make()
        self._latest = dict(list(latest.items())[-_REMEMBERED:])
        return found

    def _grammar(self, what: str, source: str, limits: LLParserLimits | None = None) -> Grammar:
        matcher = LLMatcher(self._tokens, source, log_level=0, limits=limits)
        _check(what, matcher)
        return Grammar(what, matcher, self._tokens, self._stop_ids, self._vocabulary)


class Constraint:
    """A place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self._copy: LLMatcher | None = None  # made only once it runs, as a batch may be long

    @property
    def _matcher(self) -> LLMatcher:
        self._copy = self._copy or self.grammar.start.deep_copy()
        return self._copy

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self.grammar.what, self._matcher)
        mask = np.unpackbits(bits, count=self.grammar.vocabulary, bitorder="little").view(bool)
        mask[self.grammar.stop_ids] = self.may_end
        return mask

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self.grammar.what, self._matcher)

    def accepts(self, written: int | bytes) -> bool:
        """Goes past a token or a text that was written with no regard to this grammar. After False it is spent."""
        tokens = [written] if isinstance(written, int) else self.grammar.tokens.tokenize_bytes(written)
        return self._matcher.try_consume_tokens(tokens) == len(tokens)


@contextlib.contextmanager
def refusals(what: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise TernaryError(f"{what} cannot be used: it is nested too deeply") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise TernaryError(f"{what} cannot be used: {cause(str(error))}") from None


def lark_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def lark_regex(pattern: str) -> str:
    """`\\d` and `\\w` are ASCII, as in a schema's patterns."""
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def _check(what: str, matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise TernaryError(f"{what} cannot be followed: {cause(matcher.get_error())}")


def cause(message: str) -> str:
    """One line. The reason may come first or last, around a long quotation, and a dump of state may follow."""
    line = " ".join(re.split(r"^(?:<state>|<backtrace>|Stack backtrace)", message, flags=re.MULTILINE)[0].split())
    half = _CAUSE_CHARACTERS // 2
    return line if len(line) <= _CAUSE_CHARACTERS else f"{line[:half]} ... {line[-half:]}"
