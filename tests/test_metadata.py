"""A key under the architecture's prefix is used, known to be harmless, or refused by name."""

import json

import numpy as np
import pytest
from conftest import DATA, DEMO, TINY_BITNET
from model_files import random_model, rewritten, tensor

from ggufio import GGUFFile
from ternary import LLM, TernaryError
from ternary.cli.inspection import describe
from ternary.model.config import BITNET_KEY, read_config

IDS = [1, 5, 9, 200]


def relabelled(path, architecture, more=None):
    with GGUFFile(DEMO) as file:
        old = [key for key in file.metadata if key.startswith("bitnet-b1.58.")]
        new = {architecture + key.removeprefix("bitnet-b1.58"): file.metadata[key] for key in old}
    return rewritten(DEMO, path, {"general.architecture": architecture} | new | (more or {}), without=old)


def gate(path):
    with GGUFFile(path) as file:
        return read_config(file).blocks[0][1].gate.name


def test_2b4t_labelled_bitnet_gives_its_recorded_text(tmp_path, demo):
    path, case = (
        relabelled(tmp_path / "model.gguf", "bitnet"),
        json.loads((DATA / "tiny-b158.expected.json").read_bytes())["cases"][0],
    )
    llm = LLM(path)
    assert np.array_equal(llm.logits(IDS), demo.logits(IDS))
    assert llm.generate(case["prompt"], temperature=0, max_tokens=12).tokens == case["greedy_ids"][:12]
    assert any("ReLU²" in repair for repair in describe(llm.loaded.file)["repairs"])


def test_a_1bitllm_model_labelled_b158_keeps_silu(tmp_path):
    source = random_model(tmp_path / "source.gguf", "bitnet-b1.58")
    embedding = [tensor("token_embd.weight", np.zeros((32002, 256)), "F16")]
    keys = {"tokenizer.ggml.model": "llama", "bitnet-b1.58.vocab_size": 32002}
    assert gate(rewritten(source, tmp_path / "m.gguf", keys, embedding)) == "SILU_GATE"


def test_hidden_activation_decides_the_gate(tmp_path):
    assert gate(TINY_BITNET) == "SILU_GATE"
    assert gate(rewritten(TINY_BITNET, tmp_path / "a.gguf", {"bitnet.hidden_activation": "relu2"})) == "RELU2_GATE"
    assert gate(relabelled(tmp_path / "b.gguf", "bitnet", {"bitnet.hidden_activation": "silu"})) == "SILU_GATE"
    assert gate(rewritten(DEMO, tmp_path / "c.gguf", {"bitnet-b1.58.hidden_activation": "silu"})) == "SILU_GATE"


def test_a_silu_checkpoint_converted_by_version_0_1_keeps_its_gate_whatever_its_vocabulary(tmp_path):
    assert (
        gate(relabelled(tmp_path / "m.gguf", "bitnet", {BITNET_KEY: True, "bitnet.attention.key_length": 128}))
        == "SILU_GATE"
    )


def test_keys_that_change_nothing_are_passed_over(tmp_path):
    keys = {"rope.scaling.finetuned": True, "tensor_data_layout": "Meta AI original pth", "expert_count": 0}
    keys |= {"expert_used_count": 0, "attention.layer_norm_epsilon": 1e-5, "embedding_scale": 1.0, "pooling_type": 0}
    keys |= {"attention.sliding_window": 4096, "attention.scale": 0.125, "rope.scaling.original_context_length": 64}
    keys |= {"attention.head_count": np.full(4, 4, np.int32), "attention.causal": True, "nextn_predict_layers": 0}
    path = rewritten(TINY_BITNET, tmp_path / "model.gguf", {f"bitnet.{key}": value for key, value in keys.items()})
    assert np.array_equal(LLM(path).logits(IDS), LLM(TINY_BITNET).logits(IDS))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_activation", "gelu"),
        ("embedding_scale", 12.0),
        ("residual_scale", 0.22),
        ("logit_scale", 4.0),
        ("attention.scale", 0.5),
        ("attention.temperature_scale", 0.1),
        ("attention.rope_pattern", np.array([True, True, False, True])),
        ("attention.head_count_kv", np.array([4, 4, 2, 4], np.int32)),
        ("use_parallel_residual", True),
        ("swiglu_clamp", 7.0),
        ("a_key_of_the_future", 1),
    ],
)
def test_any_other_key_is_refused_by_name_unless_the_user_ignores_it(tmp_path, key, value):
    path = rewritten(TINY_BITNET, tmp_path / "model.gguf", {f"bitnet.{key}": value})
    with pytest.raises(TernaryError, match=rf"bitnet\.{key}.*--ignore-key"):
        LLM(path)
    assert np.array_equal(LLM(path, ignore_keys=[f"bitnet.{key}"]).logits(IDS), LLM(TINY_BITNET).logits(IDS))


def test_tokens_that_the_file_suppresses_are_never_chosen(tmp_path, demo):
    greedy = {"temperature": 0, "max_tokens": 8}
    favourite = demo.generate("Water is", **greedy).tokens[0]
    path = rewritten(DEMO, tmp_path / "model.gguf", {"tokenizer.ggml.suppress_tokens": np.array([favourite], np.int32)})
    expected = demo.generate("Water is", logit_bias={favourite: -np.inf}, **greedy).tokens
    assert LLM(path).generate("Water is", **greedy).tokens == expected
