"""What is reported about a loop."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Loop:
    """From index `start` of the generated ids, `period` tokens came `repeats` times. Near cycles give averages."""

    start: int
    period: int
    repeats: int
