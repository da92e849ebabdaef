"""RoPE's frequencies, from a file's keys: plain, or scaled linearly, by YaRN, or by a factor for each (LongRoPE)."""

import math
from collections.abc import Mapping

import numpy as np

from ggufio import Tensor
from ternary.errors import TernaryError
from ternary.kernels.rope import Rope
from ternary.model.keys import Keys

_FACTORS, _SHORT, _LONG = ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_YARN_KEYS = ["original_context_length", "yarn_beta_fast", "yarn_beta_slow", "yarn_ext_factor", "yarn_attn_factor"]


def read_base(keys: Keys, key: str = "rope.freq_base", default: float = 10000.0) -> float:
    base = keys.real(key, default)
    if base <= 1:
        raise keys.refusal(key, "a number above 1")
    return base


def plain_frequencies(keys: Keys, head_size: int, base: float) -> np.ndarray:
    dimensions = keys.integer("rope.dimension_count", head_size, head_size)
    if dimensions % 2:
        raise keys.refusal("rope.dimension_count", "an even number")
    return base ** (-2 * np.arange(dimensions // 2) / dimensions)


def read_rope(keys: Keys, tensors: Mapping[str, Tensor], head_size: int, adjacent: bool, base: float) -> Rope:
    frequencies = plain_frequencies(keys, head_size, base)
    magnitude = keys.real("rope.scaling.attn_factor", 1.0)
    scaling = keys.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    factor = 1.0 if scaling == "none" or keys.is_unset(factor_key, 0) else keys.real(factor_key)
    if scaling == "yarn":
        stretched = _yarn_ramp(keys, 2 * len(frequencies), base)
        frequencies = frequencies * (1 - stretched + stretched / factor)
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
    else:
        frequencies = frequencies / factor
    # Whichever of these were not read do not apply to this kind of scaling.
    keys.pass_over(["rope.scale_linear", *(f"rope.scaling.{key}" for key in ["factor", "yarn_truncate", *_YARN_KEYS])])
    if scaling == "longrope" or _SHORT in tensors or _LONG in tensors:
        if _SHORT not in tensors or _LONG not in tensors or _FACTORS in tensors:
            raise TernaryError(f"longrope needs both of the tensors {_SHORT} and {_LONG}, and no {_FACTORS}")
        short, long = (frequencies / _divisors(tensors[name], len(frequencies)) for name in (_SHORT, _LONG))
        return Rope(short, adjacent, magnitude, (_original_context(keys), Rope(long, adjacent, magnitude)))
    if _FACTORS in tensors:
        frequencies = frequencies / _divisors(tensors[_FACTORS], len(frequencies))
    return Rope(frequencies, adjacent, magnitude)


def _original_context(keys: Keys) -> int:
    return keys.integer("rope.scaling.original_context_length", 2**32, keys.get("context_length"))


def _yarn_ramp(keys: Keys, dimensions: int, base: float) -> np.ndarray:
    """For each pair: 0 if it turns often enough within the original context to be left alone, 1 if it is slowed."""
    keys.choice("rope.scaling.yarn_ext_factor", (1, -1), 1)  # -1 asks for the default
    keys.choice("rope.scaling.yarn_attn_factor", (1,), 1)
    original = _original_context(keys)

    def pair_turning(times: float) -> float:
        return dimensions * math.log(original / (2 * math.pi * times)) / (2 * math.log(base))

    low = pair_turning(keys.real("rope.scaling.yarn_beta_fast", 32.0))
    high = pair_turning(keys.real("rope.scaling.yarn_beta_slow", 1.0))
    if keys.choice("rope.scaling.yarn_truncate", (True, False), True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(0, low), min(dimensions - 1, high)
    return np.clip((np.arange(dimensions // 2) - low) / max(high - low, 1e-3), 0, 1)


def _divisors(tensor: Tensor, pairs: int) -> np.ndarray:
    if tensor.problem or tensor.shape != (pairs,):
        raise TernaryError(
            tensor.problem or f"tensor {tensor.name} has shape {tensor.shape}, but the metadata implies {(pairs,)}"
        )
    divisors = tensor.floats()
    if not (divisors > 0).all():
        raise TernaryError(f"tensor {tensor.name} is corrupt: it has a factor that is not positive")
    return divisors
