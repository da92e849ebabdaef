"""From a chat's events to a response, whole or as a stream."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable

from ternary.engine.results import CallDelta, Progress, Result
from ternary.server.errors import ApiError
from ternary.server.fields import Fields
from ternary.server.replies import extras, finish_reason, usage
from ternary.server.responses.items import Call, Events, Item, Message, Reasoning
from ternary.server.responses.request import ResponseJob
from ternary.server.running import Running
from ternary.server.sending import event


class ResponseReply:
    def __init__(self, name: str, job: ResponseJob) -> None:
        self._job, self._items, self._numbers = job, list[Item](), itertools.count()
        self._response: Fields = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "usage", "instructions", "previous_response_id")),
            **{"metadata": {}, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
            **{"truncation": "disabled", "store": False},
            "temperature": job.options.temperature,
            "top_p": job.options.top_p,
            "max_output_tokens": None if job.options.max_tokens == -1 else job.options.max_tokens,
            **job.repeated,
        }

    def whole(self, results: list[Result]) -> Fields:
        """The last state of the stream that would have carried the result."""
        (result,) = results
        calls = [CallDelta(index, call.id, call.name, call.arguments) for index, call in enumerate(result.tool_calls)]
        updates = [Progress("", [], reasoning=result.reasoning), Progress(result.text, [])]
        updates += [Progress("", [], call=call) for call in calls]
        deque(itertools.chain(*map(self._advance, updates), self._finish(result)), 0)
        return self._described()

    async def stream(self, running: Running) -> AsyncIterator[Iterable[str]]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, {"response": self._described()})
        async for _, update in running.events():
            for kind, fields in self._finish(update) if isinstance(update, Result) else self._advance(update):
                yield self._event(kind, fields)

    def failure(self, error: ApiError) -> Iterable[str]:
        """The `openai` client raises only for an event that has an `error` object."""
        details = error.body["error"]
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": details["message"]}}
        yield from self._event("error", {name: details[name] for name in ("code", "message", "param")} | error.body)
        yield from self._event("response.failed", {"response": self._described()})

    def _event(self, kind: str, fields: Fields) -> Iterable[str]:
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _described(self) -> Fields:
        return {**self._response, "output": [item.described() for item in self._items]}

    def _advance(self, progress: Progress) -> Events:
        if call := progress.call:
            if call.id is not None:
                yield from self._start(Call(len(self._items), call))
            yield from self._items[-1].add(call.arguments)
        for kind, piece in ((Reasoning, progress.reasoning), (Message, progress.text)):
            if piece:
                if not self._items or not isinstance(self._items[-1], kind):
                    yield from self._start(kind(len(self._items)))
                yield from self._items[-1].add(piece)

    def _start(self, item: Item) -> Events:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()

    def _finish(self, result: Result) -> Events:
        status = "incomplete" if finish_reason(self._job, result) == "length" else "completed"
        if status == "completed" and all(isinstance(item, Reasoning) for item in self._items):
            yield from self._start(Message(len(self._items)))  # an empty answer, or an agent would ask again
        if self._items:
            yield from self._items[-1].close(status)
        counts = usage(self._job, [result])
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": counts["prompt_tokens"],
                "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": counts["completion_tokens"],
                "output_tokens_details": counts["completion_tokens_details"],
                "total_tokens": counts["total_tokens"],
            },
            **extras([result]),
            **({"dropped_messages": result.dropped_messages} if result.dropped_messages else {}),
        }
        yield f"response.{status}", {"response": self._described()}
