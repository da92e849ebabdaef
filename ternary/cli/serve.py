"""`ternary serve`"""

import logging
from typing import Any

import click

from ternary.cli import options, terminal
from ternary.errors import TernaryError


@click.command(cls=options.Command)
@options.model
@options.context
@options.chat_template
@options.draft
@options.on_loop
@click.option("--host", default="127.0.0.1", help="Anything but loopback needs --api-key. [127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 picks a free one. [8080]")
@click.option("-np", "--parallel", "n_parallel", type=int, default=8, help="Requests generated at once. [8]")
@click.option("--api-key", envvar="TERNARY_API_KEY", help="Required of clients; also read from TERNARY_API_KEY.")
def serve(host: str, port: int, api_key: str | None, draft: bool, on_loop: str | None, **values: Any) -> None:
    """Serve the model with OpenAI's API."""
    try:
        from ternary.server import listen, run_server
    except ModuleNotFoundError as error:
        raise TernaryError(f"the server needs {error.name}: install the `server` extra of ternary-llm") from None

    with listen(host, port, api_key) as listener:
        llm = options.load_model(values)
        terminal.report_file_options(llm, {})
        terminal.show_progress(logging.INFO)
        run_server(
            llm,
            listener,
            api_key,
            {"draft": draft, "on_loop": on_loop},
            lambda url: terminal.note(f"serving {url} ({terminal.describe_engine(llm)})"),
        )
