"""Activation functions, lane by lane."""

import math

from ternary.kernels.source.values import F32, Value
from ternary.kernels.source.vector import Emitter

_LOG2_E = math.log2(math.e)


def exp(e: Emitter, x: Value) -> Value:
    return e.exp2(x * _LOG2_E)


def sigmoid(e: Emitter, x: Value) -> Value:
    return 1.0 / (1.0 + e.exp2(x * -_LOG2_E))


def silu(e: Emitter, x: Value) -> Value:
    return x / (1.0 + e.exp2(x * -_LOG2_E))


def gelu(e: Emitter, x: Value) -> Value:
    """The tanh form, since (1 + tanh(y)) / 2 is sigmoid(2y)."""
    return x * sigmoid(e, x * (1.0 + x * x * 0.044715) * math.sqrt(8 / math.pi))


def softplus(e: Emitter, x: Value) -> Value:
    """max(x, 0) + log(1 + y) with y = exp(-|x|), which cannot overflow. log(1 + y) is 2 atanh(y / (2 + y))."""
    y = e.exp2(x.magnitude() * -_LOG2_E)
    z = y / (y + 2.0)
    series = e.full(F32, 0)
    for power in range(15, 0, -2):
        series = e.fma(series, z * z, e.full(F32, 2 / power))
    return e.fma(series, z, x.at_least(0.0))
