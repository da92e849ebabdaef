"""`ternary chat`"""

import contextlib
import io
import itertools
import sys
from typing import TYPE_CHECKING, Any

import click

from ternary.cli import options, terminal
from ternary.errors import TernaryError

if TYPE_CHECKING:
    from ternary import LLM

Turns = list[dict[str, str]]


@click.command(cls=options.Command)
@options.model
@options.context
@options.prompt
@options.chat_template
@options.generation
def chat(**values: Any) -> None:
    """Talk with a model. -p or -f gives the system prompt."""
    system, settings = options.take_prompt(values), options.take_generation(values)
    converse(options.load_model(values), system, settings)


def converse(llm: "LLM", system: str | None, settings: options.Values) -> None:
    llm.loaded.chat_template  # noqa: B018 - a model without one fails here, before the user has typed
    terminal.report_file_options(llm, settings)
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):  # Windows has none, but its console edits lines itself
            import readline  # noqa: F401
        end_of_input = "Ctrl-Z, Enter" if sys.platform == "win32" else "Ctrl-D"
        terminal.note(f"{terminal.describe_engine(llm)}. Ctrl-C stops a reply; {end_of_input} leaves.")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    opening = [{"role": "system", "content": system}] if system else []
    turns: Turns = []
    numbers = itertools.count()
    while True:
        try:
            line = _read_message() if interactive else _read_line()
            if line.strip():
                _take_turn(llm, opening, turns, line, settings, next(numbers))
        except EOFError:
            terminal.write("\n" * interactive)
            return
        except (KeyboardInterrupt, TernaryError) as error:
            if not interactive:
                raise
            terminal.note(f"error: {error}" if isinstance(error, TernaryError) else "")


def _read_line() -> str:
    line = sys.stdin.readline(options.MAX_TEXT_CHARACTERS + 1)
    if not line:
        raise EOFError
    if len(line) > options.MAX_TEXT_CHARACTERS:
        raise TernaryError(f"a line has more than the limit of {options.MAX_TEXT_CHARACTERS} characters")
    return line.removesuffix("\n")


def _read_message() -> str:
    """A line that ends in a backslash goes on, as in llama.cpp."""
    lines = [input("> " * sys.stdout.isatty())]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], input("  " * sys.stdout.isatty())]
    return "\n".join(lines)


def _take_turn(llm: "LLM", opening: Turns, turns: Turns, line: str, settings: options.Values, number: int) -> None:
    question, pieces = {"role": "user", "content": line}, []
    if "seed" in settings:  # the same random numbers in every turn would make replies repeat
        settings = settings | {"seed": settings["seed"] + number}
    with llm.chat([*opening, *turns, question], stream=True, truncate=True, **settings) as stream:
        if stream.dropped_messages:
            del turns[: stream.dropped_messages]
            terminal.note(f"the context is full, so the oldest {stream.dropped_messages} messages were dropped")
        try:
            for piece in stream:
                pieces.append(piece)
                terminal.write(piece)
        finally:  # an interrupted reply stays as far as it was shown
            turns += [question, {"role": "assistant", "content": "".join(pieces)}]
        result = stream.wait()
    terminal.write("\n")
    terminal.report_loop(llm, result, settings)
    if result.finish_reason in ("context", "length"):
        terminal.note(
            f"the reply was cut short by {'-n' if result.finish_reason == 'length' else 'the end of the context'}"
        )
