"""A checkpoint's tokenizer and chat template, as GGUF keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import regex
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from ternary.convert.pre_tokenizer import is_byte_level, pre_tokenizer_name, steps
from ternary.convert.settings import Settings, read_bytes
from ternary.errors import TernaryError
from ternary.tokenizer import Tokenizer
from ternary.tokenizer.vocabulary import PREFIX, TokenType

_BYTE_PIECE = regex.compile(r"<0x[0-9A-F]{2}>")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' names, and GGUF's


@dataclass
class _Token:
    text: str
    type: int = TokenType.NORMAL
    score: float = 0.0


def tokenizer_metadata(folder: Path, config: Settings, size: int) -> dict[str, Any]:
    """The keys for a model whose embedding has `size` rows."""
    tokenizer = Settings.load(folder / "tokenizer.json")
    options = Settings.load(folder / "tokenizer_config.json")
    options.values = Settings.load(folder / "special_tokens_map.json").values | options.values
    if is_byte_level(tokenizer):
        tokens, keys = _byte_level(tokenizer)
    elif (folder / "tokenizer.model").is_file():
        tokens, keys = _sentence_piece(folder / "tokenizer.model")
    elif tokenizer.values:
        tokens, keys = _exported_sentence_piece(tokenizer)
    else:
        raise TernaryError(f"{folder} has neither tokenizer.json nor tokenizer.model")
    if not tokens or min(tokens) < 0 or max(tokens) >= size:
        raise TernaryError(f"the tokenizer's ids do not fit the model's vocabulary of {size} tokens")
    _add_tokens(tokens, folder, tokenizer, options)
    listed = [tokens.get(i) or _Token(f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]

    keys |= _special_tokens(listed, config, tokenizer, options)
    if keys.get("pre") == "falcon3" and not keys["add_bos_token"]:
        keys["pre"] = "falcon_e"  # llama.cpp splits `falcon3` as Llama 3 does, and this one as Falcon does
    keys["tokens"] = [token.text for token in listed]
    keys["token_type"] = np.array([token.type for token in listed], np.int32)
    if keys["model"] == "llama":
        keys["scores"] = np.array([token.score for token in listed], np.float32)
    metadata = {PREFIX + key: value for key, value in keys.items()}
    metadata |= _end_of_turn_keys(Tokenizer(metadata), folder, config, size)
    template = _chat_template(folder, options)
    return metadata | {"tokenizer.chat_template": template} if template else metadata


def _bpe_model(tokenizer: Settings) -> tuple[dict[int, _Token], list[list[str]]]:
    model = tokenizer.section("model")
    if model.get("type", str, "BPE") != "BPE":
        raise model.refuse("type")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.values.get(key):
            raise model.refuse(key)
    vocabulary = model.get("vocab", dict)
    if not all(type(number) is int for number in vocabulary.values()):
        raise TernaryError(f"{model.name} has token ids that are not integers")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", list)]
    if not all(isinstance(merge, list) and [type(part) for part in merge] == [str, str] for merge in merges):
        raise TernaryError(f"{model.name} has merges that are not pairs of tokens")
    return {number: _Token(text) for text, number in vocabulary.items()}, merges


def _byte_level(tokenizer: Settings) -> tuple[dict[int, _Token], dict[str, Any]]:
    tokens, merges = _bpe_model(tokenizer)
    return tokens, {"model": "gpt2", "pre": pre_tokenizer_name(tokenizer), "merges": list(map(" ".join, merges))}


def _sentence_piece(path: Path) -> tuple[dict[int, _Token], dict[str, Any]]:
    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(read_bytes(path))  # type: ignore[attr-defined]
    except DecodeError:
        raise TernaryError(f"{path} is not a SentencePiece model") from None
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    unsupported = {
        "an algorithm other than BPE": trainer.model_type != trainer.BPE,
        "a normalizer": bool(normalizer.precompiled_charsmap),
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise TernaryError(f"{path} uses {feature}, which is not supported")
    tokens = {i: _Token(piece.piece, piece.type, piece.score) for i, piece in enumerate(model.pieces)}
    return tokens, {"model": "llama", "pre": "default", "add_space_prefix": normalizer.add_dummy_prefix}


def _exported_sentence_piece(tokenizer: Settings) -> tuple[dict[int, _Token], dict[str, Any]]:
    """A SentencePiece model that survives only as tokenizer.json: the order of its merges gives the scores."""
    tokens, merges = _bpe_model(tokenizer)
    marks_spaces = space_prefix = False
    for stage, members in [("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")]:
        for step in steps(tokenizer, stage, members):
            match step.values:
                case {"type": "Prepend", "prepend": "▁"}:
                    space_prefix = True
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    marks_spaces = True
                case {"type": "Metaspace", "replacement": "▁", "split": False}:
                    marks_spaces, space_prefix = True, step.values.get("prepend_scheme") != "never"
                case _:
                    raise tokenizer.refuse(stage)
    if not marks_spaces:
        raise TernaryError(f"unsupported pre-tokenizer: {tokenizer.name} is neither byte-level nor SentencePiece")
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    for token in tokens.values():
        token.score = -ranks.get(token.text, len(merges))
        if _BYTE_PIECE.fullmatch(token.text):
            token.type = TokenType.BYTE
        elif token.text == tokenizer.section("model").values.get("unk_token"):
            token.type = TokenType.UNKNOWN
    return tokens, {"model": "llama", "pre": "default", "add_space_prefix": space_prefix}


def _add_tokens(tokens: dict[int, _Token], folder: Path, tokenizer: Settings, options: Settings) -> None:
    """Tokens that are matched whole. Three files may list them, from the oldest convention to the newest."""
    oldest, decoder = Settings.load(folder / "added_tokens.json"), options.section("added_tokens_decoder")
    named = {_token_text(options, f"{role}_token") for role in _ROLES}
    named |= {str(text) for text in options.get("additional_special_tokens", list, [])}
    added = {oldest.get(text, int): Settings(oldest.name, {"content": text}) for text in oldest.values}
    added |= {int(number): decoder.section(number) for number in decoder.values if number.isdecimal()}
    added |= {entry.get("id", int): entry for entry in tokenizer.sections("added_tokens")}
    for number, entry in added.items():
        text = entry.get("content", str)
        # Some checkpoints forget to mark a marker such as <|tool|> as special; users' text must not spell it.
        is_control = entry.get("special", bool, False) or text in named or (text[:2], text[-2:]) == ("<|", "|>")
        if number not in tokens or tokens[number].type != TokenType.UNKNOWN:
            tokens[number] = _Token(text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED)


def _token_text(options: Settings, key: str) -> str | None:
    value = options.values.get(key)
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def _special_tokens(tokens: list[_Token], config: Settings, tokenizer: Settings, options: Settings) -> dict[str, Any]:
    ids = {token.text: number for number, token in enumerate(tokens)}
    keys: dict[str, Any] = {}
    for role, gguf_role in _ROLES.items():
        number = ids.get(_token_text(options, f"{role}_token") or "", next(iter(_ids(config, role, len(tokens))), None))
        if number is not None:
            keys[f"{gguf_role}_token_id"] = number

    leading = None
    for step in steps(tokenizer, "post_processor", "processors"):
        match step.values:
            case {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": str(text)}}, *_]} if text in ids:
                leading = keys["bos_token_id"] = ids[text]
    keys["add_bos_token"] = leading is not None or options.get("add_bos_token", bool, not tokenizer.values)
    return keys


def _ids(settings: Settings, role: str, size: int) -> list[int]:
    """Configs give one id or a list, and sometimes -1 for none."""
    value = settings.values.get(f"{role}_token_id")
    return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int and 0 <= i < size]


def _end_of_turn_keys(tokenizer: Tokenizer, folder: Path, config: Settings, size: int) -> dict[str, int]:
    """GGUF has two more keys for tokens that end a reply. Those that are not known by their spelling come first."""
    generation = Settings.load(folder / "generation_config.json")
    ends = {*_ids(generation, "eos", size), *_ids(config, "eos", size)} - {tokenizer.eos_id}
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
