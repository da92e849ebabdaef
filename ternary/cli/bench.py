"""`ternary bench`"""

import re
from typing import Any

import click

from ternary.cli import options, terminal


def _counts(_: click.Context, __: click.Parameter, text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", text):
        raise click.BadParameter(f"{text!r} is not a number of tokens, or a list such as 16,512")
    return [int(part) for part in text.split(",")]


@click.command(cls=options.Command)
@options.model
@click.option("-p", "--n-prompt", "prompts", default="512", callback=_counts, help="Prompt lengths; 0 is none. [512]")
@click.option("-n", "--n-gen", "generations", default="128", callback=_counts, help="Tokens to write; 0 is none. [128]")
@click.option("-d", "--n-depth", "depths", default="0", callback=_counts, help="Tokens already in the context. [0]")
@click.option("-r", "--repetitions", type=click.IntRange(min=1), default=5, help="[5]")
@options.as_json
def bench(
    prompts: list[int], generations: list[int], depths: list[int], repetitions: int, as_json: bool, **values: Any
) -> None:
    """Measure speed, as llama-bench does. -p, -n and -d take lists with commas."""
    import dataclasses

    from ternary.evaluation.bench import measure_generation, measure_prompt, read_bandwidth

    llm = options.load_model(values | {"n_ctx": max(depths) + max(prompts + generations) + 2})
    results = [
        measure(llm.loaded, tokens, depth, repetitions)
        for depth in depths
        for measure, sizes in ((measure_prompt, prompts), (measure_generation, generations))
        for tokens in sizes
        if tokens
    ]
    bandwidth = read_bandwidth(llm.loaded)
    if as_json:
        shared = {"isa": llm.isa, "threads": llm.n_threads, "read_bandwidth": bandwidth}
        return terminal.write_json([dataclasses.asdict(result) | shared for result in results])
    terminal.write(f"{llm.path.name}: {terminal.describe_engine(llm)}, memory reads at {bandwidth:.1f} GB/s\n")
    terminal.write(f"{'test':<8}{'depth':>7}{'tokens/s':>12}{'+/-':>9}{'GB/s':>8}{'of bandwidth':>14}\n")
    for result in results:
        read = result.gigabytes_per_second
        share = f"{read:>8.1f}{read / bandwidth:>14.0%}" if read else ""
        terminal.write(
            f"{result.test:<8}{result.depth:>7}{result.tokens_per_second:>12.2f}{result.deviation:>9.2f}{share}\n"
        )
