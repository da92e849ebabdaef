"""Each architecture, as the layers of its blocks."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ggufio import Tensor
from ternary.kernels import records
from ternary.kernels.attention import AttentionShape
from ternary.kernels.records import Combine
from ternary.model.keys import Keys
from ternary.model.layers.attention import Attention
from ternary.model.layers.base import Block
from ternary.model.layers.feed_forward import FeedForward
from ternary.model.rope import ROPE_FACTORS, read_rope

ACTIVATION_KEY = "hidden_activation"
_GATES = {
    "silu": Combine.SILU_GATE,
    "swish": Combine.SILU_GATE,
    "swiglu": Combine.SILU_GATE,
    "relu2": Combine.RELU2_GATE,
}


class Outline(NamedTuple):
    """What an architecture builds its blocks from."""

    keys: Keys
    tensors: Mapping[str, Tensor]
    width: int
    blocks: int


def _llama(model: Outline) -> list[Block]:
    return [(_attention(model, adjacent_rope=True), _feed_forward(model))] * model.blocks


def _bitnet(model: Outline, activation: str = "silu") -> list[Block]:
    return [(_attention(model, sub_norm=True), _feed_forward(model, activation, sub_norm=True))] * model.blocks


def _bitnet_b158(model: Outline) -> list[Block]:
    return _bitnet(model, "relu2")


def _qwen3(model: Outline) -> list[Block]:
    return [(_attention(model, head_norms=True), _feed_forward(model))] * model.blocks


ARCHITECTURES: dict[str, Callable[[Outline], list[Block]]] = {
    "llama": _llama,
    "bitnet": _bitnet,
    "bitnet-b1.58": _bitnet_b158,
    "bitnet-25": _bitnet_b158,
    "qwen3": _qwen3,
}


def _feed_forward(
    model: Outline, activation: str = "silu", norm_name: str = "ffn_norm", sub_norm: bool = False
) -> FeedForward:
    units = model.keys.integer("feed_forward_length", records.MAX_WIDTH)
    gate = _GATES[model.keys.choice(ACTIVATION_KEY, _GATES, activation)]
    return FeedForward(model.width, units, gate, norm_name, sub_norm)


def _attention(
    model: Outline, adjacent_rope: bool = False, head_norms: bool = False, sub_norm: bool = False
) -> Attention:
    keys, width = model.keys, model.width
    heads = keys.integer("attention.head_count", records.MAX_HEADS)
    kv_heads = keys.integer("attention.head_count_kv", heads, heads)
    if heads % kv_heads:
        raise keys.refusal("attention.head_count_kv", f"a divisor of the {heads} heads")
    largest = min(records.MAX_HEAD_SIZE, records.MAX_WIDTH // heads)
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
    return Attention(width, AttentionShape(heads, kv_heads, head_size), rope, head_norms, sub_norm)
