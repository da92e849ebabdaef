"""Bonsai 2's `prism.hadamard.*` keys: which matrices were stored for a rotated input, and by which rotation."""

import re
from collections.abc import Mapping

import numpy as np

from ggufio import Tensor
from ternary.errors import TernaryError
from ternary.kernels import records
from ternary.kernels.layout import Rotation
from ternary.model.keys import Keys
from ternary.model.names import EMBEDDING, HEAD

PREFIX, GROUPED_KEY = "prism.hadamard", "gdn_v_grouped"
_ARCHITECTURES = ("llama", "qwen3", "qwen35")
_ROTATABLE = re.compile(r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)|ssm_out))\.weight")


def read_rotations(
    keys: Keys, architecture: str, tensors: Mapping[str, Tensor], skipped: tuple[str, ...] = ()
) -> dict[str, Rotation]:
    """By the name of the tensor. The embedding's rows are rotated back; as a tied head it is like any other matrix.

    Tensors whose names start with one of `skipped` are never run.
    """
    if not keys:
        return {}
    if architecture not in _ARCHITECTURES:
        raise TernaryError(f"{PREFIX} keys are supported under {', '.join(_ARCHITECTURES)}, not under {architecture}")
    version = keys.choice("version", (1, 2))
    keys.choice("tied_output", (version == 2,), False)
    keys.choice("transform", ("normalized-sylvester-walsh-hadamard",))
    groups_value_heads(keys)  # checked here too, for a model without delta layers
    keys.choice("axis", ("input-last-dimension",))
    block = keys.integer("block_size", records.MAX_WIDTH)
    if block.bit_count() != 1:
        raise keys.refusal("block_size", "a power of two")
    signs, rotations = _read_signs(keys), dict[int, Rotation]()
    widths = {name: tensors[name].shape[-1] for name in _read_names(keys, version, tensors, skipped)}
    for name, width in widths.items():
        if width % block or width > records.MAX_WIDTH:
            raise keys.refusal("block_size", f"a divisor of the {width} columns of {name}")
        if signs is not None and width not in signs:
            raise keys.refusal("sign_widths", f"a list that has the {width} columns of {name}")
        if width not in rotations:
            rotations[width] = Rotation.from_signs(block, np.ones(width) if signs is None else signs[width])
    return {name: rotations[width] for name, width in widths.items()}


def groups_value_heads(keys: Keys) -> bool:
    """Whether a rotated `ssm_out` takes the value heads of one key head side by side."""
    return keys.choice(GROUPED_KEY, (True, False), False)


def _read_names(keys: Keys, version: int, tensors: Mapping[str, Tensor], skipped: tuple[str, ...]) -> list[str]:
    names, inverse = keys.strings("weight_names"), keys.strings("inverse_weight_names", [])
    if not names or len(set(names)) != len(names):
        raise keys.refusal("weight_names", "a list of one or more different names")
    names = [name for name in names if not name.startswith(skipped)]
    for name in names:
        if name not in tensors or not _ROTATABLE.fullmatch(name):
            cause = "which cannot be rotated" if name in tensors else "which the file lacks"
            raise TernaryError(f"{PREFIX}.weight_names lists the tensor {name[:80]!r}, {cause}")
    if inverse not in ([], [EMBEDDING]):
        raise TernaryError(f"{PREFIX}.inverse_weight_names may list only {EMBEDDING}")
    if (bool(inverse) and HEAD not in tensors) != (version == 2):
        raise TernaryError(f"{PREFIX}.version must be 2 if, and only if, a rotated {EMBEDDING} is also the head")
    return names + inverse


def _read_signs(keys: Keys) -> dict[int, np.ndarray] | None:
    if keys.choice("sign_mode", ("explicit", "identity")) == "identity":
        keys.pass_over(["sign_widths", "sign_values"])
        return None
    widths, values = keys.integers("sign_widths").tolist(), keys.integers("sign_values")
    if not widths or min(widths) < 1 or len(set(widths)) != len(widths) or sum(widths) != len(values):
        raise keys.refusal("sign_widths", f"a list of different widths that add up to the {len(values)} signs")
    if not np.isin(values, (-1, 1)).all():
        raise keys.refusal("sign_values", "a list of 1 and -1")
    return dict(zip(widths, np.split(values, np.cumsum(widths)[:-1]), strict=True))
