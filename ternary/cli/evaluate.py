"""`ternary perplexity` and `ternary embed`"""

from typing import Any

import click

from ternary.cli import options, terminal
from ternary.errors import TernaryError


@click.command(cls=options.Command)
@options.model
@click.option("-f", "--file", required=True, metavar="FILE", help="The UTF-8 text to score; - is standard input.")
@click.option("-c", "--ctx-size", "n_ctx", type=int, default=512, help="Tokens in a window. [512]")
@click.option("--chunks", type=int, help="Most windows to score. [all]")
@click.option("--stride", "--ppl-stride", type=int, help="Slide the window by this many tokens, and score every token.")
@click.option("--against", metavar="MODEL", help="Also give KL divergence and top-token agreement with this model.")
@options.as_json
def perplexity(
    file: str, chunks: int | None, stride: int | None, against: str | None, as_json: bool, **values: Any
) -> None:
    """Measure perplexity on a text, as llama-perplexity does."""
    import dataclasses

    text = options.read_text(file)
    llm = options.load_model(dict(values))
    other = options.load_model(values | {"model": against, "n_threads": llm.n_threads}) if against else None

    def progress(done: int, total: int, figure: float) -> None:
        terminal.status(f"window {done} of {total}: perplexity {figure:.4f}")

    result = llm.perplexity(text, llm.n_ctx, chunks, stride=stride, against=other, progress=progress)
    if as_json:
        return terminal.write_json(dataclasses.asdict(result))
    terminal.write(
        f"perplexity {result.perplexity:.4f} +/- {result.error:.4f} over {result.tokens} tokens in "
        f"{len(result.windows)} windows, {result.bits_per_byte:.4f} bits per byte\n"
    )
    if compared := result.against:
        terminal.write(
            f"against {against}: perplexity {compared.perplexity:.4f}, KL divergence {compared.kl_divergence:.6f}, "
            f"same top token {compared.top_agreement:.2%}\n"
        )


@click.command(cls=options.Command)
@options.model
@options.context
@click.argument("texts", nargs=-1)
@click.option("-p", "--prompt", "prompts", multiple=True, help="A text; may be repeated.")
@click.option(
    "-f",
    "--file",
    "files",
    multiple=True,
    metavar="FILE",
    help="A UTF-8 file with a text on each line; - is standard input.",
)
@click.option("--pooling", type=click.Choice(["mean", "last"]), default="mean", help="[mean]")
@click.option("--normalize/--no-normalize", default=True, help="Scale each vector to length 1. [on]")
@options.as_json
def embed(
    texts: tuple[str, ...],
    prompts: tuple[str, ...],
    files: tuple[str, ...],
    pooling: Any,
    normalize: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Print a vector for each text: one to a line, or a JSON list of them."""
    everything = [*prompts, *texts, *(line for file in files for line in _lines(file))]
    if not everything:
        raise click.UsageError("there is no text to embed: give -p or -f")
    vectors = options.load_model(values).embed(everything, pooling, normalize)
    if as_json:
        return terminal.write_json(vectors.tolist())
    for vector in vectors:
        terminal.write(" ".join(f"{value:.8g}" for value in vector) + "\n")


def _lines(file: str) -> list[str]:
    content = options.read_text(file).rstrip("\n")
    lines = content.split("\n") if content else []
    if "" in lines:
        raise TernaryError(f"line {lines.index('') + 1} of {file} is empty, so it has no vector")
    return lines
