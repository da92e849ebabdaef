"""What every vocabulary has in common: special tokens, BOS, stop tokens, and the repairs of known files."""

from collections.abc import Collection, Iterable, Iterator
from numbers import Integral
from typing import Protocol

from ternary.errors import TernaryError
from ternary.tokenizer.added_tokens import AddedTokens, Part
from ternary.tokenizer.limits import check_count
from ternary.tokenizer.normalizer import Normalizer
from ternary.tokenizer.vocabulary import Metadata, TokenType, Vocabulary, has_tokenizer
lazy from ternary.tokenizer.byte_pairs import BytePairModel, is_blank
lazy from ternary.tokenizer.pre_tokenizers import find_pre_tokenizer
lazy from ternary.tokenizer.sentence_pieces import SentencePieceModel

# These end a text or a turn, and are control tokens even where a converter typed them otherwise.
_STOP_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|eot|>"),
    *("<end_of_turn>", "<｜end▁of▁sentence｜>"),
)
# These only where they are control tokens: Qwen's "</s>" is a piece of HTML.
_STOP_TOKENS_IF_CONTROL = ("</s>", "<eos>", "<EOT>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_LLAMA3_SIZE, _LLAMA3_BOS = 128256, 128000


class _Model(Protocol):
    """Turns plain text into ordinary tokens, and those into bytes."""

    adds_bos: bool

    def extend(self, ids: list[int], text: str, limit: int | None) -> None:
        """Append a text's ids, and give up once there are certain to be more than `limit` in all."""

    def spelling(self, token: int) -> bytes: ...


class Tokenizer:
    """The tokenizer that a GGUF file's metadata describes. Threads may share one."""

    def __init__(self, metadata: Metadata) -> None:
        if not has_tokenizer(metadata):
            raise TernaryError("the model file has no tokenizer")
        self._vocabulary = vocabulary = Vocabulary(metadata)
        self.repairs: list[str] = []
        self.bos_id, self.eos_id = vocabulary.token_id("bos"), vocabulary.token_id("eos")
        for unused_role in ("unknown", "padding"):
            vocabulary.token_id(unused_role)

        self.stop_ids = _find_stop_tokens(vocabulary)
        self.suppressed_ids = vocabulary.token_ids("suppress_tokens")  # never to be generated
        self.control_ids = frozenset(vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN))
        is_2b4t = _is_2b4t(metadata, vocabulary)
        self._model = self._load_model(is_2b4t)
        self.user_ids = frozenset(vocabulary.of_type(TokenType.USER_DEFINED))
        self._silent_ids = self.control_ids.union(vocabulary.of_type(TokenType.UNUSED))
        self.normalizer = Normalizer(vocabulary, is_sentence_piece=vocabulary.name("model") == "llama")
        self._added_tokens = AddedTokens(vocabulary, self.normalizer)

        if is_2b4t and self.eos_id == vocabulary.ids.get(b"<|end_of_text|>", -1):
            self.eos_id = vocabulary.ids[b"<|eot_id|>"]
            self.repairs.append("EOS is given as <|end_of_text|>, but turns end with <|eot_id|>: stopping on both")
        self.adds_bos = vocabulary.flag("add_bos_token", self._model.adds_bos) and self.bos_id is not None
        self.adds_eos = vocabulary.flag("add_eos_token", False) and self.eos_id is not None

    def _load_model(self, is_2b4t: bool) -> _Model:
        """Each kind is imported only when a file needs it, since its library's import is part of the launch."""
        vocabulary = self._vocabulary
        kind = vocabulary.name("model") or ""
        if kind == "llama":
            # Old files leave SentencePiece's usual ids unsaid.
            self.bos_id = vocabulary.ids.get(b"<s>") if self.bos_id is None else self.bos_id
            self.eos_id = vocabulary.ids.get(b"</s>") if self.eos_id is None else self.eos_id
            return SentencePieceModel(vocabulary)
        if kind == "gpt2":
            pre = vocabulary.name("pre")
            if pre in (None, "default") and (is_2b4t or _is_llama3(vocabulary)):
                pre = "llama-bpe"
                self.repairs.append("tokenizer.ggml.pre names no pre-tokenizer: using llama-bpe, as in training")
            if blanks := [i for i in vocabulary.of_type(TokenType.USER_DEFINED) if is_blank(vocabulary.text(i))]:
                vocabulary.types[blanks] = TokenType.NORMAL
                self.repairs.append("white space in byte-level spelling is typed as user-defined: decoding it to bytes")
            return BytePairModel(vocabulary, find_pre_tokenizer(pre))
        raise TernaryError(f"unsupported tokenizer model {kind[:60]!r}: 'llama' (SentencePiece) and 'gpt2' (BPE) work")

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(
        self, text: str, *, add_bos: bool = True, add_eos: bool = False, special: bool = False, limit: int | None = None
    ) -> list[int]:
        """The ids of a text, or a ContextError as soon as they are certain to be more than `limit`.

        BOS and EOS are added only if the model uses them, and never twice. With `special`, control tokens that the
        text spells are those tokens, not plain text.
        """
        ids = self.encode_parts(self.split(text, special=special), limit)
        ending = [self.eos_id] if add_eos and self.adds_eos and self.eos_id is not None else []
        ids = (self.with_bos(ids) if add_bos else ids) + ([] if ids[-1:] == ending else ending)
        check_count(len(ids), limit)
        return ids

    def encode_continuation(self, text: str, *, limit: int | None = None) -> list[int]:
        """The ids of a text that follows another, so with no BOS and no dummy space."""
        return self.encode_parts(self.split(text, special=False), limit, continues=True)

    def split(self, text: str, *, special: bool, as_text: Collection[int] = ()) -> Iterator[Part]:
        """Cut a text at its user-defined tokens, and with `special` at its control tokens, but not at `as_text`."""
        _check_text(text)
        if not special:
            as_text = self.control_ids.union(as_text) if as_text else self.control_ids
        return self._added_tokens.split(text, as_text)

    def encode_parts(
        self, parts: Iterable[Part], limit: int | None, *, continues: bool = False, in_chat: bool = False
    ) -> list[int]:
        """The ids of what `split` gave."""
        ids: list[int] = []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                ids.append(part)
                check_count(len(ids), limit)
                continue
            if index or not continues:
                part = self.normalizer.with_dummy_space(part, is_first=index == 0, in_chat=in_chat)
            self._model.extend(ids, part, limit)
        return ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids with BOS in front, if the model uses one and it is not there yet."""
        if self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text that `encode` turns into these ids. Bytes that are not UTF-8 become U+FFFD."""
        if not isinstance(ids, Iterable):
            raise TernaryError(f"token ids must be a sequence of integers, not {type(ids).__name__}")
        pieces = []
        starts_text = True
        for token in ids:
            if piece := self.piece(token):
                is_user_token = token in self.user_ids
                has_dummy_space = starts_text and self.normalizer.space_prefix and not is_user_token
                pieces.append(piece.removeprefix(b" ") if has_dummy_space else piece)
                starts_text = is_user_token and self.normalizer.prefixes_every_part
        return b"".join(pieces).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds to a running text: none for a control token, or for padding."""
        spelling = self.spelling(token)
        return b"" if token in self._silent_ids else spelling

    def spelling(self, token: int) -> bytes:
        """Like `piece`, but with control tokens spelled out."""
        if type(token) is not int and (isinstance(token, bool) or not isinstance(token, Integral)):
            raise TernaryError(f"a token id must be an integer, not {type(token).__name__}")
        if not 0 <= token < len(self):
            raise TernaryError(f"token id {token} is outside the vocabulary of {len(self)} tokens")
        if token in self.control_ids or token in self.user_ids:
            return self._vocabulary.tokens[token]
        return self._model.spelling(token)


def _find_stop_tokens(vocabulary: Vocabulary) -> frozenset[int]:
    """The tokens that end a text or a turn. Markers that the file fails to type as control tokens are retyped."""
    ids, types = vocabulary.ids, vocabulary.types
    declared = {token for role in _STOP_ROLES if (token := vocabulary.token_id(role)) is not None}
    named = {ids[name] for name in map(str.encode, _STOP_TOKENS) if name in ids}
    types[list(named)] = TokenType.CONTROL
    for token in (*declared, vocabulary.token_id("bos")):
        if token is not None and (types[token] == TokenType.USER_DEFINED or not vocabulary.has_types):
            types[token] = TokenType.CONTROL
    doubtful = {ids[name] for name in map(str.encode, _STOP_TOKENS_IF_CONTROL) if name in ids}
    return frozenset(declared | named | {token for token in doubtful if types[token] == TokenType.CONTROL})


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise TernaryError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        cause = (
            f"the byte 0x{code - 0xDC00:02X} is not UTF-8"
            if 0xDC80 <= code <= 0xDCFF
            else f"lone surrogate U+{code:04X}"
        )
        raise TernaryError(f"the text is not valid Unicode: {cause}") from None


def _is_2b4t(metadata: Metadata, vocabulary: Vocabulary) -> bool:
    """One of the labels that BitNet-b1.58-2B-4T goes by, with its markers."""
    architecture = metadata.get("general.architecture")
    is_bitnet = isinstance(architecture, str) and architecture.startswith("bitnet")
    return is_bitnet and b"<|begin_of_text|>" in vocabulary.ids and b"<|eot_id|>" in vocabulary.ids


def _is_llama3(vocabulary: Vocabulary) -> bool:
    return len(vocabulary.tokens) == _LLAMA3_SIZE and vocabulary.ids.get(b"<|begin_of_text|>") == _LLAMA3_BOS
