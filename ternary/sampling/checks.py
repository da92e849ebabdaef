"""Checks of option values, with errors that name the option."""

import math
import reprlib
from numbers import Integral, Real
from typing import Any

from ternary.errors import TernaryError
from ternary.sampling.candidates import LARGEST_LOGIT

MAX_INTEGER_BITS = 1024  # a seed may be a hash


def brief(value: Any) -> str:
    """A caller's value, short enough for an error message."""
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        return f"a number of more than {MAX_INTEGER_BITS} bits"
    return reprlib.repr(value)


def check_integer(name: str, value: Any, lowest: int, highest: float = math.inf) -> int:
    """Returns a plain int, since NumPy's small integers overflow."""
    whole = isinstance(value, Integral) and not isinstance(value, bool) and int(value).bit_length() <= MAX_INTEGER_BITS
    if not whole or not lowest <= int(value) <= highest:
        wanted = f"{lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
        raise TernaryError(f"{name} must be a whole number, {wanted}, not {brief(value)}")
    return int(value)


def check_number(name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf) -> None:
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if lowest <= number <= highest and abs(number) <= LARGEST_LOGIT:
        return
    if highest < math.inf:
        wanted = f"a number from {lowest:g} to {highest:g}"
    else:
        wanted = "a finite number" if lowest == -math.inf else f"a finite number, {lowest:g} or more"
    raise TernaryError(f"{name} must be {wanted}, not {brief(value)}")
