"""`ternary perplexity` and `ternary embed`"""

import sys
from typing import Any
lazy import dataclasses

import click

from ternary.cli import inputs, options, terminal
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
    text = inputs.read_text(file)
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
@click.option("--pooling", type=click.Choice(["mean", "first", "last"]), help="[the file's, or else mean]")
@click.option(
    "--prefix", default="", metavar="TEXT", help="Goes before each text, such as a model's prefix for queries."
)
@click.option("-e", "--escape", is_flag=True, help=r"Read \n, \t and the like in the texts and the prefix as escapes.")
@click.option("--normalize/--no-normalize", default=True, help="Scale each vector to length 1. [on]")
@click.option("--embd-normalize", type=click.Choice(["2", "-1"]), hidden=True)
@click.option("--embd-output-format", type=click.Choice(["", "raw", "array"]), hidden=True)
@click.option("--embd-separator", hidden=True)
@options.as_json
def embed(texts: tuple[str, ...], prompts: tuple[str, ...], files: tuple[str, ...], **values: Any) -> None:
    """Print a vector for each text: one to a line, or a JSON list of them. With no text, each piped line is one."""
    typed = options.unescaped if values["escape"] else str
    separator = typed(values["embd_separator"] or "")
    everything = [typed(text) for text in (*prompts, *texts)]
    if separator:
        everything = [*text.split(separator) for text in everything]
    if not (everything or files or sys.stdin.isatty()):
        files = ("-",)
    everything += [*_texts(file, separator or "\n") for file in files]
    if not everything:
        raise click.UsageError("there is no text to embed: give -p or -f")
    normalize = values["normalize"] and values["embd_normalize"] != "-1"
    vectors = options.load_model(values).embed(everything, values["pooling"], normalize, prefix=typed(values["prefix"]))
    if values["as_json"] or values["embd_output_format"] == "array":
        return terminal.write_json(vectors.tolist())
    for vector in vectors:
        terminal.write(" ".join(f"{value:.8g}" for value in vector) + "\n")


def _texts(file: str, separator: str) -> list[str]:
    content = inputs.read_text(file).rstrip("\n")
    texts = content.split(separator) if content else []
    if "" in texts:
        unit, name = "line" if separator == "\n" else "text", "standard input" if file == "-" else file
        raise TernaryError(f"{unit} {texts.index('') + 1} of {name} is empty, so it has no vector")
    return texts
