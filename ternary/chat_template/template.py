"""Chat messages to token ids, through the model's Jinja template. Only the template can write control tokens."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from ternary.errors import TernaryError
from ternary.tokenizer import Tokenizer
from ternary.tokenizer.added_tokens import Part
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
_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")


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

        # Markup is the user-defined tokens that the template writes, such as <think>. Only it and the model may.
        spellings = {token: self._spell(token) for token in tokenizer.user_ids}
        self._markup = {token: text for token, text in spellings.items() if _TAG.fullmatch(text) and text in source}
        self._structure = tokenizer.control_ids.union(self._markup)
        controls = [spelling for token in tokenizer.control_ids if (spelling := self._spell(token))]
        markup = sorted(self._markup.values())
        self._edges = sorted({edge for spelling in controls + markup for edge in (spelling[0], spelling[-1])})
        self._reserved = set(source).union(*controls)
        # Templates look for tags in the messages, so those that are no part of such a token stay visible.
        all_controls, all_markup = "\n".join(controls), "\n".join(markup)
        tags = sorted({tag for tag in [*re.findall(r"</?\w+>", source), *markup] if tag not in all_controls})
        self._visible_in_replies = _any_of(tags)
        self._visible = _any_of([tag for tag in tags if tag not in all_markup])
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
        ids = self._tokenizer.encode_parts(self._parts(checked, variables, limit), limit, in_chat=True)
        if not ids:
            raise TernaryError("the chat template gives no text for these messages")
        ids = self._tokenizer.with_bos(ids)
        check_count(len(ids), limit)
        return ids

    def render(self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True) -> str:
        """The conversation as text. Unlike in `encode`'s ids, a control token that a message spells looks like any."""
        variables = {**self._variables, "add_generation_prompt": add_generation_prompt}
        return self._template.render({**variables, "messages": _check_messages(messages, None)}, lambda start: None)

    def _parts(self, messages: list[dict[str, Any]], variables: dict[str, Any], limit: int | None) -> Iterable[Part]:
        """Renders with stand-ins for the characters that start and end control tokens and markup.

        The tokens that are left are the template's own, however it trimmed, sliced or joined the messages. If the
        real messages give the same ones, their rendering is used, so that a template may edit those characters.
        """

        def render(shown: list[dict[str, Any]], limit: int | None = None) -> str:
            return self._template.render({**variables, "messages": shown}, partial(self._check_start, limit))

        split = partial(self._tokenizer.split, special=True)
        stand_ins = self._choose_stand_ins(messages)
        masked = [self._mask(message, stand_ins) for message in messages]
        masked_text = render(masked, limit)
        if masked == messages:
            return split(masked_text)
        if not any(map(self._spells_markup, messages)):  # which a template would act on, or raise an error for
            text = render(messages)
            pairs = zip_longest(self._structure_of(text), self._structure_of(masked_text))
            if all(first == second for first, second in pairs):
                return split(text)
        return self._unmask(split(masked_text), stand_ins)

    def _check_start(self, limit: int | None, start: str) -> None:
        """Gives up on a long conversation once the start of its text has too many tokens, and texts between them."""
        if limit is not None:
            parts = islice(self._tokenizer.split(start, special=True), 2 * max(limit, 0) + 1)
            certain = (count for count, part in enumerate(parts) if part in self._tokenizer.control_ids)
            check_count(max(certain, default=0), limit)

    def _spells_markup(self, message: dict[str, Any]) -> bool:
        return message["role"] != "assistant" and any(text in message["content"] for text in self._markup.values())

    def _spell(self, token: int) -> str:
        return self._tokenizer.spelling(token).decode(errors="replace")

    def _structure_of(self, text: str) -> Iterator[Part]:
        return (part for part in self._tokenizer.split(text, special=True) if part in self._structure)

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

        visible = self._visible_in_replies if message["role"] == "assistant" else self._visible

        def mask(text: str) -> str:
            pieces = visible.split(self._tokenizer.normalizer.normalize(text))
            for edge in self._edges:
                pieces[::2] = [piece.replace(edge, stand_ins[edge]) for piece in pieces[::2]]
            return "".join(pieces)

        masked = _map_strings({key: message[key] for key in message if key not in ("role", "content")}, mask)
        masked = {"role": mask(message["role"]), "content": mask(message["content"]), **masked}
        if message["role"] in _USUAL_ROLES:
            masked["role"] = message["role"]
        elif _name_in(message["role"]) in self._boundary_names:
            masked["role"] += stand_ins[""]
        return masked

    def _unmask(self, parts: Iterable[Part], stand_ins: dict[str, str]) -> Iterator[Part]:
        for part in parts:
            if isinstance(part, int):
                yield part
                continue
            for original, stand_in in stand_ins.items():
                part = part.replace(stand_in, original)
            yield from self._tokenizer.split(part, special=False, as_text=self._markup)


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")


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
