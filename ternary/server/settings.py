"""What the server was told when it started."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ternary.engine.loaded import LoadedModel
from ternary.evaluation.vectors import Pooling
from ternary.llm import LLM
from ternary.server.fields import Fields
from ternary.server.options import CONSTRAINTS


@dataclass(frozen=True)
class Settings:
    defaults: Fields = field(default_factory=dict)  # options for the requests that do not give them
    system_prompt: str | None = None  # for the conversations that have none
    aliases: Sequence[str] = ()  # the model's names, in place of its file's
    embedding_model: LLM | None = None
    pooling: Pooling | None = None  # None is the file's own

    def check(self, model: LoadedModel) -> None:
        """Defaults that would fail every request fail the start instead."""
        model.chat_options(self.defaults)
        if on_tokens := {name: self.defaults[name] for name in (*CONSTRAINTS, "logit_bias") if name in self.defaults}:
            model.generation([0], model.options(on_tokens))
