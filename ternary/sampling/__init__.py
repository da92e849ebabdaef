"""Choosing the next token: a chain of small stages, then a draw."""

from ternary.sampling.adjustments import LogitBias, Penalties
from ternary.sampling.candidates import Candidates, Piece, Stage
from ternary.sampling.dry import Dry
from ternary.sampling.filters import MinP, Temperature, TopK, TopP, Typical
from ternary.sampling.options import SamplingOptions
from ternary.sampling.sampler import Sampler

__all__ = [
    "Candidates",
    "Dry",
    "LogitBias",
    "MinP",
    "Penalties",
    "Piece",
    "Sampler",
    "SamplingOptions",
    "Stage",
    "Temperature",
    "TopK",
    "TopP",
    "Typical",
]
