"""generation_config.json's sampling settings, under the keys that llama.cpp's converter gives them."""

from typing import Any

import numpy as np

from ternary.convert.settings import Settings

_FRACTIONS = ("top_p", "min_p", "xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta")
_COUNTS = ("top_k", "penalty_last_n", "mirostat")
_RENAMED = {"temperature": "temp", "repetition_penalty": "penalty_repeat", "penalty_repeat": "penalty_repeat"}


def sampling_metadata(generation: Settings) -> dict[str, Any]:
    keys: dict[str, Any] = {"sequence": generation.get("sequence", str)} if "sequence" in generation.values else {}
    for name in (*_FRACTIONS, *_COUNTS, *_RENAMED):
        if (value := generation.values.get(name)) is None:
            continue
        if type(value) not in (int, float) or not abs(value) < 1 << 31 or (name in _COUNTS and value % 1):
            raise generation.refuse(name, "is not a usable number")
        keys[_RENAMED.get(name, name)] = np.int32(value) if name in _COUNTS else np.float32(value)
    return {f"general.sampling.{key}": value for key, value in keys.items()}
