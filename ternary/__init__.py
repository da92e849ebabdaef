"""Fast CPU inference for ternary and low-bit language models."""

# Lazily, so that `ternary --help` loads neither NumPy nor LLVM.
lazy from ternary.engine.options import ChatOptions, GenerationOptions
lazy from ternary.engine.results import CallDelta, Progress, Result, Timings, TokenLogprob, ToolCall
lazy from ternary.engine.stream import Stream
lazy from ternary.errors import ContextError, TernaryError
lazy from ternary.evaluation.perplexity import Perplexity
lazy from ternary.evaluation.scores import Score
lazy from ternary.llm import LLM
lazy from ternary.loops import Loop, find_loop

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
