"""An OpenAI-compatible server over one LLM."""

from ternary.server.runner import listen, run_server

__all__ = ["listen", "run_server"]
