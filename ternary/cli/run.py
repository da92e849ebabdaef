"""`ternary run`"""

from typing import Any

import click

from ternary.cli import chat, inputs, options, terminal
from ternary.errors import TernaryError
lazy from ternary import LLM, Result

_NEED_A_CHAT = ("system_prompt", "system_prompt_file", "tools", "tool_choice")
_SHAPE_A_CHAT = ("chat_template", *options.REASONING)


@click.command(cls=options.Command)
@options.model
@options.context
@options.prompt
@options.generation
@click.option("--logprobs", type=int, metavar="N", help="With --json: log-probabilities, with the N best alternatives.")
@options.special
@click.option("--display-prompt/--no-display-prompt", default=True, help="Print the prompt before the text. [on]")
@click.option(
    "-cnv/-no-cnv",
    "--conversation/--no-conversation",
    default=None,
    help="Be `ternary chat`, which the options below are for. -st, -sys and --tools imply it.",
)
@chat.flags
@options.as_json
def run(special: bool, display_prompt: bool, conversation: bool | None, **values: Any) -> None:
    """Continue a prompt: -p, -f, or else what is piped in."""
    if values["logprobs"] is not None and not values["as_json"]:
        raise click.UsageError("--logprobs needs --json")
    if conversation is None:  # as in llama-completion, a template with no prompt also starts a chat
        no_prompt = values["prompt"] is None and values["file"] is None
        conversation = values["single_turn"] or bool(_given(values, _NEED_A_CHAT + _SHAPE_A_CHAT * no_prompt))
    if conversation:
        return chat.converse(values)
    if flags := _given(values, _NEED_A_CHAT) or "-i" * values["interactive"]:
        raise click.UsageError(f"a raw prompt cannot take {flags}: use -cnv, or `ternary chat`")
    if flags := _given(values, _SHAPE_A_CHAT):
        terminal.note(f"a raw prompt has no use for {flags}; -st sends the prompt as a chat message")

    prompt, settings = options.take_prompt(values), options.take_generation(values)
    llm = options.load_model(values)
    terminal.report_file_options(llm, settings)
    if prompt is not None:  # standard input is left alone: a shell's `while read` may be going through it
        inputs.mention_unread()
    text = inputs.piped_document() if prompt is None else prompt
    if values["as_json"]:
        result = llm.generate(text, special=special, **settings)
        terminal.write_result(result)
    else:
        with llm.stream(text, special=special, **settings) as stream:
            # The prompt waits for the first piece, so that progress and errors do not cut into it.
            pending = text if display_prompt else ""
            for piece in stream:
                terminal.write(pending + piece)
                pending = ""
            terminal.write(pending + "\n")
            result = stream.wait()
    _report(llm, result, settings)
    if prompt is None:
        inputs.check_nothing_came_late()


def _given(values: options.Values, names: tuple[str, ...]) -> str:
    """The flags among `names` that were given, as a list in words."""
    parameters = click.get_current_context().command.params
    return ", ".join(each.opts[-1] for each in parameters if each.name in names and values[each.name] is not None)


def _report(llm: LLM, result: Result, settings: options.Values) -> None:
    terminal.report_loop(llm, result, settings)
    if result.finish_reason == "eos" and not result.text.strip() and _can_chat(llm):
        terminal.note("the model wrote nothing after this raw prompt; to ask it a question, use `ternary chat -st`")
    timings, full = result.timings, "; the context is full" * (result.finish_reason == "context")
    terminal.summary(
        f"prompt {len(result.prompt_tokens)} tokens at {timings.prompt_tokens_per_second:.1f}/s, "
        f"wrote {len(result.tokens)} at {timings.tokens_per_second:.1f}/s, "
        f"loaded in {timings.load_seconds:.2f} s ({terminal.describe_engine(llm)}){full}"
    )


def _can_chat(llm: LLM) -> bool:
    try:
        return llm.loaded.chat_template is not None
    except TernaryError:
        return False
