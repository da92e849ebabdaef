"""What commands say besides their results. All of it goes to stderr."""

import json
import logging
import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ternary import LLM, Result

_LOG_SECONDS = 2.0  # between progress lines when stderr is a file
_QUOTE_CHARACTERS = 100


class _Progress(logging.Handler):
    """INFO records are lines, each shown once. DEBUG records are a running status."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()
        self._status_width, self._status_time = 0, -_LOG_SECONDS

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno == logging.DEBUG:
            self.status(message)
        elif message not in self._said:
            self._said.add(message)
            note(message)

    def status(self, message: str) -> None:
        if sys.stderr.isatty():
            self.clear()
            print(message, end="", file=sys.stderr, flush=True)
            self._status_width = len(message)
        elif time.monotonic() - self._status_time >= _LOG_SECONDS:
            self._status_time = time.monotonic()
            note(message)

    def clear(self) -> None:
        if self._status_width:
            print("\r" + " " * self._status_width, end="\r", file=sys.stderr, flush=True)
            self._status_width = 0


_progress = _Progress()
status = _progress.status


def show_progress(level: int = logging.DEBUG) -> None:
    logger = logging.getLogger("ternary")
    logger.setLevel(level)
    logger.addHandler(_progress)


def note(message: str) -> None:
    _progress.clear()
    print(message, file=sys.stderr, flush=True)


def write(text: str) -> None:
    """Part of the result, on stdout."""
    _progress.clear()
    print(text, end="", flush=True)


def write_json(value: object) -> None:
    write(json.dumps(value) + "\n")


def describe_engine(llm: "LLM") -> str:
    return f"{llm.isa}, {llm.n_threads} thread{'s' * (llm.n_threads > 1)}"


def report_loop(llm: "LLM", result: "Result", on_loop: str) -> None:
    if result.loop is None:
        return
    text = llm.detokenize(result.tokens[result.loop.start :][: result.loop.period]).strip()
    quote = json.dumps(text[:_QUOTE_CHARACTERS] + "..." * (len(text) > _QUOTE_CHARACTERS), ensure_ascii=False)
    if on_loop == "escape":
        note(f"steered out of a repetition loop: {quote}")
    else:
        action = "stopped at" if result.finish_reason == "loop" else "the text has"
        note(f"{action} a repetition loop: {quote}; --on-loop escape steers out of it and goes on")
