"""Messages from a terminal. Lines that arrive together were pasted, and are one message."""

import contextlib
import os
import re
import select
import sys

from ternary.cli import terminal

END_OF_INPUT = "Ctrl-Z, Enter" if sys.platform == "win32" else "Ctrl-D"
_PASTE_SECONDS = 0.05  # longer than a gap in a paste, shorter than one between keys
_EARLY_END = re.compile("[\x00\x04]")  # Ctrl-D, as a terminal keeps it when it is typed ahead


class Keyboard:
    def __init__(self) -> None:
        self._ended = self._edits = False
        if sys.platform != "win32":  # whose console edits lines itself
            with contextlib.suppress(ImportError):
                import readline

                self._edits = sys.stdout.isatty()
                if self._edits and "libedit" not in (readline.__doc__ or ""):
                    readline.parse_and_bind("set enable-bracketed-paste on")  # a paste then waits for Enter

    def message(self) -> str:
        """Raises EOFError at the end. A typed line that ends in a backslash goes on, as in llama.cpp."""
        if self._ended:
            raise EOFError
        parts, prompt = [], "> "
        while True:
            line = input(prompt * sys.stdout.isatty())
            if pasted := self._rest_of_paste():
                parts += [line, "\n", pasted]
                prompt, goes_on = "", not pasted.endswith("\n")
            else:
                prompt, goes_on = "  ", line.endswith("\\") and "\n" not in line
                parts.append(line[:-1] + "\n" if goes_on else line)
            if self._ended or not goes_on:
                return "".join(parts).removesuffix("\n")

    def _rest_of_paste(self) -> str:
        text, *after_end = _EARLY_END.split(re.sub(r"\r\n?", "\n", _pending()), maxsplit=1)
        self._ended = bool(after_end)
        if self._edits:  # readline had turned the terminal's own echo off
            terminal.write(text)
        return text


def _pending() -> str:
    if sys.platform == "win32":
        import msvcrt
        import time

        lines = []
        time.sleep(_PASTE_SECONDS)
        while msvcrt.kbhit():
            lines.append(input() + "\n")
            time.sleep(_PASTE_SECONDS)
        return "".join(lines)
    else:
        import termios
        import tty

        settings, data = termios.tcgetattr(0), bytearray()
        try:
            tty.setcbreak(0, termios.TCSANOW)  # or a last line without its newline could not be seen
            while select.select([0], [], [], _PASTE_SECONDS)[0] and (chunk := os.read(0, 1 << 16)):
                data += chunk
        finally:
            termios.tcsetattr(0, termios.TCSANOW, settings)
        return data.decode(sys.stdin.encoding, "surrogateescape")
