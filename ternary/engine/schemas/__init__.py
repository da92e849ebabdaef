"""JSON schemas and other grammars: reading one within limits, following it token by token, and checking the reply."""

from ternary.errors import TernaryError

try:
    from ternary.engine.schemas.grammar import Constraint, Grammar, Grammars
except ModuleNotFoundError as error:
    raise TernaryError(f"JSON schemas need {error.name}, as do tools and grammars, and it is not installed") from None

__all__ = ["Constraint", "Grammar", "Grammars"]
