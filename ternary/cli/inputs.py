"""Text from files and pipes."""

import os
import select
import stat
import sys
import time
from pathlib import Path
from typing import Literal

from ternary.cli import terminal
from ternary.errors import TernaryError

MAX_TEXT_CHARACTERS = 1 << 28
# A slow writer looks the same as a pipe that was only inherited, and that nobody will ever write to or close.
PATIENCE_SECONDS = 10.0
_QUIET_SECONDS = 1.0  # before the wait is mentioned
_POLL_SECONDS = 0.02


def read_text(name: str) -> str:
    """`-` is standard input."""
    label = "standard input" if name == "-" else name
    try:
        with open(0 if name == "-" else Path(name), encoding="utf-8-sig", closefd=name != "-") as file:
            text = file.read(MAX_TEXT_CHARACTERS + 1)
    except OSError as error:
        raise TernaryError(f"cannot read {label}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise TernaryError(f"{label} is not UTF-8 text ({error.reason}): save it as UTF-8") from None
    if "\0" in text:
        raise TernaryError(f"{label} is not UTF-8 text (it has NUL bytes, as UTF-16 does): save it as UTF-8")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise TernaryError(f"{label} has more than the limit of {MAX_TEXT_CHARACTERS} characters")
    return text


def read_document(name: str) -> str:
    return read_text(name).removesuffix("\n")


def joined(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def piped_document() -> str:
    """What is piped in, for a command that can do without. Follow its work with `check_nothing_came_late`."""
    if _wait(min(_QUIET_SECONDS, PATIENCE_SECONDS)) == "silent":
        terminal.note(f"waiting up to {PATIENCE_SECONDS:g} s for standard input; close it to start at once")
    state = _wait(PATIENCE_SECONDS - _QUIET_SECONDS)
    if state == "silent":
        terminal.note("going on without standard input, which sent nothing; -f - waits for it")
    return read_document("-") if state == "text" else ""


def check_nothing_came_late() -> None:
    if _state() == "text":
        raise TernaryError("standard input came too late, and the model has not seen it: add -f - to wait for it")


def mention_unread() -> None:
    if _state() != "empty":
        terminal.summary("standard input was not read, since the prompt was given; -p TEXT -f - adds it to the prompt")


State = Literal["text", "silent", "empty"]


def _wait(seconds: float) -> State:
    deadline = time.monotonic() + seconds
    while (state := _state()) == "silent" and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return state


def _state() -> State:
    """Found without reading, since the input may be meant for another program. A terminal counts as empty."""
    try:
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            return "text" if status.st_size > os.lseek(0, 0, os.SEEK_CUR) else "empty"
        return _pipe_state() if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode) else "empty"
    except OSError:  # closed, or on Windows a pipe that has ended
        return "empty"


def _pipe_state() -> State:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        return "text" if _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))[0] else "silent"
    else:
        import fcntl
        import termios

        if not select.select([0], [], [], 0)[0]:
            return "silent"
        return "text" if any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))) else "empty"
