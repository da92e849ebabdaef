"""A SentencePiece BPE tokenizer, from tokenizer.model or from its export as tokenizer.json."""

from pathlib import Path

import regex
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from ternary.convert.settings import Settings, read_bytes
from ternary.convert.tokens import Keys, Token, Tokens, has_llama_class, read_bpe, steps, utf8
from ternary.errors import TernaryError
from ternary.tokenizer.byte_pairs import merge, rank_merges
from ternary.tokenizer.vocabulary import TokenType

_BYTE_PIECE = regex.compile(r"<0x[0-9A-F]{2}>")
_PREPEND = "prepend"  # a dummy space before each run of text; Metaspace's schemes add none before a real one


def read_sentence_piece(path: Path, options: Settings) -> tuple[Tokens, Keys]:
    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(read_bytes(path))  # type: ignore[attr-defined]
    except DecodeError:
        raise TernaryError(f"{path} is not a SentencePiece model") from None
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    tokens = {i: Token(piece.piece, piece.type, piece.score) for i, piece in enumerate(model.pieces)}
    unsupported = {
        "an algorithm other than BPE": trainer.model_type != trainer.BPE,
        "a normalizer": bool(normalizer.precompiled_charsmap),
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        "user-defined pieces and a dummy prefix, without tokenizer_class LlamaTokenizer": not has_llama_class(options)
        and normalizer.add_dummy_prefix
        and any(token.type == TokenType.USER_DEFINED for token in tokens.values()),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise TernaryError(f"{path} uses {feature}, which is not supported")
    if has_llama_class(options):
        return tokens, _keys(_llama_scheme(options))
    scheme = _PREPEND if options.get("legacy", bool, True) else "first"
    return tokens, _keys(scheme if normalizer.add_dummy_prefix else "never")


def read_exported_sentence_piece(tokenizer: Settings, options: Settings) -> tuple[Tokens, Keys]:
    tokens, merges = read_bpe(tokenizer)
    model = tokenizer.section("model")
    scheme, splits = _read_pipeline(tokenizer)
    for token in tokens.values():
        if _BYTE_PIECE.fullmatch(token.text):
            token.type = TokenType.BYTE
        elif token.text == model.values.get("unk_token"):
            token.type = TokenType.UNKNOWN
    if has_llama_class(options):
        scheme = _llama_scheme(options)
    else:
        _check_unknown_characters(model, sum(token.type == TokenType.BYTE for token in tokens.values()))
        merges = [pair for pair in merges if not (splits and pair[1].startswith("▁"))]
    _score_by_merges(tokens, merges, model)
    return tokens, _keys(scheme)


def _llama_scheme(options: Settings) -> str:
    if not options.get("add_prefix_space", bool, True):
        return "never"
    return "always" if options.get("legacy", bool, False) else "first"


def _keys(scheme: str) -> Keys:
    keys = {"model": "llama", "pre": "default", "add_space_prefix": scheme != "never"}
    return keys | ({"normalizer.prepend": True} if scheme == _PREPEND else {"metaspace.prepend_scheme": scheme})


def _read_pipeline(tokenizer: Settings) -> tuple[str, bool]:
    """Where the dummy space goes, and whether text is cut before each space."""
    marks_spaces, splits, scheme = False, False, "never"
    for stage, members in [("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")]:
        for step in steps(tokenizer, stage, members):
            match step.values:
                case {"type": "Prepend", "prepend": "▁"} if scheme == "never":
                    scheme = _PREPEND
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    marks_spaces = True
                case {"type": "Metaspace", "replacement": "▁"} if not splits:
                    marks_spaces, splits = True, step.get("split", bool, True)
                    if scheme == "never" and step.get("add_prefix_space", bool, True):
                        scheme = step.choice("prepend_scheme", ["always", "first", "never"], "always")
                case _:
                    raise tokenizer.refuse(stage)
    if not marks_spaces:
        raise TernaryError(f"unsupported pre-tokenizer: {tokenizer.name} is neither byte-level nor SentencePiece")
    return scheme, splits


def _check_unknown_characters(model: Settings, byte_tokens: int) -> None:
    """SentencePiece spells them with the byte tokens if it has all, and otherwise gives one token for a run."""
    if model.get("ignore_merges", bool, False):
        raise model.refuse("ignore_merges")
    if byte_tokens != (256 if model.get("byte_fallback", bool, False) else 0):
        raise model.refuse("byte_fallback", f"is not supported with {byte_tokens} byte tokens")
    if not byte_tokens and not model.get("fuse_unk", bool, False):
        raise model.refuse("fuse_unk", "is not supported without byte_fallback")


def _score_by_merges(tokens: Tokens, merges: list[list[str]], model: Settings) -> None:
    """SentencePiece joins any two neighbours that spell a token, best score first.

    That equals merging by the list if each token has the rank of the last merge that its own text goes through.
    """
    ranks = rank_merges([utf8(" ".join(pair)) for pair in merges])
    for token in tokens.values():
        token.score = -len(merges)
        if token.type != TokenType.NORMAL:
            continue
        pair = merge(list(map(utf8, token.text)), ranks, fewest=2)
        if len(pair) == 2:
            if b" ".join(pair) not in ranks:
                raise TernaryError(f"{model.name} has no merge for {token.text[:60]!r}, as SentencePiece would need")
            token.score = -ranks[b" ".join(pair)]
