"""A model's graph and dimensions, from a GGUF's metadata. Whatever would give wrong text is refused here by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggufio import GGUFFile
from ternary.errors import TernaryError
from ternary.kernels import records
from ternary.kernels.attention import AttentionShape, Rope
from ternary.kernels.records import Combine

MAX_CONTEXT = 1 << 20
_MAX_LAYERS = 1024
_MAX_VOCABULARY = 1 << 22
# Our converter sets it for a model trained on one int8 scale per token. I2_S implies that; block types do not.
BITNET_KEY = "general.bitnet_activations"
EMBEDDING, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


@dataclass(frozen=True)
class Architecture:
    gate: Combine = Combine.SILU_GATE
    adjacent_rope: bool = False
    sub_norms: bool = False
    head_norms: bool = False


_B158 = Architecture(gate=Combine.RELU2_GATE, sub_norms=True)
ARCHITECTURES = {
    "llama": Architecture(adjacent_rope=True),
    "bitnet": Architecture(sub_norms=True),
    "bitnet-b1.58": _B158,
    "bitnet-25": _B158,
    "qwen3": Architecture(head_norms=True),
}
# Keys that change the graph, with the value at which they do not.
_NEUTRAL = {
    "attention.causal": True,
    "pooling_type": 0,
    "expert_count": 0,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "rope.scaling.yarn_log_multiplier": 0,
    "rope.scaling.alpha": 0,
}


@dataclass(frozen=True)
class Config:
    name: str
    architecture: Architecture
    width: int
    ffn: int
    vocabulary: int
    context: int
    attention: AttentionShape
    rope: Rope
    epsilon: float
    bitnet_activations: bool  # trained on activations with one int8 scale per token
    repairs: tuple[str, ...]

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the graph needs, in the order that it reads them."""
        shape, width = self.attention, self.width
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm": (width,),
            "attn_q": (queries, width),
            "attn_k": (keys, width),
            "attn_v": (keys, width),
            "attn_output": (width, queries),
            "ffn_norm": (width,),
            "ffn_gate": (self.ffn, width),
            "ffn_up": (self.ffn, width),
            "ffn_down": (width, self.ffn),
        }
        if self.architecture.sub_norms:
            layer |= {"attn_sub_norm": (queries,), "ffn_sub_norm": (self.ffn,)}
        if self.architecture.head_norms:
            layer |= {"attn_q_norm": (shape.head_size,), "attn_k_norm": (shape.head_size,)}
        layers = {f"blk.{index}.{part}.weight": size for index in range(shape.layers) for part, size in layer.items()}
        return {EMBEDDING: (self.vocabulary, width), **layers, "output_norm.weight": (width,)}


def scale_name(matrix: str) -> str:
    return matrix.removesuffix("weight") + "scale"


class _Keys:
    """One architecture's metadata, checked as it is read."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.prefix = architecture + "."
        self.values = {key.removeprefix(self.prefix): v for key, v in metadata.items() if key.startswith(self.prefix)}

    def integer(self, key: str, most: int, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not 0 < value <= most:
            raise self.refusal(key, f"an integer from 1 to {most}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            raise self.refusal(key, "a positive number")
        return float(value)

    def is_unset(self, key: str, neutral: object) -> bool:
        value = self.values.get(key, neutral)
        return np.isscalar(value) and value == neutral

    def refusal(self, key: str, expected: str) -> TernaryError:
        if key not in self.values:
            return TernaryError(f"the file's metadata lacks {self.prefix}{key}")
        found = " ".join(repr(self.values[key]).split())[:60]
        return TernaryError(f"{self.prefix}{key} is {found}, but only {expected} is supported")


def read_config(file: GGUFFile) -> Config:
    """Raises TernaryError unless the file's metadata and tensor shapes describe a model that can run."""
    metadata, name = file.metadata, file.metadata.get("general.architecture")
    if not file.tensors:
        raise TernaryError("the file has no tensors; if it is a vocabulary, only `ternary tokenize` can use it")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise TernaryError(f"the architecture {str(name)[:60]!r} is not supported, only {', '.join(ARCHITECTURES)}")
    if rotation := next((key for key in metadata if key.startswith("prism.hadamard.")), None):
        raise TernaryError(f"the model needs rotated activations ({rotation!r}), which are not supported")
    keys, architecture, repairs = _Keys(metadata, name), ARCHITECTURES[name], []
    for key, neutral in _NEUTRAL.items():
        if not keys.is_unset(key, neutral):
            raise keys.refusal(key, repr(neutral))
    context = keys.integer("context_length", 2**32)
    if not keys.is_unset("attention.sliding_window", 0) and keys.integer("attention.sliding_window", 2**32) < context:
        raise keys.refusal("attention.sliding_window", "attention over the whole context")
    if EMBEDDING not in file.tensors:
        raise TernaryError(f"the file lacks the tensor {EMBEDDING}")
    vocabulary = keys.integer("vocab_size", _MAX_VOCABULARY, file.tensors[EMBEDDING].shape[0])
    if architecture is _B158 and vocabulary == 32002 and str(metadata.get("tokenizer.ggml.model")) == "llama":
        architecture = ARCHITECTURES["bitnet"]
        repairs.append(f"a 1bitLLM model labelled {name} runs with its own SiLU gate")
    width = keys.integer("embedding_length", records.MAX_WIDTH)
    attention = _read_attention(keys, width)
    config = Config(
        name=name,
        architecture=architecture,
        width=width,
        ffn=keys.integer("feed_forward_length", records.MAX_WIDTH),
        vocabulary=vocabulary,
        context=context,
        attention=attention,
        rope=_read_rope(keys, attention.head_size, context, architecture.adjacent_rope),
        epsilon=keys.real("attention.layer_norm_rms_epsilon"),
        bitnet_activations=architecture.sub_norms or metadata.get(BITNET_KEY) is True,
        repairs=tuple(repairs),
    )
    _check_tensors(file, config)
    if ROPE_FACTORS in file.tensors:
        factors = file.tensors[ROPE_FACTORS].floats()
        if not (factors > 0).all():
            raise TernaryError(f"tensor {ROPE_FACTORS} is corrupt: it has a factor that is not positive")
        config = replace(config, rope=replace(config.rope, frequencies=config.rope.frequencies / factors))
    return config


def _read_attention(keys: _Keys, width: int) -> AttentionShape:
    heads = keys.integer("attention.head_count", records.MAX_HEADS)
    kv_heads = keys.integer("attention.head_count_kv", heads, heads)
    if heads % kv_heads:
        raise keys.refusal("attention.head_count_kv", f"a divisor of the {heads} heads")
    largest = min(records.MAX_HEAD_SIZE, records.MAX_WIDTH // heads)
    if "attention.key_length" not in keys.values and not 0 < width // heads <= largest:
        raise keys.refusal("attention.head_count", f"a head size from 1 to {largest}")
    head_size = keys.integer("attention.key_length", largest, width // heads)
    if not keys.is_unset("attention.value_length", head_size):
        raise keys.refusal("attention.value_length", f"the key length, {head_size},")
    return AttentionShape(keys.integer("block_count", _MAX_LAYERS), heads, kv_heads, head_size)


def _read_rope(keys: _Keys, head_size: int, context: int, adjacent: bool) -> Rope:
    dimensions = keys.integer("rope.dimension_count", head_size, head_size)
    if dimensions % 2:
        raise keys.refusal("rope.dimension_count", "an even number")
    base, pairs = keys.real("rope.freq_base", 10000.0), np.arange(dimensions // 2)
    if base <= 1:
        raise keys.refusal("rope.freq_base", "a number above 1")
    frequencies, magnitude = base ** (-2 * pairs / dimensions), keys.real("rope.scaling.attn_factor", 1.0)
    scaling = str(keys.values.get("rope.scaling.type", "linear"))
    if scaling not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", "none, linear or yarn")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in keys.values else "rope.scale_linear"
    factor = 1.0 if scaling == "none" or keys.is_unset(factor_key, 0) else keys.real(factor_key)
    if scaling != "yarn":
        return Rope(frequencies / factor, adjacent, magnitude)
    for key in ("rope.scaling.yarn_ext_factor", "rope.scaling.yarn_attn_factor"):
        if not keys.is_unset(key, 1):
            raise keys.refusal(key, "1")
    original = keys.integer("rope.scaling.original_context_length", 2**32, context)

    def pair_turning(times: float) -> float:
        return dimensions * math.log(original / (2 * math.pi * times)) / (2 * math.log(base))

    low = max(0, math.floor(pair_turning(keys.real("rope.scaling.yarn_beta_fast", 32.0))))
    high = min(dimensions - 1, math.ceil(pair_turning(keys.real("rope.scaling.yarn_beta_slow", 1.0))))
    stretched = np.clip((pairs - low) / max(high - low, 1e-3), 0, 1)
    magnitude *= 1 + 0.1 * math.log(max(factor, 1))
    return Rope(frequencies * (1 - stretched + stretched / factor), adjacent, magnitude)


def _check_tensors(file: GGUFFile, config: Config) -> None:
    required = config.tensor_shapes()
    known = {**required, HEAD: required[EMBEDDING], ROPE_FACTORS: (len(config.rope.frequencies),)}
    known |= {scale_name(name): (1,) for name, shape in known.items() if len(shape) == 2 and name != EMBEDDING}
    for name, tensor in file.tensors.items():
        if name not in known:
            raise TernaryError(f"the {config.name} graph does not use the file's tensor {name!r}")
        if tensor.problem:
            raise TernaryError(tensor.problem)
        if tensor.shape != known[name]:
            raise TernaryError(f"tensor {name} has shape {tensor.shape}, but the metadata implies {known[name]}")
    if missing := next((name for name in required if name not in file.tensors), None):
        raise TernaryError(f"the file lacks the tensor {missing}")
