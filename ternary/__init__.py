"""Fast CPU inference for ternary and low-bit language models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ternary.errors import TernaryError
    from ternary.evaluation import Score
    from ternary.generation.options import GenerationOptions
    from ternary.generation.results import Result, Timings, TokenLogprob
    from ternary.generation.stream import Stream
    from ternary.llm import LLM
    from ternary.loops import Loop, find_loop
    from ternary.perplexity import Perplexity

__all__ = [
    "LLM",
    "GenerationOptions",
    "Loop",
    "Perplexity",
    "Result",
    "Score",
    "Stream",
    "TernaryError",
    "Timings",
    "TokenLogprob",
    "find_loop",
]
# Imported on first use, so that `ternary --help` loads neither NumPy nor LLVM.
_MODULES = ("errors", "loops", "generation.options", "generation.results", "evaluation", "perplexity", "llm")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"ternary.{module}"), name, None):
                return found
    raise AttributeError(f"module 'ternary' has no attribute {name!r}")
