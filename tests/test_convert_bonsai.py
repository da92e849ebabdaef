"""Qwen3.5 checkpoints, and Bonsai's tensor types.

transformers' logits are recorded. To record them again, run this file with Python where it is installed.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from conftest import DATA, TINY_BITNET
from model_files import rewritten, tensor
from safetensors.numpy import save_file
from test_convert import UP, assert_refused, checkpoint, converted, make_weights, trits, write_tokenizer

from ggufio import TYPES, Codes, GGUFFile
from ggufio.encode import encode
from ggufio.writer import NewTensor
from ternary import LLM

RECORDED = DATA / "qwen35_logits.npy"
IDS = np.random.RandomState(1).randint(0, 4093, 40).tolist()
SOME_TOKENS = slice(0, None, 128)
WIDTH, KEY_HEADS, VALUE_HEADS, SIZE = 128, 2, 6, 64
TEXT_CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 4096,
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_key_head_dim": SIZE,
    "linear_value_head_dim": SIZE,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]},
    "eos_token_id": 4094,
}


def qwen35_weights():
    inner, channels = VALUE_HEADS * SIZE, (2 * KEY_HEADS + VALUE_HEADS) * SIZE
    common = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "mlp.down_proj": (WIDTH, 256)}
    common |= {"mlp.gate_proj": (256, WIDTH), "mlp.up_proj": (256, WIDTH)}
    attention = {"q_proj": (512, WIDTH), "k_proj": (128, WIDTH), "v_proj": (128, WIDTH), "o_proj": (WIDTH, 256)}
    attention |= {"q_norm": (64,), "k_norm": (64,)}
    delta = {"in_proj_qkv": (channels, WIDTH), "in_proj_z": (inner, WIDTH), "out_proj": (WIDTH, inner), "norm": (SIZE,)}
    delta |= {"in_proj_a": (VALUE_HEADS, WIDTH), "in_proj_b": (VALUE_HEADS, WIDTH), "conv1d": (channels, 1, 4)}
    shapes = {
        "model.embed_tokens.weight": (4096, WIDTH),
        "lm_head.weight": (4096, WIDTH),
        "model.norm.weight": (WIDTH,),
    }
    for number, kind in enumerate(TEXT_CONFIG["layer_types"]):
        layer = f"model.layers.{number}."
        mixer, parts = ("self_attn", attention) if kind == "full_attention" else ("linear_attn", delta)
        shapes |= {f"{layer}{name}.weight": shape for name, shape in common.items()}
        shapes |= {f"{layer}{mixer}.{name}.weight": shape for name, shape in parts.items()}
        if parts is delta:
            shapes |= {f"{layer}{mixer}.{name}": (VALUE_HEADS,) for name in ("A_log", "dt_bias")}
    rng, weights = np.random.RandomState(0), {}
    for name, shape in shapes.items():
        values = rng.uniform(-0.5, 0.5, shape) if len(shape) == 1 else rng.normal(0, shape[-1] ** -0.5, shape)
        offset = 1 if name.endswith("linear_attn.norm.weight") else -2 if name.endswith("A_log") else 0
        weights[name] = (values + offset).astype(np.float16)
    return weights


def qwen35_checkpoint(folder, weights, config=TEXT_CONFIG):
    (folder := folder / "qwen35").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    write_tokenizer(folder)
    return folder


def assert_recorded_logits(file):
    with LLM(file.path, n_threads=1) as llm:
        errors = np.abs(llm.logits(IDS)[:, SOME_TOKENS] - np.load(RECORDED))
    # Only float16 rounds anything; heads in a wrong order are off by 0.1 or more on average.
    assert errors.mean() < 0.003 and errors.max() < 0.03


@pytest.mark.parametrize("has_vision", [False, True])
def test_qwen35_matches_transformers(has_vision, tmp_path, monkeypatch):
    weights, config = qwen35_weights(), TEXT_CONFIG
    if has_vision:
        monkeypatch.setattr("ternary.convert.model._PIECE", 100 * WIDTH)  # pieces end inside heads
        weights = {name.replace("model.", "model.language_model."): values for name, values in weights.items()}
        weights |= dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], np.ones((2, 2), np.float16))
        config = {"model_type": "qwen3_5", "text_config": TEXT_CONFIG, "vision_config": {"hidden_size": 2}}
    file = converted(qwen35_checkpoint(tmp_path, weights, config), "f16", tmp_path)
    assert {file.tensors[f"blk.0.ssm_{name}.weight"].type.name for name in ("alpha", "beta", "conv1d")} == {"F32"}
    assert file.metadata["tokenizer.ggml.eos_token_id"] == 4094
    assert_recorded_logits(file)


def test_a_rotated_checkpoint_computes_what_the_plain_one_does(tmp_path):
    weights, rng = qwen35_weights(), np.random.default_rng(0)
    signs = {width: rng.choice([-1, 1], width) for width in (128, 256, 384)}
    hadamard = (-1.0) ** np.bitwise_count(np.arange(128)[:, None] & np.arange(128)) / np.sqrt(128)
    records = []
    for name, values in weights.items():
        if values.ndim == 2 and not name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            blocks = (values * signs[values.shape[1]]).reshape(-1, 128)
            weights[name] = (blocks @ hadamard).reshape(values.shape).astype(np.float32)
            records.append({"name": name, "axis": -1} | ({"role": "inverse-after-lookup"} if "embed" in name else {}))
    manifest = {
        "schema_version": 2,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "transform": {"name": "normalized-signed-sylvester-walsh-hadamard", "block_size": 128, "sign_mode": "explicit"},
        "signs": {width: vector.tolist() for width, vector in signs.items()},
        "tensors": records,
    }
    folder = qwen35_checkpoint(tmp_path, weights)
    (folder / "hadamard_packing.json").write_text(json.dumps(manifest))
    assert_recorded_logits(converted(folder, "f16", tmp_path))
    gate = {"name": "model.layers.0.linear_attn.in_proj_a.weight", "axis": -1}
    for changes, cause in [({"schema_version": 4}, "schema_version"), ({"tensors": [*records, gate]}, "ssm_alpha")]:
        (folder / "hadamard_packing.json").write_text(json.dumps(manifest | changes))
        assert_refused(folder, "f16", cause, tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "qwen3_5_moe_text"}, "qwen3_5_moe_text"),
        ({"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ({"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types"),
    ],
)
def test_unusable_qwen35_configs(changes, cause, tmp_path):
    assert_refused(qwen35_checkpoint(tmp_path, qwen35_weights(), TEXT_CONFIG | changes), "f16", cause, tmp_path)


def test_a_ternary_checkpoint_has_its_embedding_packed_too(tmp_path):
    weights = qwen35_weights()
    for name, values in weights.items():
        if values.ndim == 2 and not name.endswith(("lm_head.weight", "in_proj_a.weight", "in_proj_b.weight")):
            weights[name] = trits(values) * np.abs(values[:, ::128]).repeat(128, axis=1)
    folder = qwen35_checkpoint(tmp_path, weights)
    ours, floats = converted(folder, "q2_0", tmp_path).tensors, converted(folder, "f16", tmp_path).tensors
    names = ("token_embd", "output", "blk.0.ssm_out", "blk.0.ssm_alpha")
    assert [ours[f"{name}.weight"].type.name for name in names] == ["Q2_0", "F16", "Q2_0", "F32"]
    assert all(np.array_equal(ours[name].floats(), floats[name].floats()) for name in floats)


def test_trilm_with_a_scale_for_each_shard(tmp_path):
    weights = make_weights(vocabulary=4096)
    for name in [name for name in weights if "proj" in name]:
        weights[name] = trits(weights[name]) * np.where(np.arange(weights[name].shape[1]) < 192, 0.5, 0.75).astype("f4")
    folder = checkpoint(tmp_path, weights)
    for type_name in ("tq2_0", "i2_s", "pq2_0"):
        assert_refused(folder, type_name, "use q2_0", tmp_path)
    assert np.array_equal(converted(folder, "q2_0", tmp_path).tensors["blk.0.ffn_up.weight"].floats(), weights[UP])


def coded(name, type_name, levels):
    """A matrix of random codes, with scales of both signs and one group of zeros."""
    rng = np.random.default_rng(0)
    codes = rng.choice(levels, (8, 256)).astype(np.uint8)
    scales = rng.normal(size=(8, 2)).astype(np.float16).astype(np.float32)
    codes[0, :64] = 1 if 1 in levels else 0
    data = encode(Codes(codes, scales, scales / -2 if type_name == "Q1_0" else None), type_name)
    return NewTensor(name, codes.shape, TYPES[type_name], [data])


@pytest.mark.parametrize(
    ("source", "levels", "exact"),
    [
        ("PTQ1_0", [0, 1, 2], ["pq2_0", "ptq1_0", "q2_0"]),
        ("Q2_0", [0, 1, 2, 3], ["pq2_0", "q2_0"]),
        ("PQ2_0", [0, 2], ["pq2_0", "ptq1_0", "q2_0", "q1_0"]),
        ("Q1_0", [0, 1], ["pq2_0", "ptq1_0", "q2_0", "q1_0"]),
    ],
)
def test_rewriting_changes_no_weight_or_is_refused(source, levels, exact, tmp_path):
    packed = ["token_embd.weight", "output.weight", "blk.0.ffn_up.weight", "blk.0.ssm_beta.weight"]
    noise = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
    draft = Codes((noise * 30 + 128).astype(np.uint8), np.ones((8, 8), np.float32))
    kept = {"blk.0.ssm_alpha.weight": "F32", "blk.0.ssm_conv1d.weight": "F32", "blk.4.ffn_up.weight": "Q8_0"}
    tensors = [coded(name, source, levels) for name in packed] + [
        tensor(n, draft if kind == "Q8_0" else noise, kind) for n, kind in kept.items()
    ]
    keys = {"bitnet.block_count": 5, "bitnet.nextn_predict_layers": 1, "prism.hadamard.sign_values": np.int32([1, -1])}
    path = tmp_path / "source.gguf"
    rewritten(TINY_BITNET, path, keys, tensors, without=set(GGUFFile(TINY_BITNET).tensors) - set(packed))
    original = GGUFFile(path)
    for type_name in ("pq2_0", "ptq1_0", "q2_0", "q1_0"):
        if type_name not in exact:
            assert_refused(path, type_name, r"\.weight is not (ternary|binary) with one scale for each 128", tmp_path)
            continue
        file = converted(path, type_name, tmp_path)
        assert {name: t.type.name for name, t in file.tensors.items()} == dict.fromkeys(
            packed, type_name.upper()
        ) | kept
        assert all(np.array_equal(t.floats(), original.tensors[name].floats()) for name, t in file.tensors.items())
        assert file.metadata["prism.hadamard.sign_values"].tolist() == [1, -1]
        if type_name == "q2_0":
            scales = file.tensors["output.weight"].codes().scales
            assert np.array_equal(scales[:, ::2], scales[:, 1::2])


@pytest.mark.parametrize(("source", "target"), [("ptq1_0", "q2_0"), ("q2_0", "pq2_0"), ("pq2_0", "ptq1_0")])
def test_bonsai_becomes_its_twin(source, target, shared, tmp_path):
    ours = converted(shared / "models" / f"tiny-bonsai2-{source}.gguf", target, tmp_path)
    twin = GGUFFile(shared / "models" / f"tiny-bonsai2-{target}.gguf")
    assert ours.tensors.keys() == twin.tensors.keys() and ours.value_types.items() >= twin.value_types.items()
    for name, theirs in twin.tensors.items():
        assert ours.tensors[name].type == theirs.type and np.array_equal(ours.tensors[name].floats(), theirs.floats())


if __name__ == "__main__":
    import torch
    import transformers

    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        folder = qwen35_checkpoint(Path(name), qwen35_weights())
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        np.save(RECORDED, model(torch.tensor([IDS])).logits[0, :, SOME_TOKENS].numpy())
