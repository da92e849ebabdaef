"""How a command line is read: as click reads it, but with llama.cpp's habits."""

import re
import shlex
import sys
from collections import Counter, deque
from collections.abc import Callable
from typing import Any
lazy import subprocess  # slow to import, and needed only for messages

import click

from ternary.cli import llama_flags, terminal

Decorator = Callable[[Any], Any]
_SECRETS = ("--api-key", "-hft", "--hf-token")
_ARGUMENTS, _IGNORED = "ternary.arguments", "ternary.ignored"


class Command(click.Command):
    """Passes over llama.cpp's harmless flags, and refuses its others by name, where click would read `-mli` as `-m li`.

    It also refuses a second text or file where one is taken, since click would drop the first.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args, ctx.meta[_IGNORED] = self._own_arguments(ctx, args)
        ctx.meta[_ARGUMENTS] = list(args)
        self._check_repeats(ctx, args)
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text("Flags of llama.cpp that cannot change the result, such as -ngl, are accepted too.")

    def _own_arguments(self, ctx: click.Context, args: list[str]) -> tuple[list[str], list[str]]:
        """The arguments that are for click, and the names of the harmless flags."""
        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        takes_value = {name: not option.is_flag for option in options for name in option.opts + option.secondary_opts}
        own: list[str] = []
        ignored: list[str] = []
        remaining = deque(args)
        while remaining and remaining[0] != "--":
            argument = remaining.popleft()
            name, equals, value = argument.partition("=")
            if name.startswith("--"):
                name = name.replace("_", "-")
            if name in takes_value:
                own += [name, value] if equals and takes_value[name] else [name + equals + value]
                if takes_value[name] and not equals and remaining:
                    own.append(remaining.popleft())
            elif name in llama_flags.HARMLESS:
                ignored.append(name)
                if llama_flags.values_taken(name, value if equals else next(iter(remaining), None), bool(equals)):
                    remaining.popleft()
            elif re.fullmatch(r"-[A-Za-z][A-Za-z_-]+", name):
                raise click.NoSuchOption(name, ctx=ctx)
            else:
                own.append(argument)
        return [*own, *remaining], ignored

    def _check_repeats(self, ctx: click.Context, args: list[str]) -> None:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                if option.type is click.STRING:
                    raise click.UsageError(f"{option.opts[0]} was given {count} times, but takes one value")
                terminal.note(f"{option.opts[0]} was given {count} times: the last one counts")


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def ignored_flags() -> list[str]:
    return list(dict.fromkeys(click.get_current_context().meta[_IGNORED]))


def retyped(*added: str, replacing: dict[str, str] | None = None) -> str:
    """The running command with a change, to be pasted into a shell. Keys are left out, as errors end up in logs."""
    context = click.get_current_context()
    words = ["ternary", context.info_name or "", *added]
    for argument in context.meta[_ARGUMENTS]:
        words.append("..." if words[-1] in _SECRETS else (replacing or {}).get(argument, argument))
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
