"""A checkpoint's config.json, as GGUF keys."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from ternary.convert.settings import Settings
from ternary.convert.tensor_names import checkpoint_name
from ternary.errors import TernaryError
from ternary.model.outline import ACTIVATION_KEY

_GGUF_NAMES = {"llama": "llama", "bitnet": "bitnet", "qwen3": "qwen3", "qwen3_5": "qwen35", "qwen3_5_text": "qwen35"}
_BITNET_GATES = {"bitnet": "silu", "bitnet-b1.58": "relu2"}
_HEAD_SIZES = {"qwen3": 128, "qwen35": 256}


def text_settings(config: Settings) -> Settings:
    """A model with a vision tower keeps most of its settings in a section."""
    if config.values.get("model_type") != "qwen3_5":
        return config
    text = config.section("text_config")
    outer = {key: config.values[key] for key in ("model_type", "tie_word_embeddings") if key in config.values}
    return Settings(config.name, config.values | text.values | outer)


class CheckpointConfig:
    def __init__(self, config: Settings, tensor_names: Collection[str]) -> None:
        self._config = config
        self.name = self._choose_name(checkpoint_name("blk.0.attn_sub_norm.weight", tensor_names) in tensor_names)
        self.width, self.vocabulary_size = config.count("hidden_size"), config.count("vocab_size")
        self._layers, self._ffn_width = config.count("num_hidden_layers"), config.count("intermediate_size")
        self._heads = config.count("num_attention_heads")
        self._kv_heads = config.count("num_key_value_heads", self._heads)
        self.head_size = config.count("head_dim", _HEAD_SIZES.get(self.name, self.width // self._heads))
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
        turned = 0.25 if self.name == "qwen35" else 1
        turned = self._rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", turned))
        if turned != 1 and self.name != "qwen35":
            raise TernaryError(f"{config.name}: partial_rotary_factor = {turned} is not supported")
        self._rope_size = int(self.head_size * turned)
        for number in range(self._layers):  # before anything is built for each of them
            if (norm := checkpoint_name(f"blk.{number}.attn_norm.weight", tensor_names)) not in tensor_names:
                raise TernaryError(f"the checkpoint lacks the tensor {norm}")

    def _choose_name(self, has_sub_norms: bool) -> str:
        config = self._config
        model_type = config.choice("model_type", list(_GGUF_NAMES))
        activation = config.get("hidden_act", str, "relu2" if model_type == "bitnet" else "silu")
        if has_sub_norms and model_type in ("llama", "bitnet"):
            name = next((label for label, gate in _BITNET_GATES.items() if gate == activation), None)
        elif model_type == "bitnet":
            raise TernaryError("the checkpoint lacks the tensor model.layers.0.self_attn.attn_sub_norm.weight")
        else:
            name = _GGUF_NAMES[model_type] if activation == "silu" else None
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
            "rope.dimension_count": self._rope_size,
            "rope.freq_base": self._rope_base,
            **{f"rope.scaling.{key}": value for key, value in self._scaling_keys().items()},
            **(self._delta_keys() if self.name == "qwen35" else {}),
            **({ACTIVATION_KEY: _BITNET_GATES[self.name]} if self.name in _BITNET_GATES else {}),
        }
        return {"general.architecture": self.name, "general.type": "model"} | {
            f"{self.name}.{key}": value for key, value in keys.items()
        }

    def _delta_keys(self) -> dict[str, Any]:
        config = self._config
        config.choice("output_gate_type", ["silu", "swish"], "silu")
        size, groups = config.count("linear_key_head_dim", 128), config.count("linear_num_key_heads", 16)
        if config.count("linear_value_head_dim", 128) != size:
            raise config.refuse("linear_value_head_dim", "is not supported: it differs from linear_key_head_dim")
        values = config.count("linear_num_value_heads", 32)
        if values % groups:
            raise config.refuse("linear_num_key_heads", f"does not divide the {values} value heads")
        interval, kinds = config.count("full_attention_interval", 4), ("full_attention", "linear_attention")
        layers = config.get("layer_types", list, [kinds[(i + 1) % interval > 0] for i in range(self._layers)])
        if len(layers) != self._layers or not all(kind in kinds for kind in layers):
            raise config.refuse("layer_types", f"is not {' or '.join(kinds)} for each of {self._layers} layers")
        sections = self._rope.get("mrope_section", list, [11, 11, 10])  # only for images, but llama.cpp needs them
        if len(sections) > 4 or not all(type(count) is int and 0 <= count <= self.head_size for count in sections):
            raise self._rope.refuse("mrope_section")
        return {
            "ssm.conv_kernel": config.count("linear_conv_kernel_dim", 4),
            "ssm.state_size": size,
            "ssm.group_count": groups,
            "ssm.time_step_rank": values,
            "ssm.inner_size": values * size,
            "full_attention_interval": interval,
            "attention.recurrent_layers": np.array([kind == "linear_attention" for kind in layers]),
            "rope.dimension_sections": np.array([*sections, 0, 0, 0, 0][:4], np.int32),
        }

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
        frequencies = self._rope_base ** -(np.arange(0, self._rope_size, 2) / self._rope_size)
        turns = rope.count("original_max_position_embeddings", self._context) * frequencies / (2 * np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return (1 / (kept + (1 - kept) / rope.positive("factor"))).astype(np.float32)
