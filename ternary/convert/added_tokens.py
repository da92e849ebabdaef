"""The tokens that a checkpoint adds to its vocabulary, which are matched whole."""

from pathlib import Path

from ternary.convert.settings import Settings
from ternary.convert.tokens import Keys, Token, Tokens, has_llama_class
from ternary.errors import TernaryError
from ternary.tokenizer.byte_pairs import BYTES, bytes_of
from ternary.tokenizer.vocabulary import TokenType

_FLAGS = ("lstrip", "rstrip", "normalized")


def add_tokens(tokens: Tokens, keys: Keys, size: int, folder: Path, tokenizer: Settings, options: Settings) -> None:
    """Tokens past `size`, which the model has no embedding for, are left out."""
    named = _named_tokens(options)
    added = {
        number: entry for number, entry in _listed_tokens(folder, tokenizer, options).items() if 0 <= number < size
    }
    unlisted = named.keys() - {entry.get("content", str) for entry in added.values()}
    added |= {number: named[token.text] for number, token in tokens.items() if token.text in unlisted}
    is_byte_level = keys["model"] == "gpt2"
    # A normalizer that marks spaces changes what a `normalized` token matches. LlamaTokenizer has none.
    from_model = "model" not in tokenizer.values
    marks_spaces = not (is_byte_level or has_llama_class(options)) and (from_model or "normalizer" in tokenizer.values)
    for number, entry in added.items():
        text, old = entry.get("content", str), tokens.get(number)
        # Some checkpoints forget to mark a marker such as <|tool|> as special; users' text must not spell it.
        is_control = entry.get("special", bool, False) or text in named or (text[:2], text[-2:]) == ("<|", "|>")
        flags = {flag for flag in _FLAGS if entry.get(flag, bool, flag == "normalized" and not is_control)}
        if entry.get("single_word", bool, False):
            raise entry.refuse("single_word", f"is not supported, for the token {text[:60]!r}")
        if marks_spaces and from_model and keys["add_space_prefix"]:
            flags.discard("normalized")  # as transformers does
        meets_spaces = keys.get("normalizer.prepend") or flags & {"lstrip", "rstrip"} or {" ", "▁"} & set(text)
        if "normalized" in flags and marks_spaces and meets_spaces:
            raise entry.refuse("normalized", f"is not supported with this normalizer, for the token {text[:60]!r}")
        if old and old.text == text and old.type == TokenType.NORMAL:
            if _spells_bytes(text) if is_byte_level else "▁" in text and not is_control:
                continue  # merging finds it, and it stands for other text than it spells
            is_control = is_control and len(text) > 1  # a character must still be printed
        kind = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        tokens[number] = Token(text, old.type if old and old.type == TokenType.UNKNOWN else kind, flags=flags)
    for flag in _FLAGS:
        if numbers := sorted(number for number, token in tokens.items() if flag in token.flags):
            keys[f"{flag}_token_ids"] = numbers


def token_text(options: Settings, key: str) -> str | None:
    value = options.values.get(key)
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def _named_tokens(options: Settings) -> dict[str, Settings]:
    """Those with a role, such as `pad_token`, and the other special ones. transformers adds them all."""
    values = [value for key, value in options.values.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = options.values.get(key)
        values += more.values() if isinstance(more, dict) else options.get(key, list, [])
    entries = [value if isinstance(value, dict) else {"content": value} for value in values]
    return {
        entry["content"]: Settings(options.name, entry) for entry in entries if isinstance(entry.get("content"), str)
    }


def _listed_tokens(folder: Path, tokenizer: Settings, options: Settings) -> dict[int, Settings]:
    """Three files may list them. As in transformers, tokenizer_config.json has the last word."""
    oldest, decoder = Settings.load(folder / "added_tokens.json"), options.section("added_tokens_decoder")
    added = {oldest.get(text, int): Settings(oldest.name, {"content": text}) for text in oldest.values}
    added |= {entry.get("id", int): entry for entry in tokenizer.sections("added_tokens")}
    return added | {int(number): decoder.section(number) for number in decoder.values if number.isdecimal()}


def _spells_bytes(token: str) -> bool:
    """Whether an ordinary byte-level token is the spelling of other text, as Falcon3's Ċ is of a newline."""
    if token.isascii() or not set(token) <= BYTES.keys():
        return False
    is_text = "\ufffd" not in bytes_of(token).decode(errors="replace")
    if not is_text and len(token) == 1:
        raise TernaryError(f"the added token {token!r} is not supported: it has the id of a byte of other characters")
    return is_text
