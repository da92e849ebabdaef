"""Checks of option values, with errors that name the option."""

import math
from numbers import Integral, Real
from typing import Any

from ternary.errors import TernaryError
from ternary.sampling.candidates import LARGEST_LOGIT


def check_integer(name: str, value: Any, lowest: int, highest: float = math.inf) -> int:
    """Returns a plain int, since NumPy's small integers overflow."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        wanted = f"{lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
        raise TernaryError(f"{name} must be a whole number, {wanted}, not {value!r}")
    return int(value)


def check_number(name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf) -> None:
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if lowest <= number <= highest and abs(number) <= LARGEST_LOGIT:
        return
    if highest < math.inf:
        wanted = f"a number from {lowest:g} to {highest:g}"
    else:
        wanted = "a finite number" if lowest == -math.inf else f"a finite number, {lowest:g} or more"
    raise TernaryError(f"{name} must be {wanted}, not {value!r}")
