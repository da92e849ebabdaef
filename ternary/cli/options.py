"""Options that several commands share, with llama.cpp's names."""

import json
import os
import re
from typing import Any
lazy import dataclasses

import click

from ternary.cli import inputs, sources, terminal
from ternary.cli.command import Command as Command
from ternary.cli.command import Decorator as Decorator
from ternary.cli.command import together
from ternary.errors import TernaryError
lazy from ternary.chat_template import NAMED_TEMPLATES
lazy from ternary.engine.options import GenerationOptions
lazy from ternary.llm import LLM

Values = dict[str, Any]
REASONING = ("enable_thinking", "reasoning_budget", "reasoning_effort", "chat_template_kwargs")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


def _template_variables(_context: click.Context, _option: click.Parameter, text: str | None) -> Values | None:
    if text is None:
        return None
    if not isinstance(variables := parse_json("--chat-template-kwargs", text), dict):
        raise click.UsageError('--chat-template-kwargs takes a JSON object, such as {"enable_thinking": false}')
    return variables


model_path = sources.model_options()
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
file_layout = together(
    click.option("--kernel-config", metavar="FILE", help="bitnet.cpp's kernel_config.ini, for TL1 and TL2 tile sizes."),
    click.option(
        "--i2s-layout", type=click.Choice(["x86", "arm"]), help="Where an i2_s file was quantized. [detected]"
    ),
)
ignore_keys = click.option(
    "--ignore-key", "ignore_keys", multiple=True, metavar="KEY", help="Read the file as if it lacked this key."
)
model_settings = together(
    click.option("--full-head", is_flag=True, help="Compute every logit, rather than screening the output head."),
    file_layout,
    ignore_keys,
)
model = together(
    model_path,
    click.option("-t", "--threads", "n_threads", type=int, help="Threads. [the fast physical cores]"),
    model_settings,
)
context = click.option("-c", "--ctx-size", "n_ctx", type=int, help="Context size; 0 is the model's own. [up to 32768]")
chat_template = click.option(
    "--chat-template",
    "--chat-template-file",
    metavar="TEMPLATE",
    help="chatml, llama3, a Jinja chat template, or a file that holds one.",
)
on_loop = click.option(
    "--on-loop", type=click.Choice(["stop", "escape", "warn", "off"]), help="What to do about a repetition loop. [stop]"
)
draft = click.option("--draft/--no-draft", default=True, help="Check guessed tokens in one pass; same output. [on]")
prompt = together(
    click.option("-p", "--prompt", help="The text."),
    click.option("-f", "--file", metavar="FILE", help="A UTF-8 file that holds the text; - is standard input."),
    click.option("-e", "--escape/--no-escape", help=r"Read \n, \t and the like in -p and -r as escapes."),
)
special = click.option(
    "--special/--no-special",
    "--parse-special/--no-parse-special",
    default=True,
    help="Whether the prompt may spell control tokens. [it may]",
)
sampling = together(
    click.option("-n", "--n-predict", "--predict", "max_tokens", type=int, help="Most tokens to write. [no limit]"),
    click.option("-s", "--seed", type=int, help="Repeats a run exactly. [-1, random]"),
    click.option("--temp", "-temp", "--temperature", "temperature", type=float, help="0 is greedy. [0.8]"),
    click.option("--top-k", type=int, help="0 is off. [40]"),
    click.option("--top-p", type=float, help="1 is off. [0.95]"),
    click.option("--min-p", type=float, help="0 is off. [0.05]"),
    click.option("--typical", "--typical-p", "typical_p", type=float, help="[1, off]"),
    click.option("--repeat-penalty", type=float, help="[1, off]"),
    click.option("--frequency-penalty", type=float, help="[0, off]"),
    click.option("--presence-penalty", type=float, help="[0, off]"),
    click.option("--repeat-last-n", type=int, help="Tokens that penalties look at; -1 is all. [64]"),
    click.option("--dry-multiplier", type=float, help="[0, off]"),
    click.option("--dry-base", type=float, help="[1.75]"),
    click.option("--dry-allowed-length", type=int, help="[2]"),
    click.option("--dry-penalty-last-n", type=int, help="[-1, all]"),
    click.option(
        "--dry-sequence-breaker", "dry_sequence_breakers", multiple=True, help="Replaces the defaults; or none."
    ),
    click.option("-l", "--logit-bias", multiple=True, metavar="ID(+/-)BIAS", help="For example 15043+1 or 15043-inf."),
    click.option("-r", "--reverse-prompt", "--stop", "stop", multiple=True, help="Stop before this text."),
    click.option("--ignore-eos", is_flag=True, help="Never choose the end of the text."),
)
generation = together(
    sampling,
    on_loop,
    click.option(
        "-j",
        "-jf",
        "--json-schema",
        "--json-schema-file",
        metavar="SCHEMA",
        help="Write JSON that fits this schema, or the one in this file.",
    ),
    click.option("--grammar", metavar="GBNF", help="Write text that fits this grammar."),
    click.option("--grammar-file", metavar="FILE", help="The same, from a file."),
    click.option("--regex", metavar="PATTERN", help="Write text that matches this regular expression."),
    draft,
)
reasoning = together(
    click.option(
        "-rea",
        "--reasoning",
        "enable_thinking",
        type=click.Choice(["on", "off", "auto"]),
        callback=lambda _context, _option, value: {"on": True, "off": False}.get(value),
        help="Whether the model thinks before it answers. [auto: as its template says]",
    ),
    click.option(
        "--reasoning-budget",
        type=click.IntRange(min=-1),
        callback=lambda _context, _option, value: None if value == -1 else value,
        metavar="N",
        help="Close the reasoning after N tokens, and answer. [-1, no limit]",
    ),
    click.option(
        "--reasoning-effort",
        callback=lambda _context, _option, value: None if value == "default" else value,
        metavar="LEVEL",
        help="For templates that take one, such as low or high.",
    ),
    click.option(
        "--chat-template-kwargs",
        callback=_template_variables,
        metavar="JSON",
        help="More variables for the chat template.",
    ),
)


def load_model(values: Values) -> LLM:
    """Takes the model's options out of `values`. The model is closed when the command ends."""
    names = (
        "n_threads",
        "n_ctx",
        "n_parallel",
        "full_head",
        "kernel_config",
        "i2s_layout",
        "ignore_keys",
        "chat_template",
    )
    settings = {name: values.pop(name) for name in names if name in values}
    if (template := settings.get("chat_template")) and template not in NAMED_TEMPLATES:
        settings["chat_template"] = text_or_file(template, f"a Jinja template, nor one of {', '.join(NAMED_TEMPLATES)}")
    llm = LLM(sources.resolve(values.pop("model")), **settings)
    if llm.n_threads < (settings["n_threads"] or 0):
        terminal.note(f"-t {settings['n_threads']} lowered to {llm.n_threads}, the CPUs that this process may use")
    return click.get_current_context().with_resource(llm)


def take_prompt(values: Values) -> str | None:
    """-p and then -f, with an empty line between them; None if there is neither."""
    text, file = values.pop("prompt"), values.pop("file")
    if values.pop("escape"):
        text = text and unescaped(text)
        values.update({"stop": [unescaped(stop) for stop in values["stop"]]} if "stop" in values else {})
    if file is None:
        return text
    if not (document := inputs.read_document(file)) and text:
        terminal.note(f"-f {file} is empty, so the prompt is only -p")
    return inputs.joined(text, document)


def take_reasoning(values: Values) -> Values:
    """The keywords for `chat` that the flags of `reasoning` gave, taken out of `values`."""
    return {name: value for name in REASONING if (value := values.pop(name, None)) is not None}


def take_generation(values: Values) -> Values:
    """Checked keywords for `generate`, taken out of `values`, so that a bad one is reported before loading."""
    taken = {field.name: values.pop(field.name, None) for field in dataclasses.fields(GenerationOptions)}
    given = {name: value for name, value in taken.items() if value not in (None, ())}
    for name, unset in (("seed", -1), ("max_tokens", -2)):
        if given.get(name) == unset:
            del given[name]
    for name in given.keys() & {"top_k", "temperature"}:  # llama.cpp reads negative values as 0
        given[name] = max(given[name], 0)
    while "none" in (breakers := given.get("dry_sequence_breakers", ())):  # as in llama.cpp, it clears those before it
        given["dry_sequence_breakers"] = breakers[breakers.index("none") + 1 :]
    if "logit_bias" in given:
        given["logit_bias"] = _logit_bias(given["logit_bias"])
    if "json_schema" in given:
        given["json_schema"] = text_or_file(given["json_schema"], "a JSON schema")
    if (file := values.pop("grammar_file", None)) is not None:
        if "grammar" in given:
            raise click.UsageError("give --grammar or --grammar-file, not both")
        given["grammar"] = inputs.read_text(file)
    return given | {"on_loop": GenerationOptions(**given).on_loop}


def text_or_file(value: str, kind: str) -> str:
    """Templates and schemas always have a brace, and tools are a list."""
    if value == "-" or os.path.exists(value):
        return inputs.read_text(value)
    if "{" not in value and not value.startswith("["):
        raise TernaryError(f"{value!r} is neither a file nor {kind}")
    return value


def parse_json(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{flag} is not JSON: {error}") from None


def unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)


def _logit_bias(entries: tuple[str, ...]) -> dict[int, float]:
    biases: dict[int, float] = {}
    for entry in entries:
        match = re.fullmatch(r"(\d{1,9})([+-](?:inf|\d+\.?\d*|\.\d+))", entry.strip())
        if not match:
            raise click.UsageError(f"--logit-bias takes an id, a sign and a number, such as 15043-1.5, not {entry!r}")
        biases[int(match[1])] = biases.get(int(match[1]), 0) + float(match[2])
    return biases
