"""Full-size files of the published shapes and types, for timing. They are written at the speed of the disk.

Every ternary matrix repeats one run of random trits, which is the same in every type. Heads and routers are random
throughout, since screening and routing depend on their values.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggufio import TYPES, Codes
from ggufio.blocks import DECODERS
from ggufio.encode import encode, i2s_body, scale_tail
from ggufio.writer import NewTensor, write_gguf
from ternary.model.config import tensor_shapes
from ternary.model.names import EMBEDDING, HEAD

_RUN_BLOCKS = 4099  # of 256 weights; a prime, so that rows differ
_BRANCH_GAIN = 0.3  # low enough that tokens stay unlike each other, and so choose different experts
# Where a block's float16 scales lie, and values that give weights of about 0.05 around zero.
_TABLE_SCALES = {"Q4_K": (0, [2.4e-4, 1.8e-3]), "Q6_K": (208, [4e-5])}


class Model(NamedTuple):
    architecture: str
    keys: dict[str, Any]
    matrices: str
    embedding: str
    head: str | None = None
    input_norms: bool = False


def _sizes(vocabulary: int, layers: int, width: int, ffn: int, heads: int, kv_heads: int, size: int) -> dict[str, Any]:
    keys = {"vocab_size": vocabulary, "block_count": layers, "embedding_length": width, "feed_forward_length": ffn}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "context_length": 32768}
    keys |= dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], size)
    return keys | {"attention.layer_norm_rms_epsilon": 1e-6}


def maple(layers: int) -> Model:
    keys = _sizes(151936, layers, 2048, 4096, 16, 4, 128) | {"rope.dimension_count": 64}
    keys |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": np.arange(layers) % 4 != 3}
    keys |= {"expert_count": 256, "expert_used_count": 8, "expert_feed_forward_length": 512}
    return Model("maple", keys | {"swiglu_clamp_exp": np.full(layers, 7, np.float32)}, "TQ2_0", "F16", "Q4_K")


def _minicpm(layers: int, width: int, heads: int, *tables: str) -> Model:
    keys = _sizes(73448, layers, width, 4 * width, heads, 2, width // heads)
    # A tied embedding times 12 would make each token predict only itself.
    keys |= {"embedding_scale": 1.0, "residual_scale": 1.4 / layers**0.5, "logit_scale": width / 256}
    return Model("minicpm", keys, "TQ2_0", *tables)


_HY_MT2, _QWEN3 = _sizes(120818, 32, 2048, 6144, 16, 4, 128), _sizes(151936, 28, 1024, 3072, 16, 8, 128)
MODELS = {
    "maple-tq2_0": maple(24),
    "embedding-0.6b-i2_s": Model("qwen3", _QWEN3 | {"pooling_type": 1}, "I2_S", "F16", input_norms=True),
    "qwen3-0.6b-i2_s": Model("qwen3", _QWEN3 | {"vocab_size": 256}, "I2_S", "F16"),  # its twin, with hardly a head
    "hy-mt2-stq1_0": Model("hunyuan-dense", _HY_MT2, "STQ1_0", "Q6_K"),
    "hy-mt2-tq2_0": Model("hunyuan-dense", _HY_MT2, "TQ2_0", "Q6_K"),
    "bitcpm-0.5b-tq2_0": _minicpm(24, 1024, 16, "Q6_K"),
    "bitcpm-8b-tq2_0": _minicpm(32, 4096, 32, "Q4_K", "Q6_K"),
}


@functools.cache
def _run(type_name: str, scale: float) -> np.ndarray:
    """[blocks, bytes]. Any bytes are STQ1_0, and its trits fit every other type."""
    rng = np.random.default_rng(0)
    if type_name == "F16":
        return rng.standard_normal((_RUN_BLOCKS, 256)).astype(np.float16).view(np.uint8)
    trits = DECODERS["STQ1_0"](rng.integers(0, 256, (_RUN_BLOCKS, 42), np.uint8)).codes.reshape(-1, 256)
    if type_name == "I2_S":
        return i2s_body(trits).reshape(_RUN_BLOCKS, -1)
    return encode(Codes(trits, np.full((_RUN_BLOCKS, 1), scale, np.float32)), type_name).reshape(_RUN_BLOCKS, -1)


def _pieces(shape: tuple[int, ...], type_name: str, rng: np.random.Generator) -> Iterator[np.ndarray]:
    weights, scale = math.prod(shape), _BRANCH_GAIN / math.sqrt(shape[-1])
    if type_name == "F32":
        yield np.ones(shape, np.float32) if len(shape) == 1 else rng.standard_normal(shape, np.float32) * scale
    elif type_name in _TABLE_SCALES:
        start, scales = _TABLE_SCALES[type_name]
        blocks = rng.integers(0, 256, (weights // 256, TYPES[type_name].block_bytes), np.uint8)
        blocks[:, start : start + 2 * len(scales)] = np.array(scales, "<f2").view(np.uint8)
        yield blocks
    else:
        yield from (_run(type_name, scale)[:left] for left in range(weights // 256, 0, -_RUN_BLOCKS))
        if type_name == "I2_S":
            yield scale_tail(scale)


def write(path: Path, model: Model) -> None:
    metadata = {"general.architecture": model.architecture, "tokenizer.ggml.model": "no_vocab"}
    metadata |= {f"{model.architecture}.{key}": value for key, value in model.keys.items()}
    shapes, rng = tensor_shapes(metadata), np.random.default_rng(1)
    types = {name: model.matrices for name, shape in shapes.items() if len(shape) > 1 and "gate_inp" not in name}
    if model.input_norms:
        shapes |= {name.replace(".weight", "_norm_in.weight"): shapes[name][1:] for name in types if name != EMBEDDING}
    types[EMBEDDING] = model.embedding
    if model.head:
        shapes[HEAD], types[HEAD] = shapes[EMBEDDING], model.head
    kinds = [types.get(name, "F32") for name in shapes]
    tensors = [
        NewTensor(name, shape, TYPES[kind], _pieces(shape, kind, rng))
        for (name, shape), kind in zip(shapes.items(), kinds, strict=True)
    ]
    write_gguf(path, metadata, tensors)
