"""Fast CPU inference for ternary and low-bit language models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ternary.engine.options import ChatOptions, GenerationOptions
    from ternary.engine.results import CallDelta, Progress, Result, Timings, TokenLogprob, ToolCall
    from ternary.engine.stream import Stream
    from ternary.errors import ContextError, TernaryError
    from ternary.evaluation.perplexity import Perplexity
    from ternary.evaluation.scores import Score
    from ternary.llm import LLM
    from ternary.loops import Loop, find_loop

__all__ = [
    "LLM",
    "CallDelta",
    "ChatOptions",
    "ContextError",
    "GenerationOptions",
    "Loop",
    "Perplexity",
    "Progress",
    "Result",
    "Score",
    "Stream",
    "TernaryError",
    "Timings",
    "TokenLogprob",
    "ToolCall",
    "find_loop",
]
# Imported on first use, so that `ternary --help` loads neither NumPy nor LLVM.
_MODULES = ("errors", "loops", "engine.options", "engine.results", "evaluation.scores", "evaluation.perplexity", "llm")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"ternary.{module}"), name, None):
                return found
    raise AttributeError(f"module 'ternary' has no attribute {name!r}")
