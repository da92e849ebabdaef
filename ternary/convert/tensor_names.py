"""What checkpoints call the tensors that GGUF names."""

from collections.abc import Collection

from ternary.model.names import EMBEDDING, FINAL_NORM, HEAD

_OUTSIDE_LAYERS = {EMBEDDING: "model.embed_tokens.weight", FINAL_NORM: "model.norm.weight", HEAD: "lm_head.weight"}
# Each has ".weight" after it on both sides. Where families differ, the first that the checkpoint has counts.
_MODULES = {
    "attn_norm": ["input_layernorm"],
    "attn_q": ["self_attn.q_proj"],
    "attn_k": ["self_attn.k_proj"],
    "attn_v": ["self_attn.v_proj"],
    "attn_q_norm": ["self_attn.q_norm"],
    "attn_k_norm": ["self_attn.k_norm"],
    "attn_sub_norm": ["self_attn.attn_sub_norm", "self_attn.inner_attn_ln"],
    "attn_output": ["self_attn.o_proj"],
    "attn_qkv": ["linear_attn.in_proj_qkv"],
    "attn_gate": ["linear_attn.in_proj_z"],
    "ssm_alpha": ["linear_attn.in_proj_a"],
    "ssm_beta": ["linear_attn.in_proj_b"],
    "ssm_conv1d": ["linear_attn.conv1d"],
    "ssm_norm": ["linear_attn.norm"],
    "ssm_out": ["linear_attn.out_proj"],
    "ffn_norm": ["post_attention_layernorm"],
    "post_attention_norm": ["post_attention_layernorm"],
    "ffn_gate": ["mlp.gate_proj"],
    "ffn_up": ["mlp.up_proj"],
    "ffn_sub_norm": ["mlp.ffn_sub_norm", "mlp.ffn_layernorm"],
    "ffn_down": ["mlp.down_proj"],
}
_IN_LAYERS = {f"{name}.weight": [f"{module}.weight" for module in modules] for name, modules in _MODULES.items()}
_IN_LAYERS |= {"ssm_a": ["linear_attn.A_log"], "ssm_dt.bias": ["linear_attn.dt_bias"]}


def checkpoint_name(name: str, present: Collection[str]) -> str:
    if name in _OUTSIDE_LAYERS:
        return _OUTSIDE_LAYERS[name]
    _, number, part = name.split(".", 2)
    names = [f"model.layers.{number}.{ending}" for ending in _IN_LAYERS[part]]
    return next((name for name in names if name in present), names[0])


def text_name(name: str) -> str:
    """The name that a tensor of a model with a vision tower has in a model without."""
    return name.replace("model.language_model.", "model.", 1)


def is_needed(name: str) -> bool:
    """Text needs no vision tower and no draft (MTP) head, and old checkpoints' RoPE frequencies are in the config."""
    return not (name.startswith(("model.visual.", "mtp.")) or name.endswith("rotary_emb.inv_freq"))


def part_of(name: str) -> str:
    """A GGUF name without its block and its ending, such as "attn_q"."""
    return name.split(".")[2 if name.startswith("blk.") and name.count(".") > 1 else 0]
