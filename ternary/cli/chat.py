"""`ternary chat`"""

import sys
from typing import Any

import click

from ternary.cli import inputs, options, terminal
from ternary.cli.command import together
from ternary.cli.conversation import Conversation
from ternary.cli.keyboard import END_OF_INPUT, Keyboard
from ternary.errors import TernaryError

_HELP = (
    "/clear  forgets the conversation, but not the system prompt",
    f"/exit   leaves, as does {END_OF_INPUT}",
    "/help   shows this",
    "Ctrl-C stops a reply. A line that ends in \\ goes on, and pasted lines are one message.",
)

flags = together(
    click.option("-st", "--single-turn", is_flag=True, help="Answer one message, made of -p, -f and what is piped in."),
    click.option("-sys", "--system-prompt", metavar="TEXT", help="The system prompt."),
    click.option("-sysf", "--system-prompt-file", metavar="FILE", help="A UTF-8 file that holds it."),
    options.chat_template,
    options.reasoning,
    click.option("--tools", metavar="FILE", help="Offer this JSON list of tools for one turn, and print the calls."),
    click.option("--tool-choice", metavar="CHOICE", help="auto, none, required, or a tool's name. [auto]"),
    click.option("-i", "-if", "--interactive", "--interactive-first", is_flag=True, hidden=True),
)


@click.command(cls=options.Command)
@options.model
@options.context
@options.prompt
@flags
@options.generation
@click.option("-cnv", "--conversation", is_flag=True, hidden=True, expose_value=False)
@options.as_json
def chat(**values: Any) -> None:
    """Talk with a model, or ask it one question.

    For example: ternary chat -m MODEL -st -p "Summarise this" < memo.txt

    With -st or -sys, -p and -f are the first message. Otherwise either is the system prompt.
    """
    converse(values)


def converse(values: options.Values) -> None:
    single = values["single_turn"] or values["as_json"] or values["tools"] is not None
    both = values["prompt"] is not None and values["file"] is not None
    system, message = _take_system_prompt(values), options.take_prompt(values)
    as_llama_cli = click.get_current_context().info_name == "cli"  # whose -p is always a message
    prompt_is_system = system is None and message is not None and not (single or both or as_llama_cli)
    if prompt_is_system:
        system, message = message, None
    settings = options.take_generation(values) | options.take_reasoning(values) | _take_tools(values)
    conversation = Conversation(options.load_model(values), system, settings, values["as_json"])

    if sys.stdin.isatty() and not (single and message):
        terminal.note(f"{terminal.describe_engine(conversation.llm)}. /help lists the commands; /exit leaves.")
        if prompt_is_system:
            terminal.note("the prompt is the system prompt; with -st or -sys it is the first message")
        return _talk(conversation, message, single)
    if both:
        inputs.mention_unread()
    else:
        message = inputs.joined(message, inputs.piped_document() if message else inputs.read_document("-"))
    if message and message.strip():
        conversation.answer(message)
        if not both:
            inputs.check_nothing_came_late()
    elif single:
        raise click.UsageError("there is no message: give -p or -f, or pipe one in")
    else:
        hint = "; the prompt was the system prompt, and -st makes it the question" * prompt_is_system
        terminal.note(f"standard input held no message{hint}")


def _talk(conversation: Conversation, first: str | None, single: bool) -> None:
    keyboard = Keyboard()
    while True:
        try:
            message, first = first or _next_message(keyboard, conversation), None
            conversation.answer(message)
            if single:
                return
        except EOFError:
            return
        except (KeyboardInterrupt, TernaryError) as error:
            if single:
                raise
            terminal.note(f"error: {error}" if isinstance(error, TernaryError) else "")


def _next_message(keyboard: Keyboard, conversation: Conversation) -> str:
    """Carries out the commands that come before it."""
    while True:
        try:
            message = keyboard.message()
        except EOFError:
            terminal.note("")
            raise
        match message.strip():
            case "/exit":
                raise EOFError
            case "/clear":
                conversation.clear()
                terminal.note("the conversation is cleared")
            case "/help":
                for line in _HELP:
                    terminal.note(line)
            case text if text:
                return message


def _take_system_prompt(values: options.Values) -> str | None:
    text, file = values.pop("system_prompt"), values.pop("system_prompt_file")
    if text is not None and file is not None:
        raise click.UsageError("give -sys or -sysf, not both")
    if file is not None:
        return inputs.read_document(file)
    return options.unescaped(text) if text and values["escape"] else text


def _take_tools(values: options.Values) -> options.Values:
    source, choice = values.pop("tools"), values.pop("tool_choice")
    if source is None:
        if choice is not None:
            raise click.UsageError("--tool-choice needs --tools")
        return {}
    tools = options.parse_json("--tools", options.text_or_file(source, "a JSON list of tools"))
    if not isinstance(tools, list):
        raise click.UsageError('--tools takes a JSON list, such as [{"type": "function", "function": {"name": ...}}]')
    return {"tools": tools, "tool_choice": choice}
