"""`ternary inspect`, `ternary tokenize` and `ternary convert`"""

import sys
from typing import Any

import click

from ternary.cli import inputs, options, sources, terminal
from ternary.errors import translated_errors
lazy from ggufio import GGUFFile
lazy from ternary.cli.inspection import describe
lazy from ternary.convert import convert as convert_model
lazy from ternary.model.file import open_model
lazy from ternary.tokenizer import Tokenizer


def _open(model: str, **layout: Any) -> GGUFFile:
    with translated_errors():
        return click.get_current_context().with_resource(open_model(sources.resolve(model), **layout))


@click.command(cls=options.Command)
@click.argument("model")
@options.file_layout
@options.ignore_keys
@options.as_json
def inspect(model: str, as_json: bool, **layout: Any) -> None:
    """Show what a file holds, and whether it can run."""
    report = describe(_open(model, **layout))
    if as_json:
        return terminal.write_json(report)
    lines = [
        ("name", report["name"]),
        ("architecture", report["architecture"]),
        ("shape", ", ".join(f"{name} {value}" for name, value in report["shape"].items() if value is not None)),
        ("weights", f"{report['weights']:,} at {report['bits_per_weight']:.2f} bits per weight"),
        *(
            (f"  {name}", f"{kind['tensors']} tensors, {kind['weights']:,} at {kind['bits_per_weight']:.2f} bits")
            for name, kind in report["types"].items()
        ),
    ]
    lines.append(("layers", ", ".join(f"{count} {kind}" for kind, count in report["layers"].items())))
    if rotation := report["rotation"]:
        lines.append(("rotation", f"{rotation['tensors']} tensors, in blocks of {rotation['block']}"))
    if memory := report["memory"]:
        weights, cache, state, checkpoints = (
            f"{memory[f'{part}_bytes'] / 1e6:,.0f} MB" for part in ("weights", "kv_cache", "state", "checkpoint")
        )
        lines.append(("memory", f"{weights} of weights, and {cache} for a full context of {memory['context']}"))
        if memory["state_bytes"]:
            lines.append(("", f"{state} of recurrent state for a sequence, and up to {checkpoints} of checkpoints"))
    lines += [("put right", repair) for repair in report["repairs"]]
    lines.append(("can run", "yes" if report["can_run"] else f"no: {report['problem']}"))
    for label, value in lines:
        if value:  # a file's own strings must not drive the terminal
            terminal.write(f"{label:<14}{''.join(c if c.isprintable() else '?' for c in str(value))}\n")


@click.command(cls=options.Command)
@options.model_path
@options.prompt
@click.option("--bos/--no-bos", default=True, help="Start with BOS, if the model uses one. [on]")
@options.special
@click.option("--stdin", is_flag=True, hidden=True, expose_value=False)
@click.option("--json", "--ids", "as_json", is_flag=True, help="Print the ids as a JSON list.")
def tokenize(model: str, bos: bool, special: bool, as_json: bool, **values: Any) -> None:
    """Show the tokens that `run` would make of a prompt."""
    text = options.take_prompt(values)
    if text is None:
        if sys.stdin.isatty():
            raise click.UsageError("there is no text to tokenize: give -p or -f, or pipe it in")
        text = inputs.read_document("-")
    tokenizer = Tokenizer(_open(model).metadata)
    ids = tokenizer.encode(text, add_bos=bos, special=special)
    if as_json:
        return terminal.write_json(ids)
    pieces = (tokenizer.spelling(token).decode(errors="backslashreplace") for token in ids)
    terminal.write("".join(f"{token:>7} {piece!r}\n" for token, piece in zip(ids, pieces, strict=True)))


@click.command(cls=options.Command)
@click.argument("checkpoint")
@click.option("-o", "--output", required=True, metavar="FILE", help="The GGUF file to write.")
@click.option(
    "--type",
    "type_name",
    required=True,
    type=click.Choice(
        ["i2_s", "tq1_0", "tq2_0", "pq2_0", "ptq1_0", "q2_0", "q1_0", "q8_0", "q4_0", "f16"], case_sensitive=False
    ),
    help="How to store the layers' matrices.",
)
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@options.file_layout
def convert(checkpoint: str, output: str, type_name: str, **settings: Any) -> None:
    """Write a GGUF from a Hugging Face folder, hf:owner/repo, or another GGUF."""
    sources.check_prefix(checkpoint)
    convert_model(checkpoint, output, type_name, progress=True, **settings)
    terminal.note(f"wrote {output}")
