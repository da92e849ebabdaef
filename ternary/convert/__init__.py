"""Convert a Hugging Face checkpoint, or another GGUF file, to GGUF."""

from ternary.convert.conversion import convert
from ternary.convert.quantize import TARGETS

__all__ = ["TARGETS", "convert"]
