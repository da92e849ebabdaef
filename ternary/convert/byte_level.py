"""A byte-level BPE tokenizer.json. Its way of cutting text into words is recognised, and given GGUF's name."""

import json

from ternary.convert.settings import Settings
from ternary.convert.tokens import Keys, Tokens, read_bpe, steps, utf8
from ternary.errors import TernaryError
from ternary.tokenizer.byte_pairs import BYTES, merge, rank_merges
from ternary.tokenizer.pre_tokenizers import PRE_TOKENIZERS

_GPT2 = PRE_TOKENIZERS["gpt-2"].patterns[0]
_DIGIT = r"\p{N}"
_PUNCTUATION = "runs of punctuation"
_TO_BYTES = "bytes"  # later steps see each byte as the character that spells it
_NAMES = {
    **{(*PRE_TOKENIZERS[name].patterns, _TO_BYTES): name for name in ("llama-bpe", "qwen2", "qwen35", "gpt-2")},
    (_DIGIT, _GPT2, _TO_BYTES): "smollm",
    (_PUNCTUATION, _GPT2, _TO_BYTES, _DIGIT): "falcon3",
    (_PUNCTUATION, _GPT2, _TO_BYTES, "[0-9]"): "falcon3",
}
_BYTES_SPELLED_AS_NUMBERS = frozenset("²³¹¼½¾")
_BYTES_OF_TEXT = {character for character, byte in BYTES.items() if byte[0] < 0xF5 and byte not in b"\xc0\xc1"}


def is_byte_level(tokenizer: Settings) -> bool:
    return any(step.values.get("type") == "ByteLevel" for step in steps(tokenizer, "pre_tokenizer", "pretokenizers"))


def read_byte_level(tokenizer: Settings, options: Settings) -> tuple[Tokens, Keys]:
    tokens, merges = read_bpe(tokenizer)
    model = tokenizer.section("model")
    normalizers = steps(tokenizer, "normalizer", "normalizers")
    if any(step.values.get("type") != "NFC" for step in normalizers):
        raise tokenizer.refuse("normalizer")
    heeds_options = options.get("tokenizer_class", str, "").startswith(("GPT", "Qwen"))
    if heeds_options and options.get("add_prefix_space", bool, False):
        raise options.refuse("add_prefix_space", "is not supported for byte-level BPE")
    for key in ("unk_token", "byte_fallback"):
        if model.values.get(key) and not _BYTES_OF_TEXT.issubset(model.get("vocab", dict)):
            raise model.refuse(key, "is not supported for a vocabulary that lacks some bytes")

    cuts = tuple(cut for step in steps(tokenizer, "pre_tokenizer", "pretokenizers") for cut in _cuts(step))
    name = _NAMES.get(cuts)
    if name is None:
        known = ", ".join(dict.fromkeys(_NAMES.values()))
        raise TernaryError(f"unsupported pre-tokenizer {json.dumps(cuts)[:300]} in {tokenizer.name}; known: {known}")
    if cuts[-1] == _DIGIT:  # which cuts these bytes off too, so that they are never merged
        merges = [pair for pair in merges if _BYTES_SPELLED_AS_NUMBERS.isdisjoint("".join(pair))]
    lines = list(map(" ".join, merges))
    if model.get("ignore_merges", bool, False):
        if not PRE_TOKENIZERS[name].whole_words:
            raise model.refuse("ignore_merges", f"is not supported with the {name} pre-tokenizer")
    elif PRE_TOKENIZERS[name].whole_words and not _merges_reach_all(tokens, lines):
        name = "smaug-bpe"  # the same split, without taking words whole
    return tokens, {"model": "gpt2", "pre": name, "merges": lines} | ({"normalizer.nfc": True} if normalizers else {})


def _merges_reach_all(tokens: Tokens, merges: list[str]) -> bool:
    ranks = rank_merges(list(map(utf8, merges)))
    return all(len(merge(list(map(utf8, token.text)), ranks)) <= 1 for token in tokens.values())


def _cuts(step: Settings) -> list[str]:
    """What one step cuts at. A step that is not understood is described in full, and so matches nothing."""
    kind, behavior = step.get("type", str), step.values.get("behavior")
    if kind == "ByteLevel" and not step.get("add_prefix_space", bool, True):
        return [_GPT2, _TO_BYTES] if step.get("use_regex", bool, True) else [_TO_BYTES]
    if kind == "Digits" and step.get("individual_digits", bool, False):
        return [_DIGIT]
    if kind == "Punctuation" and behavior == "Contiguous":
        return [_PUNCTUATION]
    if kind == "Split" and behavior == "Isolated" and not step.get("invert", bool, False):
        return [step.section("pattern").get("Regex", str, "") or str(step.values)]
    return [str(step.values)]
