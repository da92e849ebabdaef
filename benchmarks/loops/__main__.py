"""Measures loop detection and escape. README.md, beside it, gives the commands and the method."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import answers
import click
import costs
import runs
import texts

from ggufio import GGUFFile
from ternary import LLM
from ternary.loops import find_loop
from ternary.tokenizer import Tokenizer

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
Counted = tuple[tuple[Path, int], ...]
models_option = click.option("-m", "--model", "models", multiple=True, type=(FILE, int), help="GGUF, prompt count.")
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
@click.argument("folders", nargs=-1, required=True, type=FOLDER)
@click.option("-m", "--model", required=True, type=FILE, help="A GGUF, for its tokenizer.")
@click.option("--most", default=60, show_default=True, help="Files of each kind.")
@split_option
def files(folders: tuple[Path, ...], model: Path, most: int, split: str) -> None:
    """The default on the long files under FOLDERS, as if a model had written them."""
    tokenizer, paths = Tokenizer(GGUFFile(model).metadata), texts.list_files(list(folders), split)
    row("Files", "Count", "Tokens", "Suspected of drift", "Cut")
    for kind in texts.SUFFIXES:
        encoded = (tokenizer.encode(document, add_bos=False) for _, document in texts.documents(paths, kind))
        long = list(islice((ids[: texts.LONGEST_FILE] for ids in encoded if len(ids) >= texts.SHORTEST_FILE), most))
        counts = (sum(test(ids, tokenizer.piece) for ids in long) for test in (texts.is_suspected, texts.is_cut))
        row(kind, len(long), sum(map(len, long)), *counts)


@main.command()
@models_option
@click.option("--sampled", multiple=True, type=(FILE, int), help="A model, and how many openings for each sampling.")
@click.option("--asked", multiple=True, type=(FILE, int), help="A chat model, and how many requests to put to it.")
@click.option("--answers", "vocabularies", multiple=True, type=(FILE, int), help="A model, and how many right answers.")
@click.option("--long", multiple=True, type=FILE, help="A model in whose vocabulary to replay the long answers.")
@click.option("--rerun", is_flag=True, help="Run the models under the default too, rather than replay their runs.")
@split_option
@cache_option
@threads_option
def stop(
    models: Counted,
    sampled: Counted,
    asked: Counted,
    vocabularies: Counted,
    long: tuple[Path, ...],
    rerun: bool,
    split: str,
    cache: Path,
    threads: int,
) -> None:
    """The default beside `off`: on openings, on requests for repetitive text, and on right answers to those."""
    endings = (f"{kind}, cut" for kind in ("End late", "Cycling", "Drifting", "Relapsing"))
    row("Runs", "Count", "End in time", "With an alarm", "Changed", *endings)
    load = partial(runs.Model, cache=cache, threads=threads)

    def compare(label: str, model: runs.Model, plain: list[runs.Run], default: list[runs.Run] | None = None) -> None:
        pairs = list(zip(plain, default or map(model.replay, plain), strict=True))
        ending = [(off, run) for off, run in pairs if runs.ends_within_horizon(off)]
        alarms = sum(runs.first_alarm(off) is not None for off, _ in ending)
        repetitive = (partial(is_kind, model=model) for is_kind in (runs.is_drifting, runs.is_relapsing))
        kinds = (runs.ends_late, runs.is_cycling, *repetitive)
        cuts = ([run.finish_reason == "loop" for off, run in pairs if is_kind(off)] for is_kind in kinds)
        shares = (f"{sum(cut)}/{len(cut)}" if cut else "" for cut in cuts)
        row(f"{model.name}: {label}", len(pairs), len(ending), alarms, sum(off != run for off, run in ending), *shares)

    def run_and_compare(label: str, model: runs.Model, prompts: list[str], **options: Any) -> None:
        plain = model.generate(prompts, runs.LENGTH, **options)
        if rerun:
            compare(label, model, plain, model.generate(prompts, runs.LENGTH, "stop", **options))
        else:
            compare(label, model, [model.in_full(run, **options) for run in plain])

    def replay_answers(label: str, model: runs.Model, pairs: list[tuple[str, str]]) -> None:
        compare(label, model, [run for pair in pairs if (run := model.answered(*pair))])

    for path, count in models:
        run_and_compare("openings", load(path), runs.openings(split, count))
    for path, count in sampled:
        for name, options in runs.SAMPLINGS.items():
            run_and_compare(name, load(path), runs.openings(split, count), **options)
    for path, count in asked:
        model = load(path)
        run_and_compare("requests", model, [model.as_chat(request) for request, _ in answers.repetitive(split, count)])
        simple = model.generate(list(map(model.as_chat, answers.SIMPLE_REQUESTS)), runs.SHORT_LENGTH)
        compare("its own answers", model, [run for run in simple if run.finish_reason == "eos"])
    for path, count in vocabularies:
        replay_answers("right answers", load(path), answers.repetitive(split, count))
    for path in long:
        replay_answers("long answers", load(path), answers.long(split))


@main.command()
@models_option
@click.option("--judge", required=True, type=FILE, help="The GGUF that scores the texts.")
@click.option("--judged", default=8, show_default=True, help="Texts scored for each model and remedy.")
@click.option("--most", default=1000, help="Looping prompts for each model.")
@click.option("--remedy", "remedies", multiple=True, type=click.Choice(list(runs.REMEDIES)), help="Default: all.")
@split_option
@cache_option
@threads_option
def escape(
    models: Counted,
    judge: Path,
    judged: int,
    most: int,
    remedies: tuple[str, ...],
    split: str,
    cache: Path,
    threads: int,
) -> None:
    """The remedies side by side, on the openings that loop under greedy decoding."""
    scorer = runs.Model(judge, cache, threads)
    writers = [(runs.Model(model, cache, threads), count) for model, count in models]
    prompts = [(writer, runs.looping(writer, split, count)[:most]) for writer, count in writers]
    row("Remedy", "Ends in a loop", "12 words three times", "Distinct 4-grams", "Perplexity", "Of new text")
    for remedy in remedies or runs.REMEDIES:
        options = {"ignore_eos": True, **runs.REMEDIES[remedy]}
        by_model = [writer.generate(looping, runs.SHORT_LENGTH, **options) for writer, looping in prompts]
        written = [*model_runs for model_runs in by_model]
        stuck, thrice = (
            share(sum(map(test, written)), len(written)) for test in (runs.still_loops, runs.has_12_words_thrice)
        )
        distinct = sum(runs.distinct_4grams(run.tokens) for run in written) / len(written)
        scores = scorer.perplexities([run for model_runs in by_model for run in model_runs[:judged]])
        row(remedy, stuck, thrice, f"{distinct:.3f}", *scores)


@main.command()
@click.argument("model", type=FILE)
@click.argument("prose", type=FILE, required=False)
@click.option(
    "--verdict", default=1025, show_default=True, help="Of its tokens, those timed without drafts; 0 skips it."
)
@threads_option
def cost(model: Path, prose: Path | None, verdict: int, threads: int) -> None:
    """CPU time: of the default's watch on PROSE as a share of one of MODEL's tokens, and of a verdict."""
    with LLM(model, n_threads=threads, n_ctx=2048) as llm:
        if prose:
            watch, token = costs.of_watching(llm, prose.read_text("utf-8")), costs.of_a_token(llm)
            print(f"watching takes {watch * 1e6:.1f} us, {watch / token:.2%} of a token of {token * 1e3:.2f} ms")
        if verdict:
            drafted, plain = costs.of_a_verdict(llm, True), costs.of_a_verdict(llm, False, verdict)
            print(f"a verdict takes {drafted:.2f} s, {drafted / plain:.2f} of the {plain:.2f} s without drafts")


main()
