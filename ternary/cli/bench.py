"""`ternary bench`"""

import csv
import dataclasses
import io
import itertools
import re
from typing import Any

import click

from ternary.cli import options, sources, terminal
from ternary.cli.command import ignored_flags
lazy from ternary import LLM
lazy from ternary.evaluation.bench import Measurement, measure_generation, measure_prompt, read_bandwidth

Row = dict[str, Any]
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?:([+*])([0-9]{1,9}))?)?")
_MOST_IN_RANGE = 1000


def _counts(_: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    parts = [*text.split(",") for text in texts]
    return [*([-1] if (option.name, part) == ("threads", "-1") else _range(part)) for part in parts]


def _range(text: str) -> list[int]:
    """llama-bench's N, FIRST-LAST, FIRST-LAST+STEP or FIRST-LAST*FACTOR."""
    if not (match := _RANGE.fullmatch(text)):
        raise click.BadParameter(f"{text!r} is not a number, a list such as 16,512, or a range such as 1-8*2")
    count, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
    counts: list[int] = []
    while count <= last and len(counts) <= _MOST_IN_RANGE:
        counts.append(count)
        count = count * step if match[3] == "*" else count + step
    if not 0 < len(counts) <= _MOST_IN_RANGE:
        raise click.BadParameter(f"the range {text} must rise to its end, in at most {_MOST_IN_RANGE} values")
    return counts


def _list_option(*names: str, default: int, help: str) -> options.Decorator:
    return click.option(*names, multiple=True, default=[str(default)], callback=_counts, metavar="N[,N...]", help=help)


@click.command(cls=options.Command)
@sources.model_options(several=True)
@_list_option("-t", "--threads", default=-1, help="Threads. [the fast physical cores]")
@options.model_settings
@_list_option("-p", "--n-prompt", "prompts", default=512, help="Prompt lengths; 0 is none. [512]")
@_list_option("-n", "--n-gen", "--n-token", "generations", default=128, help="Tokens to write; 0 is none. [128]")
@_list_option("-d", "--n-depth", "depths", default=0, help="Tokens already in the context. [0]")
@click.option("-r", "--repetitions", type=click.IntRange(min=1), default=5, help="[5]")
@click.option(
    "-o", "--output", type=click.Choice(["csv", "json", "jsonl", "md"]), help="A format of llama-bench, with its names."
)
@options.as_json
def bench(
    models: list[str],
    threads: list[int],
    prompts: list[int],
    generations: list[int],
    depths: list[int],
    repetitions: int,
    output: str | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Measure speed, as llama-bench does. -m, -t, -p, -n and -d may be repeated; all but -m take lists and ranges."""
    if output and as_json:
        raise click.UsageError("give -o or --json, not both")
    if not any(prompts + generations):
        raise click.UsageError("there is nothing to measure, since -p and -n are both 0")
    if ignored := ignored_flags():  # in llama-bench they would change the figures
        terminal.note(f"these have no effect here: {', '.join(ignored)}")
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
        shared = {"isa": llm.isa, "read_bandwidth": bandwidth}
        if output:
            rows += [_llama_row(model, llm.n_threads, result) | shared for result in results]
        elif as_json:
            rows += [dataclasses.asdict(each) | shared | {"model": model, "threads": llm.n_threads} for each in results]
        else:
            _write_table(llm, results, bandwidth)
    if output or as_json:
        _WRITERS[output or "json"](rows)


def _write_table(llm: LLM, results: list[Measurement], bandwidth: float) -> None:
    terminal.write(f"{llm.path.name}: {terminal.describe_engine(llm)}, memory reads at {bandwidth:.1f} GB/s\n")
    terminal.write(f"{'test':<8}{'depth':>7}{'tokens/s':>12}{'GB/s':>18}{'of bandwidth':>14}\n")
    for result in results:
        read = result.gigabytes_per_second
        share = f"{read:>8.1f}{read / bandwidth:>14.0%}" if read else ""
        line = f"{result.test:<8}{result.depth:>7}{result.tokens_per_second:>12.2f} ± {result.deviation:<7.2f}{share}"
        terminal.write(line.rstrip() + "\n")


def _llama_row(model: str, threads: int, result: Measurement) -> Row:
    kind, tokens = result.test[:2], int(result.test[2:])
    return {
        "model_filename": model,
        "test": result.test,
        "n_threads": threads,
        "n_prompt": tokens * (kind == "pp"),
        "n_gen": tokens * (kind == "tg"),
        "n_depth": result.depth,
        "avg_ts": result.tokens_per_second,
        "stddev_ts": result.deviation,
        "gigabytes_per_second": result.gigabytes_per_second,
    }


def _write_csv(rows: list[Row]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0].keys(), *(row.values() for row in rows)])
    terminal.write(text.getvalue())


def _write_json_lines(rows: list[Row]) -> None:
    for row in rows:
        terminal.write_json(row)


def _write_markdown(rows: list[Row]) -> None:
    terminal.write("| model | threads | test | t/s |\n| --- | ---: | ---: | ---: |\n")
    for row in rows:
        test = row["test"] + f" @ d{row['n_depth']}" * bool(row["n_depth"])
        speed = f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}"
        terminal.write(f"| {row['model_filename']} | {row['n_threads']} | {test} | {speed} |\n")


_WRITERS = {"csv": _write_csv, "json": terminal.write_json, "jsonl": _write_json_lines, "md": _write_markdown}
