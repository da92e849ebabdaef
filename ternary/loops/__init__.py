"""Repetition loops: finding them in token ids, and steering out of them."""

from ternary.loops.detector import LoopDetector, find_loop
from ternary.loops.escape import Escape
from ternary.loops.record import Loop

__all__ = ["Escape", "Loop", "LoopDetector", "find_loop"]
