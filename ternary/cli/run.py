"""`ternary run`"""

from typing import Any

import click

from ternary.cli import chat, options, terminal


@click.command(cls=options.Command)
@options.model
@options.context
@options.prompt
@options.generation
@click.option("--logprobs", type=int, metavar="N", help="With --json: log-probabilities, with the N best alternatives.")
@click.option("--special/--no-special", default=True, help="Whether the prompt may spell control tokens. [it may]")
@click.option("--display-prompt/--no-display-prompt", default=True, help="Print the prompt before the text. [on]")
@click.option("-cnv/-no-cnv", "--conversation/--no-conversation", help="Chat instead, with -p as the system prompt.")
@options.chat_template
@options.as_json
def run(special: bool, display_prompt: bool, conversation: bool, as_json: bool, **values: Any) -> None:
    """Continue a prompt."""
    import dataclasses

    prompt, settings = options.take_prompt(values), options.take_generation(values)
    if "logprobs" in settings and not as_json:
        raise click.UsageError("--logprobs needs --json")
    if conversation and as_json:
        raise click.UsageError("--json cannot be used with -cnv")
    llm = options.load_model(values)
    if conversation:
        return chat.converse(llm, prompt, settings)
    terminal.report_file_options(llm, settings)
    if as_json:
        result = llm.generate(prompt or "", special=special, **settings)
        fields = dataclasses.asdict(result)
        del fields["cached_tokens"], fields["dropped_messages"]
        terminal.write_json(fields)
    else:
        with llm.stream(prompt or "", special=special, **settings) as stream:
            # The prompt waits for the first piece, so that progress and errors do not cut into it.
            pending = (prompt or "") if display_prompt else ""
            for piece in stream:
                terminal.write(pending + piece)
                pending = ""
            terminal.write(pending + "\n")
            result = stream.wait()
    terminal.report_loop(llm, result, settings)
    timings, full = result.timings, "; the context is full" * (result.finish_reason == "context")
    terminal.summary(
        f"prompt {len(result.prompt_tokens)} tokens at {timings.prompt_tokens_per_second:.1f}/s, "
        f"wrote {len(result.tokens)} at {timings.tokens_per_second:.1f}/s, "
        f"loaded in {timings.load_seconds:.2f} s ({terminal.describe_engine(llm)}){full}"
    )
