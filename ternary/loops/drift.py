"""Drift: text that keeps to no period, yet has stopped saying anything new. Only `stop` looks for it.

A long list that is right brings new words, new numbers or new sentences, or counts towards a number in the prompt.
"""

import re
from collections import Counter, deque
from collections.abc import Sequence
from functools import cached_property

from ternary.loops.counters import NUMBER, Counters
from ternary.loops.near import CHECK_EVERY, phrases
from ternary.loops.record import Loop
from ternary.sampling import Piece

WINDOW = 320  # tokens without a new word or number
# A rut is a window of prose in which few words are distinct. So many new words in it are no news.
MOST_DISTINCT_IN_RUT, MOST_STRAYS = 0.125, 2
PHRASE, FEWEST_COPIES, PHRASE_REACH = 8, 3, 640  # in words: a phrase with fewer copies in that reach is rare
MOST_RARE_PHRASES = 0.5
MOST_SINGLE_SENTENCES, FEWEST_SENTENCES = 0.5, 4
SENTENCE_REACH = 16384  # bytes
# Code, tables and JSON have a mark after every word or two.
FEWEST_WORDS_PER_MARK, FEWEST_WORDS_PER_NUMBER, LONGEST_MEAN_WORD = 2.5, 1.8, 24

COUNTER = b"#"
# Chinese and Japanese have no spaces, so each of their characters (first byte E3 to E9) counts as a word.
WORD = re.compile(rb"[a-z\x80-\xe2\xea-\xff]{1,64}|\d{1,18}|[\xe3-\xe9][\x80-\xbf]{0,2}")
MARK = re.compile(rb"[a-z\x80-\xff] *[^a-z0-9 '\x80-\xff]")  # the first after a word
SENTENCE_END = re.compile(rb"[.!?\n]|\xe3\x80\x82")
DATA_MARK = re.compile(rb"[^a-z ,.'\x80-\xff]")  # rows of data have line ends, digits, brackets or quotes
DIGITS = b"0123456789"


class Drift:
    """Reads the text as words, a few tokens at a time. All the values of a counter are one word."""

    def __init__(self, prompt: Sequence[int], piece: Piece) -> None:
        self.loop: Loop | None = None  # as of the latest look
        self._prompt, self._piece = prompt, piece
        self._counters = Counters(lambda: self._prompt_text)
        self._text, self._read = bytearray(), 0
        self._words: list[bytes] = []
        self._vocabulary = {COUNTER}
        self._starts = deque[tuple[int, int]](maxlen=WINDOW // CHECK_EVERY)  # of each look's bytes and words
        self._arrivals = deque[int](maxlen=MOST_STRAYS + 1)  # of the latest new words
        self._last_news, self._last_step = 0, -WINDOW
        self.is_heading_somewhere = False

    def update(self, tokens: list[int]) -> None:
        """Takes in the last CHECK_EVERY of `tokens`."""
        length = len(tokens)
        self._starts.append((self._read, len(self._words)))
        words = self._take_words(tokens[-CHECK_EVERY:])
        for at, word in enumerate(words):
            if word.isdigit():
                is_recent = self._counters.is_recent(number := int(word))
                if self._counters.push(number):
                    words[at], self._last_step = COUNTER, length
                elif not is_recent:
                    self._last_news = length
        self._words += words
        if not self._vocabulary.issuperset(words):
            new = set(words) - self._vocabulary
            self._vocabulary |= new
            self._arrivals += [length] * len(new)
            if not self._are_strays(new, length):
                self._last_news = length
        is_counting = length - self._last_step < WINDOW
        self.is_heading_somewhere = is_counting and self._counters.is_heading_somewhere()
        if length - self._last_news < WINDOW or self.is_heading_somewhere:
            self.loop = None
        elif not (self.loop and self._is_rut()):
            self.loop = (self.loop or self._describe(length)) if self._is_stale(is_counting) else None

    def is_run_on(self) -> bool:
        """Whether the text has sunk to a handful of words, with at most commas and full stops between them."""
        text, words = self._window()
        return _are_few(words) and not DATA_MARK.search(text)

    def _are_strays(self, new: set[bytes], length: int) -> bool:
        """A model that has sunk to a handful of words still drops in another now and then."""
        is_rare = len(self._arrivals) > MOST_STRAYS and length - self._arrivals[0] >= WINDOW
        return is_rare and self._is_rut() and not any(word in self._prompt_text for word in new)

    def _is_rut(self) -> bool:
        text, words = self._window()
        return _are_few(words) and _is_prose(text, words)

    def _window(self) -> tuple[bytes, list[bytes]]:
        first_byte, first_word = self._starts[0]
        return bytes(self._text[first_byte : self._read]), self._words[first_word:]

    def _take_words(self, tokens: list[int]) -> list[bytes]:
        self._text += b"".join(map(self._piece, tokens)).lower()
        text = bytes(self._text[self._read :])
        words = WORD.findall(text)
        unfinished = words.pop() if words and text.endswith(words[-1]) else b""
        self._read = len(self._text) - len(unfinished)
        return words

    def _is_stale(self, is_counting: bool) -> bool:
        text, words = self._window()
        if len(words) <= PHRASE or len(text) > LONGEST_MEAN_WORD * len(words):
            return False
        is_prose = _is_prose(text, words)
        if not is_prose and not (is_counting and self._counters.has_overrun()):
            return False
        copies = Counter(phrases(self._words[-max(PHRASE_REACH, len(words)) :], PHRASE))
        rare = [copies[each] < FEWEST_COPIES + self._prompt_copies[each] for each in phrases(words, PHRASE)]
        if not is_prose:  # one cell that differs makes it data
            return not any(rare)
        return sum(rare) <= MOST_RARE_PHRASES * len(rare) and not self._has_new_sentences(text)

    def _has_new_sentences(self, text: bytes) -> bool:
        """Old words in new combinations, as in a list of who plays whom."""
        earlier = self._text[-SENTENCE_REACH:].translate(None, DIGITS)
        sentences = list(filter(None, map(bytes.strip, SENTENCE_END.split(text.translate(None, DIGITS))[1:-1])))
        single = sum(earlier.count(sentence) == 1 for sentence in sentences)
        return len(sentences) >= FEWEST_SENTENCES and single > MOST_SINGLE_SENTENCES * len(sentences)

    def _describe(self, length: int) -> Loop:
        _, words = self._window()
        period = max(WINDOW * len(set(phrases(words, 2))) // len(words), 1)
        span = length - self._last_news
        return Loop(self._last_news, period, span // period)

    @cached_property
    def _prompt_text(self) -> bytes:
        return b"".join(map(self._piece, self._prompt)).lower()

    @cached_property
    def _prompt_copies(self) -> Counter[tuple[bytes, ...]]:
        return Counter(phrases(WORD.findall(self._prompt_text), PHRASE))


def _are_few(words: list[bytes]) -> bool:
    return len(set(words)) <= MOST_DISTINCT_IN_RUT * len(words)


def _is_prose(text: bytes, words: list[bytes]) -> bool:
    numbers, marks = len(NUMBER.findall(text)), len(MARK.findall(text))
    return len(words) - numbers >= max(FEWEST_WORDS_PER_MARK * marks, FEWEST_WORDS_PER_NUMBER * numbers)
