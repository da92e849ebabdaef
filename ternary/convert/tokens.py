"""The ordinary tokens of a checkpoint: those that text is cut into."""

from dataclasses import dataclass, field
from typing import Any

from ternary.convert.settings import Settings
from ternary.errors import TernaryError
from ternary.tokenizer.vocabulary import TokenType


@dataclass
class Token:
    text: str
    type: int = TokenType.NORMAL
    score: float = 0.0
    flags: set[str] = field(default_factory=set)  # how an added token is matched


Tokens = dict[int, Token]
Keys = dict[str, Any]  # without "tokenizer.ggml."


def has_llama_class(options: Settings) -> bool:
    """Such a class goes by tokenizer_config.json, whatever the other files say. 1bitLLM's is a copy of Llama's."""
    return options.get("tokenizer_class", str, "").startswith(("LlamaTokenizer", "BitnetTokenizer"))


def steps(tokenizer: Settings, stage: str, members: str) -> list[Settings]:
    """The steps of one stage of tokenizer.json's pipeline, which is absent, one step, or a sequence."""
    section = tokenizer.section(stage)
    if section.values.get("type") == "Sequence":
        return section.sections(members)
    return [section] if section.values else []


def read_bpe(tokenizer: Settings) -> tuple[Tokens, list[list[str]]]:
    """The tokens and the merges of a tokenizer.json."""
    model = tokenizer.section("model")
    if model.get("type", str, "BPE") != "BPE":
        raise model.refuse("type")
    for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if model.values.get(key):
            raise model.refuse(key)
    vocabulary = model.get("vocab", dict)
    if not all(type(number) is int for number in vocabulary.values()):
        raise TernaryError(f"{model.name} has token ids that are not integers")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", list)]
    if not all(isinstance(merge, list) and [type(part) for part in merge] == [str, str] for merge in merges):
        raise TernaryError(f"{model.name} has merges that are not pairs of tokens")
    # Of repeated merges the last counts in `tokenizers`, and the first in GGUF.
    pairs = reversed(dict.fromkeys(map(tuple, reversed(merges))))
    return {number: Token(text) for text, number in vocabulary.items()}, list(map(list, pairs))


def utf8(text: str) -> bytes:
    """JSON can spell lone surrogates, which the writer refuses later."""
    return text.encode(errors="surrogatepass")
