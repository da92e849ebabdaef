"""Text to token ids and back, from a GGUF file's metadata."""

from ternary.tokenizer.tokenizer import Tokenizer
from ternary.tokenizer.vocabulary import has_tokenizer

__all__ = ["Tokenizer", "has_tokenizer"]
