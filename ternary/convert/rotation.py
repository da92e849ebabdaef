"""A rotated checkpoint's hadamard_packing.json, as `prism.hadamard.*` keys. Its weights give nonsense without them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ternary.convert.settings import Settings
from ternary.convert.tensor_names import part_of, text_name
from ternary.model import rotation
from ternary.model.keys import Keys

_PREFIX = rotation.PREFIX + "."
ROTATED_KEY, GROUPED_KEY = _PREFIX + "weight_names", _PREFIX + rotation.GROUPED_KEY
_ROLES = {"fold-before-matmul": "weight_names", "inverse-after-lookup": "inverse_weight_names"}


def rotation_metadata(folder: Path, gguf_names: Mapping[str, str]) -> dict[str, Any]:
    """`gguf_names` is by the checkpoint's names."""
    path = folder / "hadamard_packing.json"
    if not path.exists():
        return {}
    manifest = Settings.load(path)
    transform = manifest.section("transform")
    is_tied = manifest.get("tied_output", bool, False)
    manifest.choice("kind", ["hadamard-weight-fold"])
    manifest.choice("status", ["requires-matching-runtime"])
    manifest.choice("schema_version", [3] if is_tied else [1, 2])
    transform.choice("name", ["normalized-signed-sylvester-walsh-hadamard"])
    keys: dict[str, Any] = {
        "version": 2 if is_tied else 1,
        "block_size": transform.count("block_size"),
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": transform.choice("sign_mode", ["explicit", "identity"]),
    }
    if keys["sign_mode"] == "explicit":
        keys |= _signs(manifest.section("signs"))
    for record in manifest.sections("tensors"):
        record.choice("axis", [-1])
        name = gguf_names.get(text_name(record.get("name", str)))
        if name is None:
            raise record.refuse("name", "is not a tensor of the model")
        keys.setdefault(_ROLES[record.choice("role", list(_ROLES), "fold-before-matmul")], []).append(name)
    if is_tied:
        keys["tied_output"] = True
    if "ssm_out" in map(part_of, keys.get("weight_names", [])):
        keys[rotation.GROUPED_KEY] = True  # rotated columns cannot be reordered, so the engine reorders the input
    return {_PREFIX + key: value for key, value in keys.items()}


def check_rotation(metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    """Refuses what the engine would, by the tensors' names and shapes."""
    rotation.read_rotations(Keys(metadata, rotation.PREFIX), metadata["general.architecture"], tensors)


def _signs(signs: Settings) -> dict[str, np.ndarray]:
    for width in signs.values:
        vector = signs.get(width, list)
        if width != str(len(vector)) or not all(sign in (-1, 1) for sign in vector):
            raise signs.refuse(width, "is not that many values of -1 or 1")
    vectors = sorted(signs.values.values(), key=len)
    return {
        "sign_widths": np.array(list(map(len, vectors)), np.int32),
        "sign_values": np.array([*vector for vector in vectors], np.int32),
    }
