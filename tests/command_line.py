"""Runs `ternary` in this process, which is quick, with a real standard input."""

import contextlib
import io
import json
import os
import sys
import tempfile
from typing import NamedTuple
from unittest import mock

from ternary import cli


class Done(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


class Screen(io.StringIO):
    def isatty(self):
        return True


def ternary(*arguments, stdin=b"", terminals=()):
    """`stdin` is a file's content, or a descriptor. `terminals` names the outputs that claim to be one."""
    out, err = (Screen() if name in terminals else io.StringIO() for name in ("stdout", "stderr"))
    with contextlib.ExitStack() as stack:
        if not isinstance(stdin, int):
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            file.write(stdin.encode() if isinstance(stdin, str) else stdin)
            file.seek(0)
            stdin = file.fileno()
        saved = os.dup(0)
        stack.callback(os.close, saved)
        stack.callback(os.dup2, saved, 0)
        os.dup2(stdin, 0)
        argv = ["ternary", *map(str, arguments)]
        stack.enter_context(mock.patch.multiple(sys, argv=argv, stdin=io.StringIO(), stdout=out, stderr=err))
        stack.enter_context(mock.patch("ternary.system.cpus.usable_cpus", lambda: 1))
        code = cli._exit_code()
    return Done(code, out.getvalue(), err.getvalue())
