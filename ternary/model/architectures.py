"""Each architecture, as the layers of its blocks."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ggufio import Tensor
from ternary.kernels import records
from ternary.kernels.attention import AttentionShape
from ternary.kernels.delta_layout import DeltaShape
from ternary.kernels.records import Combine
from ternary.model.keys import Keys
from ternary.model.layers.attention import Attention
from ternary.model.layers.base import Block
from ternary.model.layers.delta import Delta
from ternary.model.layers.feed_forward import FeedForward
from ternary.model.rope import ROPE_FACTORS, read_rope

ACTIVATION_KEY = "hidden_activation"
_GATES = {
    "silu": Combine.SILU_GATE,
    "swish": Combine.SILU_GATE,
    "swiglu": Combine.SILU_GATE,
    "relu2": Combine.RELU2_GATE,
}
_MAX_TAPS = 16


class Outline(NamedTuple):
    """What an architecture builds its blocks from."""

    keys: Keys
    tensors: Mapping[str, Tensor]
    width: int
    blocks: int
    rotation_keys: Keys


def _llama(model: Outline) -> list[Block]:
    return [(_attention(model, adjacent_rope=True), _feed_forward(model))] * model.blocks


def _bitnet(model: Outline, activation: str = "silu") -> list[Block]:
    return [(_attention(model, sub_norm=True), _feed_forward(model, activation, sub_norm=True))] * model.blocks


def _bitnet_b158(model: Outline) -> list[Block]:
    return _bitnet(model, "relu2")


def _qwen3(model: Outline) -> list[Block]:
    return [(_attention(model, head_norms=True), _feed_forward(model))] * model.blocks


def _qwen35(model: Outline) -> list[Block]:
    attention, delta = _attention(model, head_norms=True, gated=True), _delta(model)
    feed_forward = _feed_forward(model, norm_name="post_attention_norm")
    return [(delta if recurrent else attention, feed_forward) for recurrent in _recurrent_blocks(model)]


ARCHITECTURES: dict[str, Callable[[Outline], list[Block]]] = {
    "llama": _llama,
    "bitnet": _bitnet,
    "bitnet-b1.58": _bitnet_b158,
    "bitnet-25": _bitnet_b158,
    "qwen3": _qwen3,
    "qwen35": _qwen35,
}


def _feed_forward(
    model: Outline, activation: str = "silu", norm_name: str = "ffn_norm", sub_norm: bool = False
) -> FeedForward:
    units = model.keys.integer("feed_forward_length", records.MAX_WIDTH)
    gate = _GATES[model.keys.choice(ACTIVATION_KEY, _GATES, activation)]
    return FeedForward(model.width, units, gate, norm_name, sub_norm)


def _attention(
    model: Outline, adjacent_rope: bool = False, head_norms: bool = False, sub_norm: bool = False, gated: bool = False
) -> Attention:
    keys, width = model.keys, model.width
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
    window = keys.integer("attention.sliding_window", 2**32, 0, least=0)
    if 0 < window < keys.integer("context_length", 2**32):
        raise keys.refusal("attention.sliding_window", "attention over the whole context")
    rope = read_rope(keys, head_size, adjacent_rope, model.tensors.get(ROPE_FACTORS))
    return Attention(width, AttentionShape(heads, kv_heads, head_size, gated), rope, head_norms, sub_norm)


def _delta(model: Outline) -> Delta:
    keys = model.keys
    head_size = keys.integer("ssm.state_size", records.MAX_HEAD_SIZE)
    if head_size % 16:
        raise keys.refusal("ssm.state_size", "a multiple of 16")
    value_heads = keys.integer("ssm.time_step_rank", min(records.MAX_HEADS, records.MAX_WIDTH // head_size))
    key_heads = keys.integer("ssm.group_count", value_heads)
    if value_heads % key_heads:
        raise keys.refusal("ssm.group_count", f"a divisor of the {value_heads} value heads")
    keys.choice("ssm.inner_size", (value_heads * head_size,))
    shape = DeltaShape(key_heads, value_heads, head_size, keys.integer("ssm.conv_kernel", _MAX_TAPS, least=2))
    return Delta(model.width, shape, model.rotation_keys.choice("gdn_v_grouped", (True, False), False))


def _recurrent_blocks(model: Outline) -> list[bool]:
    keys, key = model.keys, "attention.recurrent_layers"
    interval = keys.integer("full_attention_interval", 2**32, 4)
    if key not in keys:
        return [(number + 1) % interval != 0 for number in range(model.blocks)]
    flags = keys.integers(key)
    if not model.blocks <= len(flags) <= keys.get("block_count"):
        raise keys.refusal(key, "a flag for each block")
    return flags[: model.blocks].astype(bool).tolist()
