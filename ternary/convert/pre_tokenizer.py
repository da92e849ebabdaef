"""Recognise a tokenizer.json's way of cutting text into words, and give it GGUF's name."""

import json

from ternary.convert.settings import Settings
from ternary.errors import TernaryError
from ternary.tokenizer.pre_tokenizers import PRE_TOKENIZERS

_GPT2 = PRE_TOKENIZERS["gpt-2"].patterns[0]
_DIGIT = r"\p{N}"
_PUNCTUATION = "runs of punctuation"
_NAMES = {
    PRE_TOKENIZERS["llama-bpe"].patterns: "llama-bpe",
    PRE_TOKENIZERS["qwen2"].patterns: "qwen2",
    (_GPT2,): "gpt-2",
    (_DIGIT, _GPT2): "smollm",
    (_PUNCTUATION, _GPT2, _DIGIT): "falcon3",
    (_PUNCTUATION, _GPT2, "[0-9]"): "falcon3",
}


def steps(tokenizer: Settings, stage: str, members: str) -> list[Settings]:
    """The steps of one stage of the pipeline, which is absent, one step, or a sequence."""
    section = tokenizer.section(stage)
    if section.values.get("type") == "Sequence":
        return section.sections(members)
    return [section] if section.values else []


def is_byte_level(tokenizer: Settings) -> bool:
    return any(step.values.get("type") == "ByteLevel" for step in steps(tokenizer, "pre_tokenizer", "pretokenizers"))


def pre_tokenizer_name(tokenizer: Settings) -> str:
    # GGUF has no key for a normalizer. NFC, which Qwen and GPT-NeoX ask for, leaves text as people type it unchanged.
    if any(step.values.get("type") != "NFC" for step in steps(tokenizer, "normalizer", "normalizers")):
        raise tokenizer.refuse("normalizer")
    cuts = tuple(cut for step in steps(tokenizer, "pre_tokenizer", "pretokenizers") if (cut := _cut(step)))
    name = _NAMES.get(cuts)
    if name is None:
        known = ", ".join(dict.fromkeys(_NAMES.values()))
        raise TernaryError(f"unsupported pre-tokenizer {json.dumps(cuts)[:300]} in {tokenizer.name}; known: {known}")
    model = tokenizer.section("model")
    if model.get("ignore_merges", bool, False) and not PRE_TOKENIZERS[name].whole_words:
        raise model.refuse("ignore_merges", f"is not supported with the {name} pre-tokenizer")
    return name


def _cut(step: Settings) -> str | None:
    """What one step cuts at. A step that is not understood is described in full, and so matches nothing."""
    kind, behavior = step.get("type", str), step.values.get("behavior")
    if kind == "ByteLevel" and not step.get("add_prefix_space", bool, True):
        return _GPT2 if step.get("use_regex", bool, True) else None
    if kind == "Digits" and step.get("individual_digits", bool, False):
        return _DIGIT
    if kind == "Punctuation" and behavior == "Contiguous":
        return _PUNCTUATION
    if kind == "Split" and behavior == "Isolated" and not step.get("invert", bool, False):
        return step.section("pattern").get("Regex", str, "") or str(step.values)
    return str(step.values)
