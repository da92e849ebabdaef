"""Measures loop detection and escape. docs/loops.md gives the commands and the method."""

from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import click
import runs
import texts

from ggufio import GGUFFile
from ternary.loops import find_loop
from ternary.tokenizer import Tokenizer

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
split_option = click.option("--split", type=click.Choice(["tune", "report"]), default="report", show_default=True)
cache_option = click.option("--cache", type=click.Path(path_type=Path), required=True, help="Folder for the runs.")
threads_option = click.option("--threads", default=1, show_default=True)


def share(part: int, whole: int) -> str:
    return f"{part}/{whole} ({part / whole:.2%})" if whole else "none"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def tally(label: str, counts: list[tuple[int, int]]) -> None:
    row(label, *(f"{part}/{whole}" for part, whole in counts), share(*map(sum, zip(*counts, strict=True))))


def table(title: str, columns: list[str], cells: dict[str, list[tuple[int, int]]]) -> None:
    print()
    row(title, *columns, "All")
    for label, counts in cells.items():
        tally(label, counts)
    by_column = zip(*cells.values(), strict=True)
    tally("All", [(sum(part for part, _ in column), sum(whole for _, whole in column)) for column in by_column])


@click.group()
def main() -> None:
    """Loop detection and escape, measured."""


@main.command()
@click.argument("folders", nargs=-1, required=True, type=FOLDER)
@click.option("-m", "--model", "models", multiple=True, required=True, type=FILE, help="A GGUF, for its tokenizer.")
@split_option
def text(folders: tuple[Path, ...], models: tuple[Path, ...], split: str) -> None:
    """False alarms on the files under FOLDERS, and near cycles made from their sentences."""
    encoders = [partial(Tokenizer(GGUFFile(model).metadata).encode, add_bos=False) for model in models]
    names = [model.stem for model in models]
    files = texts.list_files(list(folders), split)
    alarms: dict[int, dict[str, list[tuple[int, int]]]] = {256: {}, 1024: {}}
    for kind in texts.SUFFIXES:
        documents = list(islice(texts.documents(files, kind), 300))
        print(f"{kind}: {len(documents)} files")
        for encode in encoders:
            encoded = [(path, encode(document)) for path, document in documents]
            for size, count in ((256, 600), (1024, 100)):
                found = [find_loop(ids) is not None for _, ids in texts.windows(encoded, size, count)]
                alarms[size].setdefault(kind, []).append((sum(found), len(found)))
    for size, cells in alarms.items():
        table(f"False alarms in {size} tokens", names, cells)

    pool = texts.sentences(files, 400)
    caught: dict[str, list[tuple[int, int]]] = {kind: [] for kind in texts.NEAR_CYCLES}
    for kind in caught:
        for encode in encoders:
            found = [find_loop(texts.near_cycle(kind, pool, encode, seed)) is not None for seed in range(100)]
            caught[kind].append((sum(found), len(found)))
    table("Near cycles caught", names, caught)

    print()
    for name, encode in zip(names, encoders, strict=True):
        sixteen = [ids for sentence in pool if len(ids := encode(" " + sentence)) == 16]
        lead = encode(" ".join(pool[:10]))[:48]
        in_time = sum(find_loop((lead + ids * 5)[:127]) is not None for ids in sixteen)
        print(f"{name}: 16-token sentences that start at token 48, caught before 128: {share(in_time, len(sixteen))}")


@main.command()
@click.option("-m", "--model", "models", multiple=True, required=True, type=(FILE, int), help="GGUF, prompt count.")
@split_option
@cache_option
@threads_option
def greedy(models: tuple[tuple[Path, int], ...], split: str, cache: Path, threads: int) -> None:
    """How soon real greedy loops are caught."""
    row("Model", "Runs", "Loops", "Periods", "Caught in time")
    total: Counter[bool] = Counter()
    for model, count in models:
        loops = runs.looping(runs.Model(model, cache, threads), split, count)
        periods, in_time = [], []
        for run in loops:
            start, period = runs.cycle(run.tokens)
            periods.append(period)
            in_time.append(find_loop(run.tokens[: start + max(4 * period, 96)], run.prompt_tokens) is not None)
        total.update(in_time)
        spread = f"{min(periods, default=0)}-{max(periods, default=0)}"
        row(model.stem, count, len(loops), spread, share(sum(in_time), len(loops)))
    row("All", sum(count for _, count in models), total.total(), "", share(total[True], total.total()))


@main.command()
@click.option("-m", "--model", "models", multiple=True, required=True, type=(FILE, int), help="GGUF, prompt count.")
@click.option("--judge", required=True, type=FILE, help="The GGUF that scores the texts.")
@click.option("--judged", default=8, show_default=True, help="Texts scored for each model and remedy.")
@click.option("--remedy", "remedies", multiple=True, type=click.Choice(list(runs.REMEDIES)), help="Default: all.")
@split_option
@cache_option
@threads_option
def escape(
    models: tuple[tuple[Path, int], ...],
    judge: Path,
    judged: int,
    remedies: tuple[str, ...],
    split: str,
    cache: Path,
    threads: int,
) -> None:
    """The remedies side by side, on the prompts that loop under greedy decoding."""
    scorer = runs.Model(judge, cache, threads)
    writers = [(runs.Model(model, cache, threads), count) for model, count in models]
    prompts = [(writer, [run.prompt for run in runs.looping(writer, split, count)]) for writer, count in writers]
    row("Remedy", "Ends in a loop", "Loop in last 256", "Distinct 4-grams", "Perplexity", "Perplexity of new text")
    for remedy in remedies or runs.REMEDIES:
        by_model = [writer.generate(looping, 512, **runs.REMEDIES[remedy]) for writer, looping in prompts]
        written = [run for model_runs in by_model for run in model_runs]
        late = sum(map(runs.loops_late, written))
        stuck = sum(map(runs.still_loops, written))
        distinct = sum(map(runs.distinct_4grams, written)) / len(written)
        scores = scorer.perplexities([run for model_runs in by_model for run in model_runs[:judged]])
        row(remedy, share(stuck, len(written)), share(late, len(written)), f"{distinct:.2f}", *scores)


main()
