"""The items of a response's output, and the events that each gives as it grows: (type, fields)."""

import uuid
from collections.abc import Iterator
from typing import ClassVar

from ternary.engine.results import CallDelta
from ternary.server.fields import Fields

Events = Iterator[tuple[str, Fields]]


class Item:
    prefix: str

    def __init__(self, index: int) -> None:
        self.id, self.status = f"{self.prefix}_{uuid.uuid4().hex}", "in_progress"
        self._index, self._pieces = index, list[str]()

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def described(self) -> Fields:
        return {"id": self.id, "status": self.status}

    def open(self) -> Events:
        yield "response.output_item.added", {"output_index": self._index, "item": self.described()}

    def add(self, piece: str) -> Events:
        if piece:
            self._pieces.append(piece)
            yield self._delta(piece)

    def close(self, status: str) -> Events:
        self.status = status
        yield from self._done()
        yield "response.output_item.done", {"output_index": self._index, "item": self.described()}

    def _place(self) -> Fields:
        return {"item_id": self.id, "output_index": self._index}

    def _delta(self, piece: str) -> tuple[str, Fields]:
        raise NotImplementedError

    def _done(self) -> Events:
        raise NotImplementedError


class Call(Item):
    prefix = "fc"

    def __init__(self, index: int, first: CallDelta) -> None:
        super().__init__(index)
        self._names = {"call_id": first.id, "name": first.name}

    def described(self) -> Fields:
        return {"type": "function_call", **super().described(), **self._names, "arguments": self.text}

    def _delta(self, piece: str) -> tuple[str, Fields]:
        return "response.function_call_arguments.delta", {**self._place(), "delta": piece}

    def _done(self) -> Events:
        fields = {**self._place(), "name": self._names["name"], "arguments": self.text}
        yield "response.function_call_arguments.done", fields


class _Text(Item):
    """An item whose content is one part of text."""

    part_type: str
    item_fields: ClassVar[Fields]
    part_fields: ClassVar[Fields] = {}
    event_fields: ClassVar[Fields] = {}

    def described(self) -> Fields:
        content = [self._part()] if self._pieces or self.status != "in_progress" else []
        return {**self.item_fields, **super().described(), "content": content}

    def open(self) -> Events:
        yield from super().open()
        yield "response.content_part.added", {**self._place(), "part": self._part()}

    def _part(self) -> Fields:
        return {"type": self.part_type, "text": self.text, **self.part_fields}

    def _place(self) -> Fields:
        return {**super()._place(), "content_index": 0}

    def _delta(self, piece: str) -> tuple[str, Fields]:
        return f"response.{self.part_type}.delta", {**self._place(), "delta": piece, **self.event_fields}

    def _done(self) -> Events:
        yield f"response.{self.part_type}.done", {**self._place(), "text": self.text, **self.event_fields}
        yield "response.content_part.done", {**self._place(), "part": self._part()}


class Message(_Text):
    prefix, part_type = "msg", "output_text"
    item_fields: ClassVar[Fields] = {"type": "message", "role": "assistant"}
    part_fields: ClassVar[Fields] = {"annotations": [], "logprobs": []}
    event_fields: ClassVar[Fields] = {"logprobs": []}


class Reasoning(_Text):
    prefix, part_type = "rs", "reasoning_text"
    item_fields: ClassVar[Fields] = {"type": "reasoning", "summary": []}
