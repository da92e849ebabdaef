"""The sampling defaults that a model file gives under `general.sampling.`, read as llama.cpp reads them."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ternary.errors import TernaryError
from ternary.sampling.options import SamplingOptions

_PREFIX = "general.sampling."
# For each key: its option, and the range outside which a value acts as the nearest one inside.
_OPTIONS: dict[str, tuple[str, float, float]] = {
    "temp": ("temperature", 0, math.inf),
    "top_k": ("top_k", 0, math.inf),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "penalty_repeat": ("repeat_penalty", -math.inf, math.inf),
    "penalty_last_n": ("repeat_last_n", -1, math.inf),
}
_WHOLE = ("top_k", "penalty_last_n")
_CHECKED_APART = ("sequence", "mirostat", "mirostat_tau", "mirostat_eta", "xtc_probability", "xtc_threshold")
# Our chain's order, with the values that turn each stage off.
_STAGES: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "topk": {"top_k": 0},
    "typp": {"typical_p": 1},
    "topp": {"top_p": 1},
    "minp": {"min_p": 0},
    "temperature": {"temperature": 1},
}
_ALIASES = {"nucleus": "topp", "temp": "temperature", "typ": "typp"}
_IDLE_STAGES = ("", "topnsigma", "xtc")  # off unless a value turns them on


def file_defaults(metadata: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The file's value for each option that is not `given`. What the file asks and we cannot do is refused."""
    if given.get("stages") is not None:
        return {}
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    sequence = _sequence(keys)
    _check_supported(keys, sequence)
    defaults = {name: _value(keys, key) for key, (name, *_) in _OPTIONS.items() if key in keys and name not in given}
    for stage, values in _STAGES.items():
        for name, off in values.items():
            if (
                stage not in sequence
                and name not in given
                and defaults.get(name, getattr(SamplingOptions, name)) != off
            ):
                defaults[name] = off
    _check_order(sequence, defaults | dict(given))
    return defaults


def _refusal(key: str, reason: str) -> TernaryError:
    name = (_PREFIX + key)[:100]
    return TernaryError(f"the file's {name} {reason}; to go on without it, use --ignore-key {name} (ignore_keys)")


def _number(keys: Mapping[str, Any], key: str, default: float = 0) -> float:
    value = keys.get(key, default)
    try:
        number = float(value) if isinstance(value, int | float | str | np.number) else math.nan
    except ValueError:
        number = math.nan
    if not abs(number) < 2**63:
        raise _refusal(key, f"must be a number, not {value!r:.40}")
    return number


def _value(keys: Mapping[str, Any], key: str) -> float:
    option, lowest, highest = _OPTIONS[key]
    number = min(max(_number(keys, key), lowest), highest)
    # A float32 stands for its shortest decimal, so that the file's 0.95 acts as a caller's does.
    value: Any = int(number) if key in _WHOLE else float(str(np.float32(number)))
    try:
        SamplingOptions(**{option: value})
    except TernaryError as error:
        raise _refusal(key, f"cannot be used ({error})") from None
    return value


def _sequence(keys: Mapping[str, Any]) -> list[str]:
    text = keys.get("sequence", "")
    if not isinstance(text, str):
        raise _refusal("sequence", "must be a string")
    names = re.sub(r"[-_\s]", "", text.lower()).split(";") if text else [*_STAGES, *_IDLE_STAGES]
    return [_ALIASES.get(name, name) for name in names]


def _check_supported(keys: Mapping[str, Any], sequence: list[str]) -> None:
    for key in keys:
        if key not in _OPTIONS and key not in _CHECKED_APART:
            raise _refusal(key, "is not a sampling setting that this engine knows")
    for name in sequence:
        if name not in _STAGES and name not in _IDLE_STAGES:
            raise _refusal("sequence", f"names the sampler {name[:40]!r}, which this engine lacks")
    if _number(keys, "mirostat"):
        raise _refusal("mirostat", "asks for Mirostat, which this engine lacks")
    # Above a threshold of a half, no two tokens qualify, so XTC removes none.
    if "xtc" in sequence and _number(keys, "xtc_probability") > 0 and _number(keys, "xtc_threshold", 0.1) <= 0.5:
        raise _refusal("xtc_probability", "asks for XTC, which this engine lacks")


def _check_order(sequence: list[str], options: Mapping[str, Any]) -> None:
    """Only the order of the stages that are on matters."""

    def is_on(stage: str) -> bool:
        return any(options.get(name, getattr(SamplingOptions, name)) != off for name, off in _STAGES[stage].items())

    active = [stage for stage in sequence if stage in _STAGES and is_on(stage)]
    if active != [stage for stage in _STAGES if stage in active]:
        raise _refusal("sequence", "puts the samplers in an order that this engine lacks")
