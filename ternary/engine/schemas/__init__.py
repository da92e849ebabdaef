"""JSON schemas: reading one within limits, following it token by token, and checking the reply."""

from ternary.errors import TernaryError

try:
    from ternary.engine.schemas.grammar import JsonConstraint, JsonGrammars
except ModuleNotFoundError as error:
    raise TernaryError(f"JSON schemas need {error.name}: install the `json` extra of ternary-llm") from None

__all__ = ["JsonConstraint", "JsonGrammars"]
