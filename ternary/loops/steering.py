"""The sampling stage that steers out of a loop."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ternary.sampling import Candidates, Dry, Piece

# Exact echoes: the penalty on the token that would complete a phrase of three, and its growth with each token more.
PHRASE_PENALTY, PHRASE_GROWTH, FREE_TOKENS, PHRASE_REACH = 1.5, 1.5, 2, 2048
# Until it is this high, only tokens that start a word get it: turning off elsewhere spoils spelling or punctuation.
PENALTY_FOR_ANY_TOKEN = 100

# Folded echoes. Lengths are in bytes of folded text, which makes them the same for every vocabulary.
SHORTEST_ECHO, LONGEST_ECHO = 12, 160
PENALTY_PER_BYTE = 0.1
COPIES_WEIGHED = 16
REACH = 16384
# Breaking off inside a word misspells it, so that waits until an echo is this long or overlaps its copy.
ECHO_INSIDE_WORD = 96
# Punctuation and spaces are left to the model, unless more tokens of them than this come in a row.
FREE_MARKS = 4
# Models differ in how sure they are of a loop, so the penalty rises while it is overruled and then eases off.
RISE, EASE, MOST_PRESSURE = 1.15, 0.98, 1e6

MARKS = re.compile(rb"[^a-z0-9\x80-\xff]")
NUMBER = re.compile(rb"\d+")
# Chinese and Japanese have no spaces, so each of their characters (first byte E3 to E9) may start a word.
CONTINUES_WORD = re.compile(rb"[A-Za-z\x80-\xe2\xea-\xff]")
ENDS_IN_LETTER = re.compile(rb"[A-Za-z\x80-\xff]\Z")


class Steering:
    """Lowers the tokens that would echo the text that it has been given.

    The penalty grows with the echo's length, so the text turns off where the model has a good alternative. Longer
    echoes are also found in folded text, where case, spacing, punctuation, the values of numbers and token boundaries
    do not count: a respelling is still an echo.
    """

    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        self._tokens: list[int] = []
        self._exact = Dry(PHRASE_PENALTY, PHRASE_GROWTH, FREE_TOKENS, PHRASE_REACH, breakers=())
        self._text = bytearray()
        # By offset in the text: the folded token that starts there, and whether it continues a word.
        self._token_at: dict[int, tuple[bytes, bool]] = {}
        self._spellings: defaultdict[bytes, set[int]] = defaultdict(set)
        self._in_word = False
        self._marks = 0
        self._pressure = 1.0
        self._echoing: set[int] = set()
        self._ids = np.empty(0, dtype=np.int64)
        self._amounts = np.empty(0)

    def touched(self, history: Sequence[int]) -> np.ndarray:
        return self._ids

    def __call__(self, candidates: Candidates, history: Sequence[int]) -> Candidates:
        return candidates.adjust(self._ids, lambda logits: logits - self._amounts)

    def extend(self, tokens: Sequence[int]) -> None:
        """Takes in generated tokens."""
        overruled = not self._echoing.isdisjoint(tokens[-1:])
        self._pressure = min(max(self._pressure * (RISE if overruled else EASE), 1), MOST_PRESSURE)
        for token in tokens:
            self._append(token)
        echoes = self._echoes().items()
        penalties = {token: amount * self._pressure for folded, amount in echoes for token in self._spellings[folded]}
        self._echoing = set(penalties)
        for token, amount in zip(*(each.tolist() for each in self._exact.penalties(self._tokens)), strict=True):
            if amount >= PENALTY_FOR_ANY_TOKEN or self._starts_word(self._piece(token)):
                penalties[token] = max(penalties.get(token, 0), amount)
        self._ids = np.array(list(penalties), dtype=np.int64)
        self._amounts = np.array(list(penalties.values()))

    def _starts_word(self, piece: bytes) -> bool:
        return bool(MARKS.sub(b"", piece.lower())) and not self._continues_word(piece)

    def _continues_word(self, piece: bytes) -> bool:
        return self._in_word and bool(CONTINUES_WORD.match(piece))

    def _append(self, token: int) -> None:
        self._tokens.append(token)
        piece = self._piece(token)
        folded = NUMBER.sub(b"0", MARKS.sub(b"", piece.lower()))
        inside_word = self._continues_word(piece)
        self._in_word = bool(ENDS_IN_LETTER.search(piece))
        self._marks = 0 if folded else self._marks + 1
        if self._marks > FREE_MARKS:
            folded = piece.strip() or b" "
        if folded:
            self._token_at[len(self._text)] = folded, inside_word
            self._spellings[folded].add(token)
            self._text += folded

    def _echoes(self) -> dict[bytes, float]:
        """The penalty for each folded token that followed an earlier copy of the text's end."""
        text = self._text
        penalties: defaultdict[bytes, float] = defaultdict(float)
        end = len(text)
        for _ in range(COPIES_WEIGHED):
            found = text.rfind(text[-SHORTEST_ECHO:], max(len(text) - REACH, 0), end - 1)
            if found < 0:
                break
            end = found + SHORTEST_ECHO
            if end not in self._token_at:
                continue
            length, most = SHORTEST_ECHO, min(end, LONGEST_ECHO)
            while length < most and text[end - length - 1] == text[-length - 1]:
                length += 1
            folded, inside_word = self._token_at[end]
            if not inside_word or length >= min(ECHO_INSIDE_WORD, len(text) - end):
                penalties[folded] += PENALTY_PER_BYTE * length
        return penalties
