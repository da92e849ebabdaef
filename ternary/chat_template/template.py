"""Chat messages to token ids, through the model's Jinja template. Only the template can write control tokens."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from ternary.chat_template.messages import Message, Messages, check_messages, map_strings
from ternary.chat_template.sources import NAMED_TEMPLATES, template_source
from ternary.chat_template.tags import REASONING_TAGS, THINK
from ternary.errors import TernaryError
from ternary.tokenizer import Tokenizer
from ternary.tokenizer.added_tokens import Part
from ternary.tokenizer.limits import check_count
lazy from ternary.chat_template.sandbox import SandboxedTemplate

_USUAL_ROLES = ("system", "user", "assistant", "tool")
# Rare ideographs: printable, and with no case, so string operations pass them on unchanged.
_STAND_INS = range(0x20000, 0x110000)
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")


class ChatTemplate:
    """The file's chat template, or `source` (Jinja text or a name) in its place. Threads may share one."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, source: str | None = None) -> None:
        self.source = source = template_source(metadata, source)
        self._template = SandboxedTemplate(source)
        if "{" not in source:
            names = ", ".join(NAMED_TEMPLATES)
            raise TernaryError(f"the chat template must be {names} or Jinja text, not a name such as {source[:40]!r}")
        self._tokenizer = tokenizer
        self._variables: dict[str, Any] = {"tools": None, "documents": None}
        for name, token in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)):
            if token is not None:
                self._variables[name] = self._spell(token)

        # Markup is the user-defined tokens that the template writes, such as <think>. Only it and the model may.
        spellings = {token: self._spell(token) for token in tokenizer.user_ids}
        self._markup = {token: text for token, text in spellings.items() if _TAG.fullmatch(text) and text in source}
        self.reasons = THINK in spellings.values() or any(tag in source for tag in REASONING_TAGS)
        self._structure = tokenizer.control_ids.union(self._markup)
        self._tokens = {spelling: token for token in self._structure if (spelling := self._spell(token))}
        controls = [spelling for spelling, token in self._tokens.items() if token in tokenizer.control_ids]
        markup = sorted(self._markup.values())
        self._edges = sorted({edge for spelling in controls + markup for edge in (spelling[0], spelling[-1])})
        self._reserved = set(source).union(*controls)
        # Templates look for tags in the messages, so those that are no part of such a token stay visible.
        all_controls, all_markup = "\n".join(controls), "\n".join(markup)
        tags = sorted({tag for tag in [*re.findall(r"</?\w+>", source), *markup] if tag not in all_controls})
        self._visible = any_of([tag for tag in tags if tag not in all_markup])
        self._visible_in_replies = any_of(tags)
        self._visible_in_answers = any_of([tag for tag in tags if tag not in all_markup or tag in REASONING_TAGS])
        # A template may build "<|" + role + "|>": no role may name a token that starts or ends a text that way.
        boundaries = tokenizer.stop_ids | ({tokenizer.bos_id} if tokenizer.bos_id is not None else set())
        self._boundary_names = {_name_in(self._spell(token)) for token in boundaries} - {"", *_USUAL_ROLES}

    def token_of(self, tag: str) -> int | None:
        """The token for a tag, if there is one that messages cannot spell."""
        return self._tokens.get(tag)

    def encode(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        continues: bool = False,
        limit: int | None = None,
    ) -> list[int]:
        """The ids of a conversation, followed by the opening of the assistant's turn unless told otherwise.

        With `continues`, they end inside the last message: after its content, or without any after its reasoning.
        Raises ContextError as soon as they are certain to be more than `limit`; a message counts as at least one.
        """
        given = _given(messages, tools, variables, limit)
        own = {**self._variables, "add_generation_prompt": add_generation_prompt and not continues}
        ids = self._tokenizer.encode_parts(self._parts(given, own, continues, limit), limit, in_chat=True)
        if not ids:
            raise TernaryError("the chat template gives no text for these messages")
        ids = self._tokenizer.with_bos(ids)
        check_count(len(ids), limit)
        return ids

    def render(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The conversation as text. Unlike in `encode`'s ids, a control token that a message spells looks like any."""
        own = {**self._variables, "add_generation_prompt": add_generation_prompt}
        return self._template.render(own | _given(messages, tools, variables, None), lambda start: None)

    def _parts(self, given: dict[str, Any], own: dict[str, Any], continues: bool, limit: int | None) -> Iterable[Part]:
        """Renders with stand-ins for the characters that start and end control tokens and markup.

        The tokens that are left are the template's own, however it trimmed, sliced or joined the messages. If the
        real messages give the same ones, their rendering is used, so that a template may edit those characters.
        """
        end, stand_ins = self._choose_stand_ins(given)
        last = given["messages"][-1]
        field = "content" if last["content"] else "reasoning_content"
        if continues:
            last[field] = last.get(field, "") + end

        def render(shown: dict[str, Any], limit: int | None = None) -> str:
            text = self._template.render(own | shown, partial(self._check_start, limit))
            if continues and end not in text:
                raise TernaryError(f"the last message cannot be continued: the chat template leaves out its {field}")
            return text[: text.rindex(end)] if continues else text

        split = partial(self._tokenizer.split, special=True)
        mask = partial(self._mask, stand_ins, self._visible)
        masked = {name: map_strings(value, mask) for name, value in given.items() if name != "messages"}
        masked["messages"] = [self._mask_message(each, stand_ins, "tools" in given) for each in given["messages"]]
        masked_text = render(masked, limit)
        if masked == given:
            return split(masked_text)
        # A template would act on markup in a message, or raise an error for it.
        if not any(map(self._hides_markup, given["messages"], masked["messages"], strict=True)):
            text = render(given)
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

    def _hides_markup(self, message: Message, masked: Message) -> bool:
        return any(text in message["content"] and text not in masked["content"] for text in self._markup.values())

    def _spell(self, token: int) -> str:
        return self._tokenizer.spelling(token).decode(errors="replace")

    def _structure_of(self, text: str) -> Iterator[Part]:
        return (part for part in self._tokenizer.split(text, special=True) if part in self._structure)

    def _choose_stand_ins(self, given: dict[str, Any]) -> tuple[str, dict[str, str]]:
        """Unused characters: one to mark a place, then one for the empty string and each edge of a control token."""
        used = set(self._reserved)
        for value in (*given["messages"], *(value for name, value in given.items() if name != "messages")):
            map_strings(value, used.update)
        free = (character for character in map(chr, _STAND_INS) if character not in used)
        mark, stand_ins = next(free, ""), dict(zip(["", *self._edges], free, strict=False))
        if len(stand_ins) <= len(self._edges):
            raise TernaryError("the messages hold too many different characters")
        return mark, stand_ins

    def _mask(self, stand_ins: dict[str, str], visible: re.Pattern[str], text: str) -> str:
        if not self._edges:
            return text
        pieces = visible.split(self._tokenizer.normalizer.normalize(text))
        for edge in self._edges:
            pieces[::2] = [piece.replace(edge, stand_ins[edge]) for piece in pieces[::2]]
        return "".join(pieces)

    def _mask_message(self, message: Message, stand_ins: dict[str, str], has_tools: bool) -> Message:
        if not self._edges:
            return message
        # Markup in a reply is the model's own, unless reasoning or calls have been taken out of it: then it is quoted.
        visible = self._visible
        if message["role"] == "assistant" and not message.get("reasoning_content"):
            visible = self._visible_in_answers if has_tools or "tool_calls" in message else self._visible_in_replies
        mask = partial(self._mask, stand_ins, self._visible)
        masked = map_strings({key: message[key] for key in message if key not in ("role", "content")}, mask)
        content = self._mask(stand_ins, visible, message["content"])
        masked = {"role": mask(message["role"]), "content": content, **masked}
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


def any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")


def _name_in(spelling: str) -> str:
    return spelling.strip().strip("<|>").lower()


def _given(
    messages: Messages,
    tools: Sequence[Mapping[str, Any]] | None,
    variables: Mapping[str, Any] | None,
    limit: int | None,
) -> dict[str, Any]:
    """The caller's part of the template's variables, as a copy."""
    given = map_strings(variables or {}, str.__str__, "chat_template_kwargs")
    if taken := next((name for name in _OWN_VARIABLES if name in given), None):
        raise TernaryError(f"chat_template_kwargs cannot set {taken!r}")
    if tools:
        given["tools"] = map_strings(tools, str.__str__, "a tool")
    return given | {"messages": check_messages(messages, limit)}
