"""Read GGUF files, with the ternary and low-bit tensor types of llama.cpp and its forks. Needs only NumPy."""

from ggufio.errors import GGUFError
from ggufio.file import GGUFFile, split_names
from ggufio.header import ValueType
from ggufio.strings import StringArray
from ggufio.tensor import Tensor
from ggufio.tile_sizes import Tiles
from ggufio.types import TYPES, Codes, TensorType

__all__ = [
    "TYPES",
    "Codes",
    "GGUFError",
    "GGUFFile",
    "StringArray",
    "Tensor",
    "TensorType",
    "Tiles",
    "ValueType",
    "split_names",
]
