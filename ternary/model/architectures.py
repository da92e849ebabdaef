"""Each architecture, as the layers of its blocks."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ternary.kernels.rope import NO_ROPE, Rope
from ternary.model.layers.base import Block
from ternary.model.layers.branch import Branch
from ternary.model.outline import WINDOW_KEY, Outline
from ternary.model.rope import plain_frequencies, read_base

_ATTENTION, _FEED_FORWARD = Branch("attn_norm"), Branch("ffn_norm")


class Graph(NamedTuple):
    blocks: list[Block]
    embedding_scale: float = 1.0
    head_scale: float = 1.0


def _llama(model: Outline) -> Graph:
    return Graph([(model.attention(_ATTENTION, adjacent_rope=True), model.feed_forward(_FEED_FORWARD))] * model.blocks)


def _bitnet(model: Outline, activation: str = "silu") -> Graph:
    attention = model.attention(Branch("attn_norm", {"attn_output": "attn_sub_norm"}))
    feed_forward = model.feed_forward(Branch("ffn_norm", {"ffn_down": "ffn_sub_norm"}), activation)
    return Graph([(attention, feed_forward)] * model.blocks)


def _bitnet_b158(model: Outline) -> Graph:
    return _bitnet(model, "relu2")


def _qwen3(model: Outline) -> Graph:
    attention = model.attention(Branch("attn_norm", model.input_norms()), "before RoPE")
    return Graph([(attention, model.feed_forward(Branch("ffn_norm", model.input_norms())))] * model.blocks)


def _qwen35(model: Outline) -> Graph:
    attention, delta = model.attention(_ATTENTION, "before RoPE", gated=True), model.delta()
    feed_forward = model.feed_forward(Branch("post_attention_norm"))
    return Graph([(delta if recurrent else attention, feed_forward) for recurrent in model.recurrent_blocks()])


def _gemma3(model: Outline) -> Graph:
    keys, norms = model.keys, model.input_norms()
    full = model.attention(Branch("attn_norm", norms, "post_attention_norm"), "before RoPE")
    feed_forward = model.feed_forward(Branch("ffn_norm", norms, "post_ffw_norm"), "gelu_pytorch_tanh")
    if model.blocks == 62 and model.width != full.shape.heads * full.shape.head_size:
        raise keys.refusal("block_count", "a model other than the 27B, which scales its attention in its own way,")
    mixers = [full] * model.blocks
    if not keys.is_unset(WINDOW_KEY, 0):
        frequencies = plain_frequencies(keys, full.shape.head_size, read_base(keys, "rope.freq_base_swa"))
        local = model.sliding(full, Rope(frequencies, adjacent=False))
        mixers = [local if slides else full for slides in model.sliding_blocks(period=6)]
    return Graph([(mixer, feed_forward) for mixer in mixers], embedding_scale=model.width**0.5)


def _hunyuan_dense(model: Outline) -> Graph:
    keys, base, (_, _, size) = model.keys, read_base(model.keys), model.heads()
    if not keys.is_unset("rope.scaling.alpha", 0):  # NTK scaling, which most files have already put in the base
        base *= keys.real("rope.scaling.alpha") ** (size / max(size - 2, 1))
    attention = model.attention(_ATTENTION, "after RoPE", rope_base=base)
    return Graph([(attention, model.feed_forward(_FEED_FORWARD))] * model.blocks)


def _minicpm(model: Outline) -> Graph:
    """Files from before these keys get the first MiniCPM's scales."""
    keys = model.keys
    scale = keys.real("residual_scale", 1.4 / model.blocks**0.5)
    attention = model.attention(Branch("attn_norm", scale=scale), adjacent_rope=True)
    blocks: list[Block] = [(attention, model.feed_forward(Branch("ffn_norm", scale=scale)))] * model.blocks
    return Graph(blocks, keys.real("embedding_scale", 12.0), 1 / keys.real("logit_scale", model.width / 256))


def _maple(model: Outline) -> Graph:
    base = read_base(model.keys, "rope.freq_base_swa", read_base(model.keys))
    attention, experts = model.attention(_ATTENTION, "before RoPE", rope_base=base), model.experts()
    local, full = model.sliding(attention, attention.rope), replace(attention, rope=NO_ROPE)
    return Graph([(local if slides else full, experts) for slides in model.sliding_blocks()])


ARCHITECTURES: dict[str, Callable[[Outline], Graph]] = {
    "llama": _llama,
    "bitnet": _bitnet,
    "bitnet-b1.58": _bitnet_b158,
    "bitnet-25": _bitnet_b158,
    "qwen3": _qwen3,
    "qwen35": _qwen35,
    "gemma3": _gemma3,
    "hunyuan-dense": _hunyuan_dense,
    "minicpm": _minicpm,
    "maple": _maple,
}
