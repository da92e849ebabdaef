"""Converted checkpoints, run by the engine, against what transformers computes from the checkpoints."""

import numpy as np
import pytest
from model_files import assert_pass_marks
from test_convert import write_tokenizer

from ternary import LLM
from ternary.convert import convert


@pytest.mark.parametrize("type_name", ["i2_s", "tq1_0", "tq2_0"])
@pytest.mark.parametrize("name", ["tiny-b158", "tiny-llama", "tiny-bitnet"])
def test_reference_checkpoints_meet_the_pass_marks(name, type_name, shared, tmp_path):
    convert(shared / "models" / "checkpoints" / name, tmp_path / "model.gguf", type_name)
    assert_pass_marks(LLM(tmp_path / "model.gguf"), shared / "models" / f"{name}.expected.json")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
RANDOM_MODELS = {
    "qwen3": ("qwen3", {}),
    "qwen3 with yarn": ("qwen3", YARN),
    "linear": ("llama", {"rope_type": "linear", "factor": 4.0}),
    "llama3": ("llama", LLAMA3),
    "yarn": ("llama", YARN),
    "yarn with its own ramp": ("llama", YARN | {"beta_fast": 4.0, "beta_slow": 0.5}),
    "yarn with its own magnitude": ("llama", YARN | {"attention_factor": 0.8}),
}


@pytest.mark.parametrize("case", RANDOM_MODELS)
def test_a_random_model_matches_transformers(case, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model_type, scaling = RANDOM_MODELS[case]
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=4096,
        hidden_size=96,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=256,
        initializer_range=0.12,  # sharp enough attention that positions matter
        rope_parameters={"rope_type": "default", "rope_theta": 5000.0} | scaling,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids = np.random.default_rng(0).integers(0, 4093, 150).tolist()
    with torch.no_grad():
        for weights in model.parameters():
            weights.copy_((weights.uniform_(0.5, 1.5) if weights.ndim == 1 else weights).half())
        expected = model(torch.tensor([ids])).logits[0].numpy()
    model.save_pretrained(tmp_path / "checkpoint")
    write_tokenizer(tmp_path / "checkpoint")
    convert(tmp_path / "checkpoint", tmp_path / "model.gguf", "f16")

    errors = np.abs(LLM(tmp_path / "model.gguf", n_threads=1).logits(ids) - expected)
    # Only the float16 KV cache rounds anything; a wrong scaling is off by 0.1 or more on average.
    assert errors.mean() < 0.005 and errors.max() < 0.05
