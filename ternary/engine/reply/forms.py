"""From a request's options, and the model's template, to the form of its reply."""

from functools import cached_property

from ternary.chat_template import ChatTemplate
from ternary.chat_template.messages import Messages
from ternary.chat_template.prompts import Prompter, begun_reply
from ternary.chat_template.sources import TURN_ENDS
from ternary.chat_template.tags import CALL, END_CALL, END_THINK, THINK
from ternary.engine.options import ChatOptions, GenerationOptions
from ternary.engine.reply.form import Calls, Form, Reasoning
from ternary.engine.reply.tags import Tag
from ternary.errors import TernaryError
from ternary.tokenizer import Tokenizer
lazy from ternary.engine.schemas import Grammar, Grammars
lazy from ternary.engine.tools.grammar import CallGrammar, untagged_call
lazy from ternary.engine.tools.toolset import Toolset

_TAIL_TOKENS = 16  # of a prompt, in which a tag at its end is looked for


class Forms:
    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int) -> None:
        self._known_tokenizer, self._vocabulary = tokenizer, vocabulary

    def plain(self, options: GenerationOptions) -> Form:
        return Form(options.stops, self._answer(options))

    def chat(self, options: ChatOptions, prompter: Prompter, messages: Messages, prompt: list[int]) -> Form:
        template, offer, answer = prompter.template, options.offer, self._answer(options)
        begun = begun_reply(messages, template)
        content = begun["content"] if begun else ""
        if answer and content and not answer.follow().accepts(content.encode()):
            raise TernaryError(f"the last message, which is to be continued, does not fit {answer.what}")
        is_constrained = bool(answer or offer.is_required)
        reasoning = None if content else self._reasoning(options, template, prompt, bool(begun), is_constrained)
        calls = self._calls(options, prompter, bool(answer)) if offer.callable else None
        call_token = prompter.abilities.call_token if offer.definitions and not calls else None
        stops = [*options.stops]
        if (turn_end := TURN_ENDS.get(template.source)) and template.token_of(turn_end) is None:
            stops.append(turn_end)
        return Form(stops, answer, reasoning, calls, () if call_token is None else [call_token], begun)

    def _answer(self, options: GenerationOptions) -> Grammar | None:
        if options.json_schema is not None:
            return self._grammars.json_schema(options.json_schema)
        if options.regex is not None:
            return self._grammars.regex(options.regex)
        return None if options.grammar is None else self._grammars.gbnf(options.grammar)

    def _reasoning(
        self, options: ChatOptions, template: ChatTemplate, prompt: list[int], continues: bool, is_constrained: bool
    ) -> Reasoning | None:
        if not template.reasons:
            return None
        opening, closing = (Tag(tag.encode(), template.token_of(tag)) for tag in (THINK, END_THINK))
        tail = b"".join(map(self._tokenizer.spelling, prompt[-_TAIL_TOKENS:])).rstrip()
        begun = continues or tail.endswith(opening.text)
        budget = 0 if options.thinks is False else None if options.reasoning_budget == -1 else options.reasoning_budget
        may_open = not begun and not (is_constrained and (budget == 0 or tail.endswith(closing.text)))
        grammar = None
        if may_open and is_constrained:
            grammar = self._grammars.lark("the reasoning", f'start: {self._in_lark(THINK, template)} "\\n"*')
        encode = self._tokenizer.encode_continuation
        separator = encode("\n\n")
        closing_ids = encode(f"\n{END_THINK}") if closing.token is None else [*encode("\n"), closing.token]
        return Reasoning(
            opening if may_open else None, closing, begun, budget, closing_ids + separator, separator, grammar
        )

    def _calls(self, options: ChatOptions, prompter: Prompter, has_answer: bool) -> Calls:
        grammars, offer, template = self._grammars, options.offer, prompter.template
        native = prompter.abilities.call_syntax
        start, end = (self._in_lark(tag, template) if native else f'"{tag}"' for tag in (CALL, END_CALL))
        is_free = not offer.is_required and not has_answer

        def compiled() -> tuple[Toolset, Grammar]:
            tools = Toolset(offer.callable, native)
            return tools, CallGrammar(tools, start, end, offer.is_parallel, may_be_empty=is_free).compile(grammars)

        tools, grammar = grammars.remembered((offer.key, is_free), compiled)
        opening = Tag(CALL.encode(), prompter.abilities.call_token)
        untagged = untagged_call(tools) if is_free and not native else None
        return Calls(opening, tools, grammar, offer.is_required, offer.is_parallel, untagged)

    def _in_lark(self, tag: str, template: ChatTemplate) -> str:
        token = template.token_of(tag)
        return f"<[{token}]>" if token in self._tokenizer.control_ids else f'"{tag}"'

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._known_tokenizer is None:
            raise TernaryError("the model has no tokenizer, so it cannot follow a schema or a grammar")
        return self._known_tokenizer

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._vocabulary)
