"""What a model file holds and whether it can run, found without loading it."""

import math
from collections import Counter, defaultdict
from typing import Any

from ggufio import GGUFFile
from ternary.chat_template import template_repairs
from ternary.engine.loaded import DEFAULT_CONTEXT, read_tokenizer
from ternary.errors import TernaryError, translated_errors
from ternary.kernels import isa
from ternary.model.config import read_config
from ternary.model.tensors import find_matrices
from ternary.model.weights import check_weights, resident_bytes

_DIMENSIONS = {
    "layers": "block_count",
    "width": "embedding_length",
    "ffn": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "context": "context_length",
}


def describe(file: GGUFFile) -> dict[str, Any]:
    """Plain values, ready for JSON."""
    architecture = _plain(file.metadata.get("general.architecture"))
    tensors = file.tensors.values()
    types: dict[str, dict[str, float]] = defaultdict(lambda: {"tensors": 0, "weights": 0, "bytes": 0})
    for tensor in tensors:
        for key, amount in (("tensors", 1), ("weights", math.prod(tensor.shape)), ("bytes", tensor.nbytes)):
            types[tensor.type.name][key] += amount
    for totals in types.values():
        totals["bits_per_weight"] = round(8 * totals["bytes"] / max(totals["weights"], 1), 3)
    weights = sum(totals["weights"] for totals in types.values())
    return {
        "name": _plain(file.metadata.get("general.name")),
        "architecture": architecture,
        "shape": {name: _plain(file.metadata.get(f"{architecture}.{key}")) for name, key in _DIMENSIONS.items()},
        "weights": weights,
        "bits_per_weight": round(8 * sum(tensor.nbytes for tensor in tensors) / max(weights, 1), 3),
        "types": dict(types),
        "i2s_layout": file.i2s_layout if "I2_S" in types else None,
        **_verdict(file),
        "tensors": [{"name": tensor.name, "shape": tensor.shape, "type": tensor.type.name} for tensor in tensors],
    }


def _verdict(file: GGUFFile) -> dict[str, Any]:
    try:
        with translated_errors():
            config = read_config(file)
            tokenizer = read_tokenizer(file, config.vocabulary)
            find_matrices(file, config)
            check_weights(file, config)
            context = min(config.context, DEFAULT_CONTEXT)
            memory = {
                "weights_bytes": resident_bytes(file, config, isa.choose()),
                "kv_cache_bytes": config.memory_bytes(context) - config.memory_bytes(0),
                "state_bytes": config.memory_bytes(0),
                "checkpoint_bytes": config.checkpoint_bytes(),
                "context": context,
            }
    except TernaryError as error:
        return {"can_run": False, "problem": str(error), "repairs": [], "memory": None, "layers": {}, "rotation": None}
    repairs = [*config.repairs, *([*tokenizer.repairs, *template_repairs(file.metadata)] if tokenizer else [])]
    blocks = [rotation.block for rotation in config.rotations.values()]
    return {
        "can_run": True,
        "problem": None,
        "repairs": repairs,
        "memory": memory,
        "layers": dict(Counter(layer.kind for _, layer in config.layers())),
        "rotation": {"block": blocks[0], "tensors": len(blocks)} if blocks else None,
    }


def _plain(value: object) -> object:
    return value if value is None or isinstance(value, str | int) else " ".join(repr(value).split())[:80]
