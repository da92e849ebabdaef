"""What commands print: results on stdout, and everything else on stderr."""

import contextlib
import dataclasses
import errno
import json
import logging
import os
import re
import select
import stat
import sys
import time
from collections.abc import Mapping
from typing import Any

import click

lazy from ternary import LLM, Result

_LOG_SECONDS = 2.0  # between progress lines when stderr is a file
_SUMMARY_SECONDS = 2.0  # that a summary waits for room in a full pipe
_QUOTE_CHARACTERS = 100
_RESULT_FIELDS = ("text", "tokens", "prompt_tokens", "finish_reason", "timings", "loop", "logprobs")
_SENTENCE_START = re.compile(r"""(?:\n|(?<!\d)[.!?]["')]?\s|[。！？])\s*(?=\S)""")
_WORD_START = re.compile(r"\s(?=\w)")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline


class _Progress(logging.Handler):
    """INFO records are lines, each shown once. DEBUG records are a running status.

    The engine's thread logs too, so a record is dropped rather than waited for, and never raises.
    """

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()
        self._status_width, self._status_time = 0, -_LOG_SECONDS

    def emit(self, record: logging.LogRecord) -> None:
        if not _has_room(0):
            return
        message = record.getMessage()
        if record.levelno == logging.DEBUG:
            self.status(message)
        elif message not in self._said:
            self._said.add(message)
            note(message)

    def status(self, message: str) -> None:
        if sys.stderr.isatty():
            self.clear()
            _say(_visible(message))
            self._status_width = len(message)
        elif time.monotonic() - self._status_time >= _LOG_SECONDS and _has_room(0):
            self._status_time = time.monotonic()
            note(message)

    def clear(self) -> None:
        if self._status_width:
            _say("\r" + " " * self._status_width + "\r")
            self._status_width = 0


_progress = _Progress()
status = _progress.status


def show_progress(level: int = logging.DEBUG) -> None:
    logger = logging.getLogger("ternary")
    logger.setLevel(level)
    logger.addHandler(_progress)


def note(message: str) -> None:
    """One line. It may quote a file or a model, so nothing in it can drive a terminal."""
    _progress.clear()
    _say(_visible(" ".join(message.splitlines())) + "\n")


def summary(message: str) -> None:
    """A note that is not worth hanging for, if nobody reads stderr."""
    if _has_room(_SUMMARY_SECONDS):
        note(message)


def write(text: str) -> None:
    """Part of the result: exact in a pipe or a file, and without control codes in a terminal."""
    _progress.clear()
    try:
        print(_visible(text.replace("\r", "")) if sys.stdout.isatty() else text, end="", flush=True)
    except OSError as error:
        is_pipe = sys.platform == "win32" or stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
        _discard("stdout")
        if error.errno == errno.EINVAL and is_pipe:  # how Windows reports that the reader has gone
            raise BrokenPipeError from None
        raise


def write_dimmed(text: str) -> None:
    """Reasoning, which is for a person to watch: it goes to a terminal or nowhere."""
    screen = next((stream for stream in (sys.stdout, sys.stderr) if stream.isatty()), None)
    if screen and text:
        _progress.clear()
        click.echo(click.style(_visible(text.replace("\r", "")), dim=True), nl=False, err=screen is not sys.stdout)


def _visible(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _say(text: str) -> None:
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:  # a result must not be lost for want of a note
        _discard("stderr")


def _discard(name: str) -> None:
    """Send a broken stream nowhere, or Python's last flush would complain and change the exit status."""
    nowhere = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    with contextlib.suppress(OSError):
        os.dup2(nowhere.fileno(), getattr(sys, name).fileno())
    setattr(sys, name, nowhere)


def _has_room(seconds: float) -> bool:
    try:
        return bool(select.select([], [sys.stderr], [], seconds)[1])
    except OSError, ValueError:  # Windows can tell only for sockets
        return True


def write_json(value: object) -> None:
    write(json.dumps(value) + "\n")


def write_result(result: Result, *more_fields: str) -> None:
    fields = dataclasses.asdict(result)
    write_json({name: fields[name] for name in (*_RESULT_FIELDS, *more_fields)})


def describe_engine(llm: LLM) -> str:
    return f"{llm.isa}, {llm.n_threads} thread{'s' * (llm.n_threads > 1)}"


def report_file_options(llm: LLM, settings: Mapping[str, Any]) -> None:
    if used := llm.loaded.file_options(settings):
        summary("sampling defaults from the file: " + ", ".join(f"{name} {value:g}" for name, value in used.items()))


def report_loop(llm: LLM, result: Result, settings: Mapping[str, Any]) -> None:
    on_loop = settings["on_loop"]
    if result.loop is None:
        return
    start, period = result.loop.start, result.loop.period
    # A cycle may start inside a character, which then counts as part of it.
    first, second = (len(llm.detokenize(result.tokens[:end]).rstrip("\ufffd")) for end in (start, start + period))
    text = _from_a_start(llm.detokenize(result.tokens)[first:second])
    quote = json.dumps(text[:_QUOTE_CHARACTERS] + "..." * (len(text) > _QUOTE_CHARACTERS), ensure_ascii=False)
    if on_loop == "escape":
        note(f"steered out of a repetition loop: {quote}")
    else:
        action = "stopped at" if result.finish_reason == "loop" else "the text has"
        note(f"{action} a repetition loop: {quote}; --on-loop escape steers out of it and goes on")


def _from_a_start(cycle: str) -> str:
    """Turned so that it begins where a sentence does, or else a word."""
    for boundary in (_SENTENCE_START, _WORD_START):
        if found := boundary.search(cycle * 3, max(len(cycle) - 2, 0)):
            turn = found.end() % len(cycle)
            return (cycle[turn:] + cycle[:turn]).strip()
    return cycle.strip() or cycle
