"""Conversion of small checkpoints made here, and of the reference checkpoints."""

import json
import subprocess
import sys
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from conftest import DEMO, ROOT, TINY_BITNET
from safetensors.numpy import save_file

import ternary.convert.model
from ggufio import GGUFFile
from ternary.convert import convert
from ternary.errors import TernaryError
from ternary.model.config import BITNET_KEY
from ternary.tokenizer import Tokenizer

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
PACKED = {"quantization_config": {"quant_method": "bitnet"}}
UP = "model.layers.0.mlp.up_proj.weight"
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_tokenizer(folder, **changes):
    """The demo's vocabulary, as tokenizer.json."""
    metadata = GGUFFile(DEMO).metadata
    tokens = list(metadata["tokenizer.ggml.tokens"])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    vocabulary = {token: number for number, token in enumerate(tokens[:4093])}
    definition = {
        "added_tokens": [{"id": number, "content": tokens[number], **flags} for number in range(4093, 4096)],
        "pre_tokenizer": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": list(metadata["tokenizer.ggml.merges"])},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition | changes))


def make_weights(width=256, ffn=512, vocabulary=4100):
    rng, layer = np.random.default_rng(0), "model.layers.0."
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    shapes |= {layer + name: (width,) for name in ("input_layernorm", "post_attention_layernorm")}
    shapes |= {f"{layer}self_attn.{p}_proj": (width // 2 if p in "kv" else width, width) for p in "qkvo"}
    shapes |= {f"{layer}mlp.{p}_proj": (width, ffn) if p == "down" else (ffn, width) for p in ("gate", "up", "down")}
    return {f"{name}.weight": rng.standard_normal(shape, np.float32) / 20 for name, shape in shapes.items()}


def checkpoint(folder, weights=None, **changes):
    weights = weights or make_weights()
    vocabulary, width = weights["model.embed_tokens.weight"].shape
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": len(weights["model.layers.0.mlp.down_proj.weight"].T),
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "eos_token_id": 4094,
    }
    folder = folder / "chëck point"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file(weights, folder / "model.safetensors")
    write_tokenizer(folder)
    return folder


def converted(source, type_name, tmp_path, **options):
    output = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
    convert(source, output, type_name, **options)
    return GGUFFile(output)


def trits(weights):
    return np.clip(np.round(weights / np.abs(weights).mean()), -1, 1)


def assert_refused(source, type_name, cause, tmp_path):
    before = set(tmp_path.iterdir())
    with pytest.raises(TernaryError, match=cause) as caught:
        convert(source, tmp_path / "refused.gguf", type_name)
    assert "\n" not in str(caught.value) and set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("type_name", ["f16", "q8_0", "q4_0"])
def test_a_float_model_is_not_ternarized(type_name, tmp_path, capfd):
    weights = make_weights()
    file = converted(checkpoint(tmp_path, weights), type_name, tmp_path)
    expected = gguf.quantize(weights[UP], gguf.GGMLQuantizationType[type_name.upper()])
    assert file.tensors["blk.0.ffn_up.weight"].data.tobytes() == expected.tobytes()
    assert np.array_equal(file.tensors["output_norm.weight"].floats(), weights["model.norm.weight"])
    assert BITNET_KEY not in file.metadata
    assert "output.weight" not in file.tensors and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("type_name", ["i2_s", "tq1_0", "tq2_0", "q8_0", "q4_0", "f16"])
def test_master_weights_are_rounded_as_in_training(type_name, tmp_path):
    weights = make_weights()
    file = converted(checkpoint(tmp_path, weights, weight_bits=1), type_name, tmp_path)
    tensor = file.tensors["blk.0.ffn_up.weight"]
    assert tensor.type.name == type_name.upper() and file.metadata[BITNET_KEY] is True
    np.testing.assert_allclose(tensor.floats(), trits(weights[UP]) * np.abs(weights[UP]).mean(), rtol=2**-11)


@pytest.mark.parametrize(("linear_class", "scale"), [("bitlinear", 0.25), ("autobitlinear", 4)])
def test_packed_shards_of_odd_shapes(linear_class, scale, tmp_path, monkeypatch):
    monkeypatch.setattr(ternary.convert.model, "_PIECE", 3000)
    master = make_weights(width=80, ffn=72)
    weights = dict(master)
    for name in [name for name in master if "proj" in name]:
        quarters = np.split((trits(master[name]) + 1).astype(np.uint8), 4)
        weights[name] = sum(quarter << 2 * i for i, quarter in enumerate(quarters))
        weights[name + "_scale"] = np.array([4], ml_dtypes.bfloat16)
    folder = checkpoint(tmp_path, weights, quantization_config={"quant_method": "bitnet", "linear_class": linear_class})
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    tensors = converted(folder, "i2_s", tmp_path).tensors
    assert np.array_equal(tensors["blk.0.ffn_up.weight"].floats(), trits(master[UP]) * scale)
    order = [20 * head + i + half for head in range(2) for i in range(10) for half in (0, 10)]
    keys = trits(master["model.layers.0.self_attn.k_proj.weight"])
    assert np.array_equal(tensors["blk.0.attn_k.weight"].floats(), keys[order] * scale)
    assert_refused(folder, "tq2_0", "80 columns.*use i2_s", tmp_path)
    (folder / "model-1.safetensors").unlink()
    assert_refused(folder, "i2_s", r"missing: .*model-1\.safetensors", tmp_path)


def test_weights_that_are_ternary_already_keep_their_scales(tmp_path):
    weights = make_weights()
    assert_refused(checkpoint(tmp_path, weights), "tq2_0", "is not ternary", tmp_path)
    for name in [name for name in weights if "proj" in name]:
        weights[name] = trits(weights[name]) * np.arange(1, len(weights[name]) + 1, dtype=np.float32)[:, None]
    folder = checkpoint(tmp_path, weights)
    assert np.array_equal(converted(folder, "tq1_0", tmp_path).tensors["blk.0.ffn_up.weight"].floats(), weights[UP])
    assert_refused(folder, "i2_s", "one scale for the whole matrix", tmp_path)


def test_the_head_is_dropped_only_if_it_is_the_embedding(tmp_path):
    weights = make_weights()
    for factor in (1, 2):
        folder = checkpoint(tmp_path, weights | {"lm_head.weight": weights["model.embed_tokens.weight"] * factor})
        assert ("output.weight" in converted(folder, "f16", tmp_path).tensors) == (factor == 2)


def test_gguf_to_gguf_and_back(tmp_path):
    original = GGUFFile(TINY_BITNET)
    there = converted(TINY_BITNET, "tq1_0", tmp_path)
    back = converted(converted(there.path, "q4_0", tmp_path).path, "i2_s", tmp_path)
    assert (there.metadata["general.file_type"], back.metadata["general.file_type"]) == (36, 40)
    assert back.value_types.items() >= original.value_types.items() and there.metadata[BITNET_KEY] is True
    assert back.tensors["token_embd.weight"].type.name == "Q8_0"  # kept, once it is quantized
    for name, tensor in original.tensors.items():
        if name.startswith("blk."):
            assert back.tensors[name].type == tensor.type
            np.testing.assert_allclose(back.tensors[name].floats(), tensor.floats(), rtol=2**-11)


def test_an_arm_file_is_rewritten_in_the_published_layout(tmp_path):
    name = "blk.0.attn_q.weight"
    expected = GGUFFile(TINY_BITNET, i2s_layout="arm").tensors[name].floats()
    assert np.array_equal(converted(TINY_BITNET, "i2_s", tmp_path, i2s_layout="arm").tensors[name].floats(), expected)


def test_nothing_is_overwritten_without_force(tmp_path):
    folder, output = checkpoint(tmp_path), tmp_path / "model.gguf"
    output.write_bytes(b"precious")
    for type_name, force, cause in [("f16", False, "already exists"), ("i2_s", True, "not ternary")]:
        with pytest.raises(TernaryError, match=cause):
            convert(folder, output, type_name, force=force)
        assert output.read_bytes() == b"precious"
    convert(folder, output, "f16", force=True)
    for source, target in [(output, output), (folder, folder / "model.safetensors")]:
        with pytest.raises(TernaryError, match="that is being converted"):
            convert(source, target, "q4_0", force=True)
    assert GGUFFile(output).metadata["general.name"] == "chëck point"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma"}, "gemma.* is not supported"),
        ({"hidden_act": "gelu"}, "gelu.* is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"hidden_size": "wide"}, "hidden_size.* is not of type int"),
        ({"intermediate_size": 64}, r"\(512, 256\), but config.json calls for \(64, 256\)"),
        ({"num_hidden_layers": 2**30}, r"lacks the tensor model\.layers\.1\."),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head"),
    ],
)
def test_unusable_configs(changes, cause, tmp_path):
    assert_refused(checkpoint(tmp_path, **changes), "f16", cause, tmp_path)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"model.layers.0.self_attn.q_proj.bias": np.zeros(256, np.float32)}, r"does not use: .*q_proj\.bias"),
        ({UP: np.full((512, 256), np.nan, np.float32)}, "not finite"),
        ({UP: np.full((512, 256), 1e6, np.float32)}, "range of float16"),
        ({UP: np.zeros((128, 256), np.uint8)}, "lacks the tensor .*weight_scale"),
        ({UP: np.full((128, 256), 3, np.uint8), UP + "_scale": np.ones(1, np.float32)}, "not a trit"),
    ],
)
def test_unusable_tensors(extra, cause, tmp_path):
    assert_refused(checkpoint(tmp_path, make_weights() | extra, **PACKED), "f16", cause, tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", b"\xff" * 64, "truncated or corrupt"),
        ("config.json", b"{", "not valid JSON"),
        ("tokenizer.json", b"[" * 100_000, "not valid JSON"),
        ("tokenizer.json", b"{}", "neither tokenizer.json nor"),
    ],
    ids=["pointer", "garbage", "cut short", "nested", "empty"],
)
def test_damaged_files(name, content, cause, tmp_path):
    folder = checkpoint(tmp_path)
    (folder / name).write_bytes(content)
    assert_refused(folder, "f16", cause, tmp_path)


def split(pattern):
    return [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]


DIGITS = {"type": "Digits", "individual_digits": True}
PRE_TOKENIZERS = {
    "gpt-2": [BYTE_LEVEL],
    "llama-bpe": [*split(LLAMA3_SPLIT), BYTE_LEVEL | {"use_regex": False}],
    "qwen2": [*split(LLAMA3_SPLIT.replace("{1,3}", "")), BYTE_LEVEL | {"use_regex": False}],
    "qwen35": [*split(QWEN35_SPLIT), BYTE_LEVEL | {"use_regex": False}],
    "smollm": [DIGITS, BYTE_LEVEL],
    "falcon3": [{"type": "Punctuation", "behavior": "Contiguous"}, BYTE_LEVEL, *split("[0-9]")],
}
TEXT = "It's 2024:  3.14159, WE'LL pay $100...\r\n\n\tnaïve 東京 (really)!"


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_pre_tokenizers_are_recognised_from_their_definition(name, tmp_path):
    folder = checkpoint(tmp_path, make_weights(32, 32))
    write_tokenizer(folder, pre_tokenizer={"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[name]})
    metadata = converted(folder, "f16", tmp_path).metadata
    assert metadata["tokenizer.ggml.pre"] == name and len(metadata["tokenizer.ggml.tokens"]) == 4100
    reference = pytest.importorskip("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert Tokenizer(metadata).encode(TEXT) == reference.encode(TEXT).ids


def test_other_ways_to_cut_text_are_refused(tmp_path):
    folder = checkpoint(tmp_path, make_weights(32, 32))
    write_tokenizer(folder, pre_tokenizer={"type": "Sequence", "pretokenizers": [*split("[a-z]+"), BYTE_LEVEL]})
    assert_refused(folder, "f16", r"unsupported pre-tokenizer .*\[a-z\]", tmp_path)
    write_tokenizer(folder, normalizer={"type": "Lowercase"})
    assert_refused(folder, "f16", "Lowercase", tmp_path)


def test_chat_template_and_ends_of_turn_from_files_saved_on_windows(tmp_path):
    folder = checkpoint(tmp_path, make_weights(32, 32))
    files = {
        "generation_config.json": json.dumps({"eos_token_id": [4094, 77]}),
        "tokenizer_config.json": json.dumps({"eos_token": {"content": "<|eot_id|>"}, "chat_template": "older"}),
        "chat_template.jinja": "é\r\n{{ messages }}",
    }
    for name, content in files.items():
        (folder / name).write_bytes(content.encode("utf-8-sig"))
    metadata = converted(folder, "f16", tmp_path).metadata
    assert metadata["tokenizer.chat_template"] == "é\n{{ messages }}"
    assert Tokenizer(metadata).eos_id == 4095 and set(Tokenizer(metadata).stop_ids) == {77, 4094, 4095}


def test_sampling_settings_and_an_added_eos(tmp_path):
    folder = checkpoint(tmp_path, make_weights(32, 32))
    settings = {"temperature": 1, "top_k": 20.0, "top_p": 0.75, "min_p": None, "repetition_penalty": 1.25}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer_config.json").write_text('{"add_eos_token": true}')
    file = converted(folder, "f16", tmp_path)
    keys = {key: file.value_types[key] for key in file.metadata if key.startswith("general.sampling.")}
    assert {key[17:]: (file.metadata[key], kind.name) for key, (kind,) in keys.items()} == {
        "temp": (1, "FLOAT32"),
        "top_k": (20, "INT32"),
        "top_p": (0.75, "FLOAT32"),
        "penalty_repeat": (1.25, "FLOAT32"),
    }
    assert Tokenizer(file.metadata).encode("", add_eos=True) == [4094]
    (folder / "generation_config.json").write_text('{"top_p": "high"}')
    assert_refused(folder, "f16", "top_p", tmp_path)


def test_memory_does_not_grow_with_the_largest_tensor(tmp_path):
    weights = make_weights(ffn=256)
    weights[UP] = weights[UP.replace("up", "gate")] = np.tile(weights[UP], (160, 1))
    weights[UP.replace("up", "down")] = weights[UP].T.copy()
    folder = checkpoint(tmp_path, weights, weight_bits=1)
    tracemalloc.start()
    try:
        convert(folder, tmp_path / "model.gguf", "i2_s")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights[UP].nbytes / 2


def test_conversion_needs_no_torch():
    code = "import sys, ternary.convert; print({'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"


@pytest.mark.parametrize("name", ["tiny-b158", "tiny-llama", "tiny-bitnet"])
def test_reference_checkpoints_give_the_reference_files(name, shared, tmp_path):
    ours = converted(shared / "models" / "checkpoints" / name, "i2_s", tmp_path)
    theirs = GGUFFile(shared / "models" / f"{name}-i2_s.gguf")
    assert ours.tensors.keys() == theirs.tensors.keys()
    for tensor in theirs.tensors.values():
        assert ours.tensors[tensor.name].type == tensor.type
        assert np.allclose(ours.tensors[tensor.name].floats(), tensor.floats(), rtol=1e-6, atol=0)
    assert ours.metadata["general.architecture"] == theirs.metadata["general.architecture"]
    assert Tokenizer(ours.metadata).encode(TEXT) == Tokenizer(theirs.metadata).encode(TEXT)


def test_sentence_piece_that_survives_only_as_tokenizer_json(tmp_path):
    metadata = GGUFFile(TINY_BITNET).metadata
    ids = {piece: number for number, piece in enumerate(metadata["tokenizer.ggml.tokens"])}
    merges = [[p[:i], p[i:]] for p in list(ids)[259:] for i in range(1, len(p)) if p[:i] in ids and p[i:] in ids]
    folder = checkpoint(tmp_path, make_weights(32, 32), eos_token_id=2)
    write_tokenizer(
        folder,
        added_tokens=[{"id": ids[text], "content": text, "special": True} for text in ("<unk>", "<s>", "</s>")],
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        post_processor={"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}]},
        model={"type": "BPE", "vocab": ids, "merges": merges, "unk_token": "<unk>", "byte_fallback": True},
    )
    assert Tokenizer(converted(folder, "f16", tmp_path).metadata).encode(TEXT) == Tokenizer(metadata).encode(TEXT)
