"""Byte-level BPE, straight from the file's token and merge strings.

Libraries either take several times as long to load a 128k vocabulary, or assume that merges rank as their ids do.
"""

from collections.abc import Mapping
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import pairwise

from ternary.tokenizer.limits import check_count, check_word
from ternary.tokenizer.pre_tokenizers import PreTokenizer
from ternary.tokenizer.vocabulary import TokenType, Vocabulary, damaged

# The file spells each byte as a visible character: itself if it is one, else the next free one from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_CHARACTERS = [chr(byte if byte in _VISIBLE else 256 + _INVISIBLE.index(byte)) for byte in range(256)]
_SYMBOLS = [character.encode() for character in _CHARACTERS]
BYTES = {character: bytes([byte]) for byte, character in enumerate(_CHARACTERS)}
_LONG_WORD = 1 << 15  # bytes that take longer to merge than the vocabulary takes to search


def bytes_of(token: str) -> bytes:
    return b"".join([BYTES.get(character) or character.encode() for character in token])


def is_blank(token: str) -> bool:
    """Whether this is the byte-level spelling of white space, such as Ċ for a newline."""
    return bytes_of(token).isspace() and not token.isspace()


class BytePairModel:
    def __init__(self, vocabulary: Vocabulary, pre_tokenizer: PreTokenizer) -> None:
        self.adds_bos = pre_tokenizer.adds_bos
        self._vocabulary = vocabulary
        self._pre_tokenizer = pre_tokenizer
        self._merges = vocabulary.strings("merges")
        if self._merges.count_byte(ord(" ")) != len(self._merges):
            raise damaged("merges", "holds an entry that is not two tokens and a space")
        self._control = frozenset(vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN))
        self._added = self._control.union(vocabulary.of_type(TokenType.USER_DEFINED))
        # SmolLM2 has no token for a few control bytes, and was trained with them left out.
        self._absent_bytes = bytes(byte for byte in range(256) if _SYMBOLS[byte] not in vocabulary.ids)

    @cached_property
    def _ranks(self) -> dict[bytes, int]:
        """Built on first use, since a prompt of whole words needs none."""
        return rank_merges(self._merges.to_bytes())

    def extend(self, ids: list[int], text: str, limit: int | None) -> None:
        known: dict[str, list[int]] = {}
        for word in self._pre_tokenizer.split(text):
            if word not in known:
                data = word.encode().translate(None, self._absent_bytes)
                if len(data) > _LONG_WORD:
                    check_count(len(ids) + self._fewest_tokens(data), limit)
                    check_word(len(data))
                known[word] = self._encode_word(data)
            ids += known[word]
            if limit is not None:
                check_count(len(ids), limit)

    def spelling(self, token: int) -> bytes:
        spelled = self._vocabulary.tokens[token]
        plain = spelled.replace(_SYMBOLS[ord(" ")], b" ")  # which is all that most tokens need
        return plain if plain.isascii() else bytes_of(spelled.decode(errors="replace"))

    def _fewest_tokens(self, word: bytes) -> int:
        """No token of a word is longer than the longest that its bytes can spell."""
        alphabet = b"".join(_SYMBOLS[byte] for byte in range(256) if byte in word)
        possible = (token for token in self._vocabulary.tokens if not token.translate(None, alphabet))
        return len(word) // max([1, *(len(token.decode(errors="ignore")) for token in possible)])

    def _encode_word(self, word: bytes) -> list[int]:
        ids = self._vocabulary.ids
        symbols = [_SYMBOLS[byte] for byte in word]
        if len(symbols) > 1:
            whole = b"".join(symbols)
            is_whole = self._pre_tokenizer.whole_words and whole in ids and ids[whole] not in self._added
            symbols = [whole] if is_whole else merge(symbols, self._ranks)
        try:
            tokens = [ids[symbol] for symbol in symbols]
            if not self._control.isdisjoint(tokens):  # plain text never turns into a control token
                tokens = [ids[character.encode()] for character in b"".join(symbols).decode()]
        except KeyError as error:
            raise damaged("merges", f"makes {error.args[0].decode()[:60]!r}, which is not a token") from None
        return tokens


def rank_merges(merges: list[bytes]) -> dict[bytes, int]:
    """Of repeated merges, the first counts."""
    return dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))


def merge(symbols: list[bytes], merge_ranks: Mapping[bytes, int], fewest: int = 1) -> list[bytes]:
    """Join the best-ranked pair, leftmost first, until none or `fewest` symbols are left. A heap keeps it n log n."""
    rank_of, join = merge_ranks.get, b" ".join
    count = remaining = len(symbols)
    following, preceding = list(range(1, count + 1)), list(range(-1, count))
    # ranks[i] is for the pair that starts at i. A heap entry packs rank and i; one that disagrees is stale.
    ranks = [*map(rank_of, map(join, pairwise(symbols))), None]
    heap = [rank * count + left for left, rank in enumerate(ranks) if rank is not None]
    heapify(heap)
    while heap and remaining > fewest:
        popped, left = divmod(heappop(heap), count)
        if ranks[left] != popped:
            continue
        remaining -= 1
        right = following[left]
        symbols[left] = merged = symbols[left] + symbols[right]
        symbols[right], ranks[left], ranks[right] = b"", None, None
        following[left] = after = following[right]
        preceding[after] = left
        if after < count:
            ranks[left] = rank = rank_of(merged + b" " + symbols[after])
            if rank is not None:
                heappush(heap, rank * count + left)
        if (before := preceding[left]) >= 0:
            ranks[before] = rank = rank_of(symbols[before] + b" " + merged)
            if rank is not None:
                heappush(heap, rank * count + before)
    return list(filter(None, symbols))
