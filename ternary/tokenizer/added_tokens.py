"""Finding the tokens that are matched whole, by the rules of Hugging Face's `tokenizers`."""

import re
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from itertools import groupby

from ternary.tokenizer.normalizer import Normalizer
from ternary.tokenizer.vocabulary import TokenType, Vocabulary

Part = str | int  # plain text, or a token

# Unicode's White_Space, which is narrower than Python's.
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_BLANK = re.compile(f"[{_WHITESPACE}]*")
_TRIE_DEPTH = 8


class AddedTokens:
    """Some are looked for in the text as it is given, and the `normalized` ones in what is left, once normalized."""

    def __init__(self, vocabulary: Vocabulary, normalizer: Normalizer) -> None:
        tokens = vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        texts = {token: vocabulary.text(token) for token in tokens}
        normalized = vocabulary.token_ids("normalized_token_ids")
        strips = vocabulary.token_ids("lstrip_token_ids"), vocabulary.token_ids("rstrip_token_ids")
        self._normalize = normalizer.normalize
        self._first = _Search({texts[token]: token for token in tokens if token not in normalized}, *strips)
        self._second = _Search(
            {self._normalize(texts[token]): token for token in tokens if token in normalized}, *strips
        )

    def split(self, text: str, as_text: Container[int]) -> Iterator[Part]:
        for part in self._first.split(text, as_text):
            yield from [part] if isinstance(part, int) else self._second.split(self._normalize(part), as_text)


class _Search:
    """The leftmost token wins, and of those that start there, the longest."""

    def __init__(self, ids: dict[str, int], lstrip: Container[int], rstrip: Container[int]) -> None:
        self._ids = {text: token for text, token in ids.items() if text}
        self._initials = {text[0] for text in self._ids}
        self._lstrip, self._rstrip = lstrip, rstrip

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Compiled on first use, since most prompts do not even hold the first character of a token."""
        return re.compile(_trie(sorted(self._ids), _TRIE_DEPTH))

    def split(self, text: str, as_text: Container[int]) -> Iterator[Part]:
        done = blank_to = 0
        for match in self._pattern.finditer(text) if any(initial in text for initial in self._initials) else ():
            token = self._ids[match[0]]
            if token in as_text:
                continue
            before, done = text[done : match.start()], match.end()
            if before := before.rstrip(_WHITESPACE) if token in self._lstrip else before:
                yield before
            yield token
            if token in self._rstrip:
                blank = _BLANK.match(text, max(done, blank_to))  # each run is read once, whatever tokens it holds
                done = blank_to = blank.end() if blank else done
        if text[done:]:
            yield text[done:]


def _trie(texts: list[str], depth: int) -> str:
    """A pattern for the longest of some sorted strings, which does not try each of thousands in turn."""
    if len(texts) == 1 or not depth:
        return _any_of(map(re.escape, reversed(texts)))
    first, last = texts[0], texts[-1]  # what these share, all between them share
    prefix = next((first[:at] for at, letter in enumerate(first) if letter != last[at]), first)
    branches = groupby((text[len(prefix) :] for text in texts), key=lambda rest: rest[:1])
    return re.escape(prefix) + _any_of(reversed([_trie(list(rests), depth - 1) for _, rests in branches]))


def _any_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"
