"""`ternary serve`"""

import gc
import logging
from typing import Any

import click

from ternary.cli import options, sources, terminal
lazy from ternary.llm import LLM
lazy from ternary.server import Access, Settings, listen, run_server

_SLOTS = 8


@click.command(cls=options.Command)
@options.model
@options.context
@options.chat_template
@click.option("-a", "--alias", default="", metavar="NAME[,NAME]", help="The model's name in the API. [its file's]")
@click.option("--embedding-model", metavar="FILE", help="A second model, for /v1/embeddings.")
@click.option(
    "--pooling", type=click.Choice(["mean", "first", "last"]), help="Of embeddings. [the file's own, or mean]"
)
@click.option("--host", default="127.0.0.1", help="Anything but loopback needs --api-key. [127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 picks a free one. [8080]")
@click.option("-np", "--parallel", type=int, default=_SLOTS, help=f"Requests generated at once. [{_SLOTS}]")
@click.option("--api-key", envvar="TERNARY_API_KEY", help="Required of clients; also read from TERNARY_API_KEY.")
@click.option("--allow-origin", multiple=True, metavar="ORIGIN", help="Let web pages from this origin call, or * all.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Answer to this host name too, as behind a proxy.")
@click.option("-sys", "--system-prompt", "-p", "--prompt", help="For conversations that have no system message.")
@options.generation
@options.reasoning
def serve(host: str, port: int, alias: str, embedding_model: str | None, parallel: int, **values: Any) -> None:
    """Serve the model with OpenAI's API and a chat page.

    The flags for sampling and reasoning are defaults, which a request may override.
    """
    access = Access(host, values["api_key"], values["allow_origin"], values["allow_host"])
    defaults = options.take_generation(values) | options.take_reasoning(values)
    with listen(host, port) as listener:
        llm = options.load_model(values | {"n_parallel": _SLOTS if parallel == -1 else parallel})
        settings = Settings(
            defaults,
            values["system_prompt"],
            [name for name in map(str.strip, alias.split(",")) if name],
            None if embedding_model is None else _load_embedding_model(embedding_model, llm.n_threads),
            values["pooling"],
        )
        settings.check(llm.loaded)
        terminal.report_file_options(llm, defaults)
        terminal.show_progress(logging.INFO)
        gc.set_threshold(10_000)  # lower than for loading, since a failed request may leave large garbage
        where = "" if access.on_loopback else f"; listening on {host or 'every address'}"
        run_server(
            llm,
            listener,
            access,
            settings,
            lambda url: terminal.note(f"serving {url} ({terminal.describe_engine(llm)}{where})"),
            terminal.summary,
        )


def _load_embedding_model(name: str, threads: int) -> LLM:
    return click.get_current_context().with_resource(LLM(sources.resolve(name), threads, n_parallel=1))
