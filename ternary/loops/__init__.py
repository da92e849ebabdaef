"""Repetition loops: finding them in token ids, cutting them, and steering out of them."""

from ternary.loops.detector import LoopDetector, find_loop
from ternary.loops.record import Loop

__all__ = ["Loop", "LoopDetector", "find_loop"]
