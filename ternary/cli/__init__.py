"""The `ternary` command. Commands import the engine only when they run, so that help is instant."""

import gc
import io
import os
import sys

import click

from ternary.cli import bench, chat, evaluate, files, run, serve, terminal
from ternary.errors import TernaryError, out_of_memory

# As in `llama cli` and `llama-completion`.
_OTHER_NAMES = {"cli": "chat", "completion": "run", "server": "serve", "embedding": "embed"}


class _Commands(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, _OTHER_NAMES.get(cmd_name, cmd_name))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0].startswith("-") and args[0] not in (*ctx.help_option_names, "--version"):
            raise click.UsageError(
                f"a command comes before {args[0]}: `ternary chat`, `run`, `serve` or another of --help"
            )
        return super().parse_args(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ternary-llm")
def ternary() -> None:
    """Run ternary and low-bit language models on the CPU."""


for command in (
    run.run,
    chat.chat,
    serve.serve,
    evaluate.perplexity,
    evaluate.embed,
    bench.bench,
    files.inspect,
    files.tokenize,
    files.convert,
):
    ternary.add_command(command)


def main() -> None:
    gc.set_threshold(200_000)  # loading makes many objects and hardly any garbage
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    terminal.show_progress()
    sys.exit(_exit_code())


def _exit_code() -> int:
    """click's own `main` is not used, as it treats Ctrl-C and a closed pipe as failures."""
    try:
        try:
            with ternary.make_context("ternary", sys.argv[1:]) as context:
                ternary.invoke(context)
        finally:
            terminal.write("")  # flushes what click printed, and tells a closed pipe from other errors
    except click.exceptions.Exit as request:
        return request.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        terminal.note(f"error: {error.format_message()}")
        return error.exit_code
    except KeyboardInterrupt:
        terminal.note("")
        return 130
    except BrokenPipeError:
        return 0
    except (TernaryError, OSError, MemoryError) as error:
        terminal.note(f"error: {out_of_memory(error) if isinstance(error, MemoryError) else error}")
        return 1
    return 0
