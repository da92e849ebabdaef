"""Passages that keep coming back, with or without other text between. They are compared as words."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from ternary.loops.record import Loop
from ternary.sampling import Piece

SENTENCE_WORDS, SENTENCE_COPIES = 12, 3
PARAGRAPH_WORDS = 48  # of which a second copy is enough
LONGEST_WORD = 64
# Chinese and Japanese have no spaces, so two of their characters (first byte E3 to E9) count as a word.
WORD = re.compile(rb"(?:[\xe3-\xe9][\x80-\xbf]{0,2}){1,2}|[a-z0-9\x80-\xe2\xea-\xff]{1,%d}" % LONGEST_WORD)


class Passages:
    """Repetition that the prompt holds as often does not count."""

    def __init__(self, prompt: Sequence[int], piece: Piece) -> None:
        self._prompt, self._piece = prompt, piece
        self._count = 0
        self._words: list[bytes] = []
        self._tokens: list[int] = []  # where each word starts
        self._unfinished, self._unfinished_token = b"", 0
        self._copies: defaultdict[bytes, list[int]] = defaultdict(list)  # where they start; none overlap
        self._echo = 0  # how many of the latest words each ended a sentence's second copy

    def push(self, token: int) -> Loop | None:
        text, loop = self._unfinished + self._piece(token).lower(), None
        carried, self._unfinished = len(self._unfinished), b""
        for word in WORD.finditer(text):
            start = self._unfinished_token if word.start() < carried else self._count
            if word.end() == len(text):
                self._unfinished, self._unfinished_token = word[0], start
            else:
                loop = self._add(word[0], start) or loop
        self._count += 1
        return loop

    def _add(self, word: bytes, token: int) -> Loop | None:
        self._words.append(word)
        self._tokens.append(token)
        start = len(self._words) - SENTENCE_WORDS
        if start < 0:
            return None
        sentence = b" ".join(self._words[start:])
        copies = self._copies[sentence]
        if copies and start - copies[-1] < SENTENCE_WORDS:
            return None
        copies.append(start)
        self._echo = self._echo + 1 if len(copies) > 1 else 0
        is_paragraph = self._echo > PARAGRAPH_WORDS - SENTENCE_WORDS
        if (len(copies) < SENTENCE_COPIES and not is_paragraph) or self._prompt_words.count(sentence) >= len(copies):
            return None
        back = min(self._echo - 1, copies[0]) if len(copies) < SENTENCE_COPIES else 0
        first, second = (self._tokens[copy - back] for copy in copies[:2])
        return Loop(first, max(second - first, 1), len(copies))

    @cached_property
    def _prompt_words(self) -> bytes:
        return b" ".join(WORD.findall(b"".join(map(self._piece, self._prompt)).lower()))
