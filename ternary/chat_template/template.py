"""Chat messages to token ids, through the model's Jinja template. Only the template can write control tokens."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ternary.errors import TernaryError
from ternary.tokenizer import Tokenizer
from ternary.tokenizer.limits import check_count

_KEY = "tokenizer.chat_template"
_TRAINED_2B4T_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)
_USUAL_ROLES = ("system", "user", "assistant", "tool")
# Rare ideographs: printable, and with no case, so string operations pass them on unchanged.
_STAND_INS = range(0x20000, 0x110000)
_MAX_NESTING = 64


def template_repairs(metadata: Mapping[str, Any]) -> list[str]:
    """A line for each fault of the file's chat template that is put right."""
    if not _has_wrong_2b4t_template(metadata):
        return []
    return ["the chat template (Human: ... BITNETAssistant:) is not the trained one: using Role: text<|eot_id|>"]


def _has_wrong_2b4t_template(metadata: Mapping[str, Any]) -> bool:
    source = metadata.get(_KEY)
    return isinstance(source, str) and "BITNETAssistant:" in source


class ChatTemplate:
    """The file's chat template, or the Jinja text `source` in its place. Threads may share one."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, source: str | None = None) -> None:
        if source is None:
            source = _TRAINED_2B4T_TEMPLATE if _has_wrong_2b4t_template(metadata) else metadata.get(_KEY, "")
        if not isinstance(source, str):
            raise TernaryError(f"the chat template must be a string, not {type(source).__name__}")
        source = source.removeprefix("\ufeff")
        if not source.strip():
            raise TernaryError(
                "the model has no chat template: supply one as Jinja text (--chat-template), or use a plain prompt"
            )
        from ternary.chat_template.sandbox import SandboxedTemplate

        self._template = SandboxedTemplate(source)
        if "{" not in source:
            raise TernaryError(f"the chat template must be Jinja text, not a name such as {source[:40]!r}")
        self._tokenizer = tokenizer
        self._variables: dict[str, Any] = {"tools": None, "documents": None}
        for name, token in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)):
            if token is not None:
                self._variables[name] = self._spell(token)

        controls = [spelling for token in tokenizer.control_ids if (spelling := self._spell(token))]
        self._edges = sorted({edge for spelling in controls for edge in (spelling[0], spelling[-1])})
        self._reserved = set(source).union(*controls)
        # Templates look for tags such as </think> in the messages, so those that are no control token stay visible.
        all_controls = "\n".join(controls)
        tags = sorted({tag for tag in re.findall(r"</?\w+>", source) if tag not in all_controls})
        self._maskable = re.compile("|".join(map(re.escape, tags + self._edges)))
        # A template may build "<|" + role + "|>": no role may name a token that starts or ends a text that way.
        boundaries = tokenizer.stop_ids | ({tokenizer.bos_id} if tokenizer.bos_id is not None else set())
        self._boundary_names = {_name_in(self._spell(token)) for token in boundaries} - {"", *_USUAL_ROLES}

    def encode(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True, limit: int | None = None
    ) -> list[int]:
        """The ids of a conversation, followed by the opening of the assistant's turn unless told otherwise.

        Raises ContextError as soon as they are certain to be more than `limit`; a message counts as at least one.
        """
        checked = _check_messages(messages, limit)
        variables = {**self._variables, "add_generation_prompt": add_generation_prompt}
        text = self._template.render({**variables, "messages": checked})
        parts = self._tokenizer.split(text, special=True)

        # Render again with stand-ins for the characters that start and end control tokens. Those that are left
        # are the template's own, however it trimmed, sliced or joined the messages.
        stand_ins = self._choose_stand_ins(checked)
        masked = [self._mask(message, stand_ins) for message in checked]
        if masked != checked:
            masked_parts = self._tokenizer.split(self._template.render({**variables, "messages": masked}), special=True)
            if self._controls_in(masked_parts) != self._controls_in(parts):
                parts = self._unmask(masked_parts, stand_ins)

        # As in transformers, only the very start gets SentencePiece's dummy space, if it has no real one.
        ids = self._tokenizer.encode_parts(parts, limit, lambda index, part: index == 0 and not part.startswith(" "))
        if not ids:
            raise TernaryError("the chat template gives no text for these messages")
        ids = self._tokenizer.with_bos(ids)
        check_count(len(ids), limit)
        return ids

    def _spell(self, token: int) -> str:
        return self._tokenizer.spelling(token).decode(errors="replace")

    def _controls_in(self, parts: list[str | int]) -> list[str | int]:
        return [part for part in parts if part in self._tokenizer.control_ids]

    def _choose_stand_ins(self, messages: list[dict[str, Any]]) -> dict[str, str]:
        """An unused character for each edge of a control token, and one for the empty string."""
        used = set(self._reserved)
        _map_strings(messages, used.update)
        free = (character for character in map(chr, _STAND_INS) if character not in used)
        stand_ins = dict(zip(["", *self._edges], free, strict=False))
        if len(stand_ins) <= len(self._edges):
            raise TernaryError("the messages hold too many different characters")
        return stand_ins

    def _mask(self, message: dict[str, Any], stand_ins: dict[str, str]) -> dict[str, Any]:
        if not self._edges:
            return message

        def mask(text: str) -> str:
            return self._maskable.sub(lambda match: stand_ins.get(match[0], match[0]), text)

        masked = _map_strings({key: message[key] for key in message if key not in ("role", "content")}, mask)
        masked = {"role": mask(message["role"]), "content": mask(message["content"]), **masked}
        if message["role"] in _USUAL_ROLES:
            masked["role"] = message["role"]
        elif _name_in(message["role"]) in self._boundary_names:
            masked["role"] += stand_ins[""]
        return masked

    def _unmask(self, parts: list[str | int], stand_ins: dict[str, str]) -> list[str | int]:
        originals = {ord(stand_in): original for original, stand_in in stand_ins.items()}
        unmasked: list[str | int] = []
        for part in parts:
            if isinstance(part, int):
                unmasked.append(part)
            else:
                unmasked += self._tokenizer.split(part.translate(originals), special=False)
        return unmasked


def _name_in(spelling: str) -> str:
    return spelling.strip().strip("<|>").lower()


def _check_messages(messages: Any, limit: int | None) -> list[dict[str, Any]]:
    """The messages as plain dicts, lists and strings, so that a template reaches none of the caller's objects."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise TernaryError("messages must be a non-empty list of mappings with a 'role' and a 'content'")
    check_count(len(messages), limit)
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TernaryError(f"messages[{index}] must be a mapping, not {type(message).__name__}")
        for key in ("role", "content"):
            if not isinstance(message.get(key), str):
                raise TernaryError(f"messages[{index}] needs a string as its {key!r}")
    return [_map_strings(message, str.__str__) for message in messages]


def _map_strings(value: Any, change: Callable[[str], Any], depth: int = 0) -> Any:
    """A copy of JSON-like data with each string changed. Messages may carry more than a role and a content."""
    if depth > _MAX_NESTING:
        raise TernaryError(f"a message is nested more than {_MAX_NESTING} levels deep")
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(str(key)): _map_strings(item, change, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise TernaryError(f"a message may hold only strings, numbers, lists and mappings, not {type(value).__name__}")
