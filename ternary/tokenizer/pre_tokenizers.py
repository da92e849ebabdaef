"""How each family of byte-level BPE vocabularies cuts text into words. Merges never cross a word's edge."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import regex

from ternary.errors import TernaryError

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_FALCON = (r"[\p{P}$+<=>^~|`]+|[^\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]|[^0-9]+")
_CJK = "\u4e00-\u9fa5\u3040-\u30ff"  # ideographs and kana
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# What that leaves between its matches are words too: digits and control characters, short of one that starts a word.
_LEFT_OVER = r"(?:[^\p{L}\p{M}\p{P}\p{S}\s](?![\p{L}\p{M}]))++"
_HUNYUAN_DENSE = (r"\p{N}{1,3}|\P{N}+", f"[{_CJK}]+|[^{_CJK}]+", f"{_DEEPSEEK3}|{_LEFT_OVER}")


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts up the previous one's words, and its matches cover all of any text
    whole_words: bool = False  # a word that is in the vocabulary is taken without trying merges
    adds_bos: bool = False  # when the file does not say

    def split(self, text: str) -> Iterable[str]:
        """The words, in order."""
        words: Iterable[str] = [text]
        for pattern in self.patterns:
            words = chain.from_iterable(map(partial(_cut, regex.compile(pattern)), words))
        return words


def _cut(pattern: regex.Pattern[str], text: str) -> Iterable[str]:
    """Finding all words at once is faster, but a huge text may be refused after its first few."""
    return pattern.findall(text) if len(text) <= 1 << 20 else (match[0] for match in pattern.finditer(text))


_FAMILIES = {
    "llama-bpe llama3 llama-v3 lfm2 midm-2.0 jina-v5-nano": PreTokenizer((_LLAMA3,), whole_words=True, adds_bos=True),
    "glm4 glm5": PreTokenizer((_LLAMA3,), whole_words=True),
    "smaug-bpe dbrx chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo f2llmv2 domyn-edge solar-open grok-2": PreTokenizer(
        (_QWEN2,)
    ),
    "qwen35": PreTokenizer((_QWEN35,)),
    "gpt-2 olmo mpt phi-2 jais trillion exaone4 gigachat a.x-4.0 mellum granite-docling "
    "jina-es jina-de jina-v2-es jina-v2-de modern-bert": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((r"\p{N}|\P{N}+", _GPT2)),
    "hunyuan-dense": PreTokenizer(_HUNYUAN_DENSE),
    "falcon3 falcon_e": PreTokenizer(_FALCON),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _FAMILIES.items() for name in names.split()}


def find_pre_tokenizer(name: str | None) -> PreTokenizer:
    if name is not None and name in PRE_TOKENIZERS:
        return PRE_TOKENIZERS[name]
    fault = "tokenizer.ggml.pre is missing" if name is None else f"unsupported pre-tokenizer {name[:60]!r}"
    known = ", ".join(names.split()[0] for names in _FAMILIES)
    raise TernaryError(f"{fault}: a BPE vocabulary needs one that splits text as one of these does: {known}")
