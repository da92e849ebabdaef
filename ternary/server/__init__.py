"""An OpenAI-compatible server over one LLM, and perhaps a second for embeddings."""

from ternary.server.guard import Access
from ternary.server.runner import listen, run_server
from ternary.server.settings import Settings

__all__ = ["Access", "Settings", "listen", "run_server"]
