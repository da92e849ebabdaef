"""`ternary bench`"""

import dataclasses
import itertools
import re
from typing import TYPE_CHECKING, Any

import click

from ternary.cli import options, terminal

if TYPE_CHECKING:
    from ternary import LLM


def _counts(_: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    for text in texts:
        if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", text) and (option.name, text) != ("threads", "-1"):
            raise click.BadParameter(f"{text!r} is not a number, or a list such as 16,512")
    return [int(part) for text in texts for part in text.split(",")]


def _list_option(*names: str, default: int, help: str) -> options.Decorator:
    return click.option(*names, multiple=True, default=[str(default)], callback=_counts, metavar="N[,N...]", help=help)


@click.command(cls=options.Command)
@click.option("-m", "--model", "models", multiple=True, required=True, help="A GGUF file, or hf:owner/repo[/file].")
@_list_option("-t", "--threads", default=-1, help="Threads. [the physical cores]")
@options.model_settings
@_list_option("-p", "--n-prompt", "prompts", default=512, help="Prompt lengths; 0 is none. [512]")
@_list_option("-n", "--n-gen", "generations", default=128, help="Tokens to write; 0 is none. [128]")
@_list_option("-d", "--n-depth", "depths", default=0, help="Tokens already in the context. [0]")
@click.option("-r", "--repetitions", type=click.IntRange(min=1), default=5, help="[5]")
@options.as_json
def bench(
    models: tuple[str, ...],
    threads: list[int],
    prompts: list[int],
    generations: list[int],
    depths: list[int],
    repetitions: int,
    as_json: bool,
    **values: Any,
) -> None:
    """Measure speed, as llama-bench does. -m, -t, -p, -n and -d may be repeated; all but -m take lists with commas."""
    from ternary.evaluation.bench import measure_generation, measure_prompt, read_bandwidth

    context, rows = max(depths) + max(prompts + generations) + 2, []
    for model, count in itertools.product(models, threads):
        with options.load_model(values | {"model": model, "n_threads": count, "n_ctx": context}) as llm:
            results = [
                measure(llm.loaded, tokens, depth, repetitions)
                for depth in depths
                for measure, sizes in ((measure_prompt, prompts), (measure_generation, generations))
                for tokens in sizes
                if tokens
            ]
            bandwidth = read_bandwidth(llm.loaded)
        shared = {"model": model, "isa": llm.isa, "threads": llm.n_threads, "read_bandwidth": bandwidth}
        rows += [dataclasses.asdict(result) | shared for result in results]
        if not as_json:
            _write_table(llm, results, bandwidth)
    if as_json:
        terminal.write_json(rows)


def _write_table(llm: "LLM", results: list[Any], bandwidth: float) -> None:
    terminal.write(f"{llm.path.name}: {terminal.describe_engine(llm)}, memory reads at {bandwidth:.1f} GB/s\n")
    terminal.write(f"{'test':<8}{'depth':>7}{'tokens/s':>12}{'+/-':>9}{'GB/s':>8}{'of bandwidth':>14}\n")
    for result in results:
        read = result.gigabytes_per_second
        share = f"{read:>8.1f}{read / bandwidth:>14.0%}" if read else ""
        terminal.write(
            f"{result.test:<8}{result.depth:>7}{result.tokens_per_second:>12.2f}{result.deviation:>9.2f}{share}\n"
        )
