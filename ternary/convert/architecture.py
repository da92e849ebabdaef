"""A checkpoint's config.json, as GGUF keys and as the list of tensors that it calls for."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from ternary.convert.settings import Settings
from ternary.errors import TernaryError

_MODEL_TYPES = ("llama", "bitnet", "qwen3")
# What Microsoft's and 1bitLLM's checkpoints call the norms before the attention's output and the FFN's.
_SUB_NORMS = [("self_attn.attn_sub_norm", "mlp.ffn_sub_norm"), ("self_attn.inner_attn_ln", "mlp.ffn_layernorm")]


class Slot(NamedTuple):
    name: str  # in GGUF, without ".weight"
    module: str  # in the checkpoint
    shape: tuple[int, ...]
    interleave: bool = False  # whether each head's rows go from RoPE pairs (i, i + d/2) to (2i, 2i + 1)


class Architecture:
    def __init__(self, config: Settings, tensor_names: Collection[str]) -> None:
        self._config = config
        self._sub_norms = next(
            (pair for pair in _SUB_NORMS if f"model.layers.0.{pair[0]}.weight" in tensor_names), None
        )
        self.name = self._choose_name()
        self.width, self.vocabulary_size = config.count("hidden_size"), config.count("vocab_size")
        self._layers, self._ffn_width = config.count("num_hidden_layers"), config.count("intermediate_size")
        self._heads = config.count("num_attention_heads")
        self._kv_heads = config.count("num_key_value_heads", self._heads)
        self.head_size = config.count("head_dim", 128 if self.name == "qwen3" else self.width // self._heads)
        if self._heads % self._kv_heads:
            raise config.refuse("num_key_value_heads", f"does not divide the {self._heads} attention heads")
        if self.head_size % 2:
            raise TernaryError(f"{config.name}: RoPE needs an even head size, not {self.head_size}")
        if config.get("use_sliding_window", bool, False):
            raise config.refuse("use_sliding_window")
        self._context = config.count("max_position_embeddings", 2048)
        # transformers 5 moved the base into the section, and renamed that.
        self._rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
        default_base = 5e5 if config.values["model_type"] == "bitnet" else 1e4
        self._rope_base = self._rope.positive("rope_theta", config.positive("rope_theta", default_base))
        self._rope_type = self._rope.get("rope_type", str, self._rope.get("type", str, "default"))
        for settings in (config, self._rope):
            if settings.positive("partial_rotary_factor", 1) != 1:
                raise settings.refuse("partial_rotary_factor")

    def _choose_name(self) -> str:
        config = self._config
        model_type = config.get("model_type", str)
        if model_type not in _MODEL_TYPES:
            raise config.refuse("model_type", f"is not supported; these are: {', '.join(_MODEL_TYPES)}")
        activation = config.get("hidden_act", str, "relu2" if model_type == "bitnet" else "silu")
        if self._sub_norms and model_type != "qwen3":
            name = {"silu": "bitnet", "relu2": "bitnet-b1.58"}.get(activation)
        elif model_type == "bitnet":
            raise TernaryError("the checkpoint lacks the tensor model.layers.0.self_attn.attn_sub_norm.weight")
        else:
            name = model_type if activation == "silu" else None
        if name is None:
            raise config.refuse("hidden_act", f"is not supported for {model_type} models")
        return name

    def metadata(self) -> dict[str, Any]:
        default_epsilon = 1e-5 if self._config.values["model_type"] == "bitnet" else 1e-6
        keys = {
            "vocab_size": self.vocabulary_size,
            "context_length": self._context,
            "embedding_length": self.width,
            "block_count": self._layers,
            "feed_forward_length": self._ffn_width,
            "attention.head_count": self._heads,
            "attention.head_count_kv": self._kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self._config.positive("rms_norm_eps", default_epsilon),
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self._rope_base,
            **{f"rope.scaling.{key}": value for key, value in self._scaling_keys().items()},
        }
        return {"general.architecture": self.name} | {f"{self.name}.{key}": value for key, value in keys.items()}

    def _scaling_keys(self) -> dict[str, Any]:
        rope = self._rope
        if self._rope_type in ("default", "llama3"):
            return {}
        if self._rope_type == "linear":
            return {"type": "linear", "factor": rope.positive("factor")}
        if self._rope_type != "yarn":
            raise TernaryError(f"unsupported RoPE scaling {self._rope_type[:60]!r}: linear, llama3 and yarn convert")
        if not rope.get("truncate", bool, True):
            raise rope.refuse("truncate")
        original = rope.count("original_max_position_embeddings", self._context)
        factor = rope.positive("factor", self._context / original)
        keys = {"type": "yarn", "factor": factor, "original_context_length": original}
        keys |= {f"yarn_{key}": rope.positive(key) for key in ("beta_fast", "beta_slow") if rope.values.get(key)}

        def magnitude(weight: float = 1) -> float:
            return 0.1 * weight * math.log(max(factor, 1)) + 1

        wanted = magnitude()
        if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
            wanted = magnitude(rope.positive("mscale")) / magnitude(rope.positive("mscale_all_dim"))
        wanted = rope.positive("attention_factor", wanted)
        # transformers' factor replaces YaRN's own; GGUF's multiplies it.
        return keys if wanted == magnitude() else keys | {"attn_factor": wanted / magnitude()}

    def frequency_divisors(self) -> np.ndarray | None:
        """Llama 3's scaling: slow rotations are slowed by the factor, fast ones are kept, and those between blend."""
        if self._rope_type != "llama3":
            return None
        rope = self._rope
        low, high = rope.positive("low_freq_factor", 1), rope.positive("high_freq_factor", 4)
        if high <= low:
            raise rope.refuse("high_freq_factor", "is not above low_freq_factor")
        frequencies = self._rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = rope.count("original_max_position_embeddings", self._context) * frequencies / (2 * np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return (1 / (kept + (1 - kept) / rope.positive("factor"))).astype(np.float32)

    def slots(self) -> Iterator[Slot]:
        """Every tensor but the head, which may be tied."""
        width, ffn_width = self.width, self._ffn_width
        queries, keys = self._heads * self.head_size, self._kv_heads * self.head_size
        layer = [
            Slot("attn_norm", "input_layernorm", (width,)),
            Slot("attn_q", "self_attn.q_proj", (queries, width), interleave=self.name == "llama"),
            Slot("attn_k", "self_attn.k_proj", (keys, width), interleave=self.name == "llama"),
            Slot("attn_v", "self_attn.v_proj", (keys, width)),
            Slot("attn_output", "self_attn.o_proj", (width, queries)),
            Slot("ffn_norm", "post_attention_layernorm", (width,)),
            Slot("ffn_gate", "mlp.gate_proj", (ffn_width, width)),
            Slot("ffn_up", "mlp.up_proj", (ffn_width, width)),
            Slot("ffn_down", "mlp.down_proj", (width, ffn_width)),
        ]
        if self.name == "qwen3":
            layer += [Slot(f"attn_{part}_norm", f"self_attn.{part}_norm", (self.head_size,)) for part in "qk"]
        elif self._sub_norms:
            layer.append(Slot("attn_sub_norm", self._sub_norms[0], (queries,)))
            layer.append(Slot("ffn_sub_norm", self._sub_norms[1], (ffn_width,)))
        yield Slot("token_embd", "model.embed_tokens", (self.vocabulary_size, width))
        for number in range(self._layers):
            for slot in layer:
                yield slot._replace(name=f"blk.{number}.{slot.name}", module=f"model.layers.{number}.{slot.module}")
        yield Slot("output_norm", "model.norm", (width,))
