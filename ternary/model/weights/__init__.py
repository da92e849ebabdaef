"""A model's weights as the kernels read them: immutable, and shared by every sequence."""

from ternary.model.weights.loading import Weights, check_weights, load_weights, resident_bytes

__all__ = ["Weights", "check_weights", "load_weights", "resident_bytes"]
