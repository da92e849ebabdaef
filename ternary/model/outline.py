"""Each kind of layer, with the sizes that a file's keys give it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ggufio import Tensor
from ternary.kernels import records
from ternary.kernels.attention import AttentionShape
from ternary.kernels.delta_layout import DeltaShape
from ternary.kernels.expert_records import MAX_EXPERTS, MAX_USED
from ternary.kernels.experts import ExpertShape
from ternary.kernels.records import Combine
from ternary.kernels.rope import Rope
from ternary.model.keys import Keys
from ternary.model.layers.attention import Attention, HeadNorms
from ternary.model.layers.branch import Branch
from ternary.model.layers.delta import Delta
from ternary.model.layers.experts import Experts
from ternary.model.layers.feed_forward import FeedForward
from ternary.model.rope import read_base, read_rope
from ternary.model.rotation import groups_value_heads

ACTIVATION_KEY, WINDOW_KEY = "hidden_activation", "attention.sliding_window"
_GATES = {
    "silu": Combine.SILU_GATE,
    "swish": Combine.SILU_GATE,
    "swiglu": Combine.SILU_GATE,
    "relu2": Combine.RELU2_GATE,
    "gelu_pytorch_tanh": Combine.GELU_GATE,
}
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_MAX_TAPS = 16
# Other ways to route tokens, with the values at which they are not taken. Gating function 1 is the softmax.
_PLAIN_ROUTING = {
    "expert_gating_func": (1, 0),
    "expert_group_count": (1, 0),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (1, 0),
    "leading_dense_block_count": (0,),
    ACTIVATION_KEY: ("silu", "swish", "swiglu"),
}


@dataclass(frozen=True)
class Outline:
    """What an architecture builds its blocks from."""

    keys: Keys
    tensors: Mapping[str, Tensor]
    width: int
    blocks: int
    rotation_keys: Keys

    def input_norms(self) -> dict[str, str]:
        """By matrix, the norm that BitNet's embedding models put before it. Only their tensors show it."""
        present = any(name.endswith("_norm_in.weight") for name in self.tensors)
        return {name: f"{name}_norm_in" for name in _MATRICES if present}

    def feed_forward(self, branch: Branch, activation: str = "silu") -> FeedForward:
        units = self.keys.integer("feed_forward_length", records.MAX_WIDTH)
        return FeedForward(self.width, units, _GATES[self.keys.choice(ACTIVATION_KEY, _GATES, activation)], branch)

    def experts(self) -> Experts:
        keys = self.keys
        for key, values in _PLAIN_ROUTING.items():
            keys.choice(key, values, values[0])
        keys.pass_over(["feed_forward_length"])
        count = keys.integer("expert_count", MAX_EXPERTS)
        used = keys.integer("expert_used_count", min(count, MAX_USED))
        units = keys.integer("expert_feed_forward_length", records.MAX_WIDTH)
        is_clamped = "swiglu_clamp_exp" not in keys or not keys.is_unset("swiglu_clamp_exp", 0)
        limit = keys.real("swiglu_clamp_exp") if is_clamped else math.inf
        return Experts(self.width, ExpertShape(count, used, units, limit))

    def attention(
        self,
        branch: Branch,
        head_norms: HeadNorms = None,
        adjacent_rope: bool = False,
        gated: bool = False,
        rope_base: float | None = None,
    ) -> Attention:
        shape = AttentionShape(*self.heads(gated), gated)
        rope = read_rope(self.keys, self.tensors, shape.head_size, adjacent_rope, rope_base or read_base(self.keys))
        return Attention(self.width, shape, rope, branch, head_norms)

    def heads(self, gated: bool = False) -> tuple[int, int, int]:
        """Query heads, KV heads, and their size."""
        keys, width = self.keys, self.width
        heads = keys.integer("attention.head_count", records.MAX_HEADS)
        kv_heads = keys.integer("attention.head_count_kv", heads, heads)
        if heads % kv_heads:
            raise keys.refusal("attention.head_count_kv", f"a divisor of the {heads} heads")
        largest = min(records.MAX_HEAD_SIZE, records.MAX_WIDTH // heads // (1 + gated))
        if "attention.key_length" not in keys and not 0 < width // heads <= largest:
            raise keys.refusal("attention.head_count", f"a head size from 1 to {largest}")
        head_size = keys.integer("attention.key_length", largest, width // heads)
        if not keys.is_unset("attention.value_length", head_size):
            raise keys.refusal("attention.value_length", f"the key length, {head_size},")
        if not keys.is_unset("attention.scale", 0) and abs(keys.real("attention.scale") * head_size**0.5 - 1) > 1e-6:
            raise keys.refusal("attention.scale", "one over the square root of the head size")
        return heads, kv_heads, head_size

    def sliding(self, attention: Attention, rope: Rope) -> Attention:
        """The same layer over the file's window, with a RoPE of its own."""
        return replace(
            attention, shape=replace(attention.shape, window=self.keys.integer(WINDOW_KEY, 2**31 - 1)), rope=rope
        )

    def sliding_blocks(self, period: int | None = None) -> list[bool]:
        """The file has a flag for each block, or the period with which a block sees everything."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.keys.get(key), np.ndarray):
            return self.keys.flags(key, self.blocks)
        return self._all_but_every(self.keys.integer(key, 2**32, period, least=0) or self.blocks + 1)

    def delta(self) -> Delta:
        keys = self.keys
        head_size = keys.integer("ssm.state_size", records.MAX_HEAD_SIZE)
        if head_size % 16:
            raise keys.refusal("ssm.state_size", "a multiple of 16")
        value_heads = keys.integer("ssm.time_step_rank", min(records.MAX_HEADS, records.MAX_WIDTH // head_size))
        key_heads = keys.integer("ssm.group_count", value_heads)
        if value_heads % key_heads:
            raise keys.refusal("ssm.group_count", f"a divisor of the {value_heads} value heads")
        keys.choice("ssm.inner_size", (value_heads * head_size,))
        shape = DeltaShape(key_heads, value_heads, head_size, keys.integer("ssm.conv_kernel", _MAX_TAPS, least=2))
        return Delta(self.width, shape, groups_value_heads(self.rotation_keys))

    def recurrent_blocks(self) -> list[bool]:
        key, interval = "attention.recurrent_layers", self.keys.integer("full_attention_interval", 2**32, 4)
        return self.keys.flags(key, self.blocks) if key in self.keys else self._all_but_every(interval)

    def _all_but_every(self, period: int) -> list[bool]:
        return [(number + 1) % period != 0 for number in range(self.blocks)]
