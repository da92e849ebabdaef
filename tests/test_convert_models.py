"""Converted checkpoints and the committed models, against what transformers computes from their checkpoints.

Its results are recorded. To record them again, run this file with Python where it and ../shared are present.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from conftest import DATA, DEMO, ROOT, TINY_BITNET
from model_files import assert_pass_marks
from test_convert import checkpoint

from ternary import LLM
from ternary.convert import convert

RECORDED_LOGITS, RECORDED_PERPLEXITIES = DATA / "graph_logits.npz", DATA / "perplexities.json"
IDS = np.random.RandomState(0).randint(0, 4093, 150).tolist()
SOME_LOGITS = np.s_[4::5, ::128]
COMMITTED = {"tiny-b158": DEMO, "tiny-bitnet": TINY_BITNET}
PROSE, WINDOW = DATA / "prose.txt", 128  # model-written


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


def random_checkpoint(folder, case):
    model_type, scaling = RANDOM_MODELS[case]
    layer = {"input_layernorm": (96,), "post_attention_layernorm": (96,), "mlp.down_proj": (96, 160)}
    layer |= {"mlp.gate_proj": (160, 96), "mlp.up_proj": (160, 96), "self_attn.o_proj": (96, 128)}
    layer |= {"self_attn.q_proj": (128, 96), "self_attn.k_proj": (64, 96), "self_attn.v_proj": (64, 96)}
    layer |= {"self_attn.q_norm": (32,), "self_attn.k_norm": (32,)} if model_type == "qwen3" else {}
    shapes = {f"layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    rng, weights = np.random.RandomState(0), {}  # whose numbers, unlike a Generator's, never change
    for name, shape in (shapes | {"embed_tokens": (4096, 96), "norm": (96,)}).items():
        # Sharp enough attention that positions matter.
        values = rng.uniform(0.5, 1.5, shape) if len(shape) == 1 else rng.normal(0, 0.12, shape)
        weights[f"model.{name}.weight"] = values.astype(np.float16)
    rope = {"rope_type": "default", "rope_theta": 5000.0} | scaling
    sizes = {"num_hidden_layers": 2, "head_dim": 32, "max_position_embeddings": 256, "rms_norm_eps": 1e-6}
    return checkpoint(folder, weights, model_type=model_type, rope_parameters=rope, **sizes)


@pytest.mark.parametrize("case", RANDOM_MODELS)
def test_a_random_model_matches_transformers(case, tmp_path):
    convert(random_checkpoint(tmp_path, case), tmp_path / "model.gguf", "f16")
    with LLM(tmp_path / "model.gguf", n_threads=1) as llm, np.load(RECORDED_LOGITS) as recorded:
        errors = np.abs(llm.logits(IDS)[SOME_LOGITS] - recorded[case])
    # Only the float16 KV cache rounds anything; a wrong scaling is off by 0.1 or more on average.
    assert errors.mean() < 0.005 and errors.max() < 0.05


@pytest.mark.parametrize("name", COMMITTED)
def test_a_committed_model_has_the_perplexity_that_transformers_finds(name):
    recorded = json.loads(RECORDED_PERPLEXITIES.read_bytes())[name]
    with LLM(COMMITTED[name]) as llm:
        found = llm.perplexity(PROSE.read_text("utf-8"), WINDOW, stride=WINDOW // 2)
    assert (found.tokens, found.perplexity) == (recorded["tokens"], pytest.approx(recorded["perplexity"], rel=0.005))


def transformers_bitnet(folder):
    """1bitLLM's checkpoints hold master weights, under other names than transformers' class has."""
    import torch
    import transformers
    from safetensors.torch import load_file
    from transformers.integrations.bitnet import AutoBitLinear

    settings = json.loads((folder / "config.json").read_bytes())
    if settings.pop("model_type") == "bitnet":
        return torch.nn.Module.float(transformers.AutoModelForCausalLM.from_pretrained(folder))
    model = transformers.BitNetForCausalLM(transformers.BitNetConfig(**settings))
    for name, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(name, AutoBitLinear(*module.weight.shape[::-1], bias=False, online_quant=True))
    weights = {
        name.replace("inner_attn_ln", "attn_sub_norm").replace("ffn_layernorm", "ffn_sub_norm"): values
        for name, values in load_file(folder / "model.safetensors").items()
    }
    model.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    return model


def record():
    import torch
    import transformers

    torch.set_grad_enabled(False)
    logits, perplexities = {}, {}
    for case in RANDOM_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            source = random_checkpoint(Path(folder), case)
            model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
            logits[case] = model(torch.tensor([IDS])).logits[0].numpy()[SOME_LOGITS]
    np.savez(RECORDED_LOGITS, **logits)
    for name, path in COMMITTED.items():
        model, losses = transformers_bitnet(ROOT.parent / "shared" / "models" / "checkpoints" / name), []
        ids = LLM(path).tokenize(PROSE.read_text("utf-8"))
        for start in range(0, len(ids) - WINDOW + 1, WINDOW // 2):
            window = torch.tensor([ids[0], *ids[start + 1 : start + WINDOW]])
            each = torch.nn.functional.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")
            losses += each[WINDOW // 2 - 1 if start else 0 :].tolist()
        perplexities[name] = {"tokens": len(losses), "perplexity": round(float(np.exp(np.mean(losses))), 4)}
    RECORDED_PERPLEXITIES.write_text(json.dumps(perplexities) + "\n")


if __name__ == "__main__":
    record()
