"""A checkpoint's tokenizer and chat template, as GGUF keys."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ternary.convert.added_tokens import add_tokens, token_text
from ternary.convert.byte_level import is_byte_level, read_byte_level
from ternary.convert.sentence_piece import read_exported_sentence_piece, read_sentence_piece
from ternary.convert.settings import Settings
from ternary.convert.tokens import Keys, Token, Tokens, steps
from ternary.errors import TernaryError
from ternary.tokenizer import Tokenizer
from ternary.tokenizer.vocabulary import PREFIX, TokenType

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' names, and GGUF's


def tokenizer_metadata(folder: Path, config: Settings, generation: Settings, size: int) -> dict[str, Any]:
    """The keys for a model whose embedding has `size` rows."""
    tokenizer = Settings.load(folder / "tokenizer.json")
    options = Settings.load(folder / "tokenizer_config.json")
    options.values = Settings.load(folder / "special_tokens_map.json").values | options.values
    tokens, keys = _read_tokens(folder, tokenizer, options)
    if not tokens or min(tokens) < 0 or max(tokens) >= size:
        raise TernaryError(f"the tokenizer's ids do not fit the model's vocabulary of {size} tokens")
    add_tokens(tokens, keys, size, folder, tokenizer, options)
    listed = [tokens.get(i) or Token(f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]
    keys["tokens"] = [token.text for token in listed]
    keys["token_type"] = np.array([token.type for token in listed], np.int32)
    if keys["model"] == "llama":
        keys["scores"] = np.array([token.score for token in listed], np.float32)

    ids = {token.text: number for number, token in enumerate(listed)}
    declared = {
        role: number
        for role in _ROLES
        for number in [*_ids(config, role, size)[:1], ids.get(token_text(options, f"{role}_token") or "")]
        if number is not None
    }
    wrapping = _wrapping_tokens(tokenizer, ids)
    keys |= {f"{_ROLES[role]}_token_id": number for role, number in (declared | wrapping).items()}
    keys["add_bos_token"] = "bos" in wrapping or options.get("add_bos_token", bool, not tokenizer.values)
    keys["add_eos_token"] = "eos" in wrapping or options.get("add_eos_token", bool, False)
    metadata = {PREFIX + key: value for key, value in keys.items()}
    ends = {*_ids(generation, "eos", size), *_ids(config, "eos", size)}
    metadata |= _end_of_turn_keys(Tokenizer(metadata), ends | {declared["eos"]} if "eos" in declared else ends)

    if template := _chat_template(folder, options):
        # GGUF has one key for the token that is added to texts and the one that the template knows by that name.
        for role, number in wrapping.items():
            if declared.get(role, number) != number and f"{role}_token" in template:
                spelling = json.dumps(listed[declared[role]].text, ensure_ascii=False)
                template = f"{{% set {role}_token = {spelling} %}}\n{template}"
        metadata["tokenizer.chat_template"] = template
    return metadata


def _read_tokens(folder: Path, tokenizer: Settings, options: Settings) -> tuple[Tokens, Keys]:
    if is_byte_level(tokenizer):
        return read_byte_level(tokenizer, options)
    if "model" in tokenizer.values:
        return read_exported_sentence_piece(tokenizer, options)
    if (folder / "tokenizer.model").is_file():
        return read_sentence_piece(folder / "tokenizer.model", options)
    raise TernaryError(f"{folder} has neither tokenizer.json nor tokenizer.model")


def _wrapping_tokens(tokenizer: Settings, ids: dict[str, int]) -> dict[str, int]:
    """The "bos" and the "eos" that the post-processor puts around a text, if any."""
    found: dict[str, int] = {}
    for step in steps(tokenizer, "post_processor", "processors"):
        if step.values.get("type") == "ByteLevel":
            continue
        items = step.sections("single")
        if step.values.get("type") != "TemplateProcessing" or sum("Sequence" in item.values for item in items) != 1:
            raise tokenizer.refuse("post_processor")
        role = "bos"
        for item in items:
            if "Sequence" in item.values:
                role = "eos"
                continue
            name = item.section("SpecialToken").get("id", str)
            match step.section("special_tokens").section(name).get("ids", list, [ids.get(name)]):
                case [int(number)] if role not in found:
                    found[role] = number
                case _:
                    raise tokenizer.refuse("post_processor", "is not supported: one token may go on each side")
    return found


def _ids(settings: Settings, role: str, size: int) -> list[int]:
    """Configs give one id or a list, and sometimes -1 for none."""
    value = settings.values.get(f"{role}_token_id")
    return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int and 0 <= i < size]


def _end_of_turn_keys(tokenizer: Tokenizer, ends: set[int]) -> dict[str, int]:
    """GGUF has two more keys for tokens that end a reply. Those that are not known by their spelling come first."""
    ends = {token for token in ends if token != tokenizer.eos_id}
    unknown = ends - set(tokenizer.stop_ids)
    if len(unknown) > 2:
        raise TernaryError(f"the checkpoint has {len(ends) + 1} end-of-text tokens, more than GGUF can record")
    ordered = sorted(unknown) + sorted(ends - unknown, reverse=True)
    return dict(zip((f"{PREFIX}eot_token_id", f"{PREFIX}eom_token_id"), ordered, strict=False))


def _chat_template(folder: Path, options: Settings) -> str | None:
    path = folder / "chat_template.jinja"
    if path.is_file():
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise TernaryError(f"{path} is not UTF-8 text") from None
    settings = options if "chat_template" in options.values else Settings.load(folder / "chat_template.json")
    if isinstance(settings.values.get("chat_template"), list):
        named = {item.get("name", str): item.get("template", str) for item in settings.sections("chat_template")}
        return named.get("default")
    return settings.get("chat_template", str, "")
