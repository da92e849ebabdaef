"""A chat's history, and how its replies are shown."""

import dataclasses
import itertools
from typing import Any

from ternary.cli import terminal
lazy from ternary import LLM, Result, Stream


class Conversation:
    def __init__(self, llm: LLM, system: str | None, settings: dict[str, Any], as_json: bool) -> None:
        llm.loaded.chat_template  # noqa: B018 - a model without one fails here, before the user has typed
        llm.loaded.chat_options(settings)  # as do bad options
        terminal.report_file_options(llm, settings)
        self.llm, self._settings, self._as_json = llm, settings, as_json
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, Any]] = []
        self._numbers = itertools.count()

    def clear(self) -> None:
        self._turns, self._numbers = [], itertools.count()

    def answer(self, message: str) -> None:
        question, settings = {"role": "user", "content": message}, self._settings
        if "seed" in settings:  # the same random numbers in every turn would make replies repeat
            settings = settings | {"seed": settings["seed"] + next(self._numbers)}
        messages = [*self._opening, *self._turns, question]
        with self.llm.chat(messages, stream=True, truncate=bool(self._turns), **settings) as stream:
            if stream.dropped_messages:
                del self._turns[: stream.dropped_messages]
                terminal.note(f"the context is full, so the oldest {stream.dropped_messages} messages were dropped")
            shown: list[str] = []
            try:
                result = stream.wait() if self._as_json else _show(stream, shown)
            finally:  # an interrupted reply stays as far as it was shown
                reply = stream.result.message if stream.result else {"role": "assistant", "content": "".join(shown)}
                self._turns += [question, reply]
        if self._as_json:
            terminal.write_result(result, "reasoning", "tool_calls")
        terminal.report_loop(self.llm, result, settings)
        _report_cut(result)


def _show(stream: Stream, shown: list[str]) -> Result:
    gap = ""  # between the reasoning and the answer
    for event in stream.events():
        if event.reasoning:
            terminal.write_dimmed(event.reasoning)
            gap = "\n\n"
        elif event.text:
            terminal.write_dimmed(gap)
            gap = ""
            shown.append(event.text)
            terminal.write(event.text)
    result = stream.wait()
    terminal.write_dimmed(gap)
    if result.text or not result.tool_calls:
        terminal.write("\n")
    for call in result.tool_calls:
        terminal.write_json(dataclasses.asdict(call))
    return result


def _report_cut(result: Result) -> None:
    if cause := {"length": "-n", "context": "the end of the context"}.get(result.finish_reason):
        unanswered = bool(result.reasoning) and not (result.text or result.tool_calls)
        hint = " while the model was reasoning; --reasoning-budget N or --reasoning off leaves room for an answer"
        terminal.note(f"the reply was cut short by {cause}{hint * unanswered}")
