"""The forward pass, against recorded results and a plain NumPy model."""

import numpy as np
import pytest
from conftest import DATA, DEMO, TINY_BITNET
from model_files import assert_pass_marks, random_model, relative_error, rewritten, tensor

from ggufio import GGUFFile
from ggufio.encode import encode
from ggufio.writer import NewTensor
from ternary import LLM, TernaryError
from ternary.kernels import isa as isas
from ternary.model.graph import Feed

ISA_NAMES = list(dict.fromkeys(isa.name for isa in isas.available()))
IDS = np.random.default_rng(0).integers(0, 300, 290).tolist()


@pytest.mark.parametrize(("path", "name"), [(DEMO, "tiny-b158"), (TINY_BITNET, "tiny-bitnet")])
def test_recorded_logits(each_isa, path, name):
    with LLM(path) as llm:
        assert llm.isa == each_isa
        assert_pass_marks(llm, DATA / f"{name}.expected.json")


def test_i2_s_tl1_and_tl2_give_the_same_logits(each_isa, shared):
    names = ["tiny-llama-i2_s.gguf", "tl1/tiny-llama-tl1.gguf", "tl2/tiny-llama-tl2.gguf"]
    first, *others = (LLM(shared / "models" / name) for name in names)
    assert_pass_marks(first, shared / "models" / "tiny-llama.expected.json")
    for other in others:
        assert np.array_equal(other.logits(IDS[:40]), first.logits(IDS[:40]))


@pytest.mark.parametrize("kind", ["tq1_0", "tq2_0", "q2_0"])
def test_block_formats_meet_the_pass_marks(shared, kind):
    assert_pass_marks(LLM(shared / "models" / f"tiny-bitnet-{kind}.gguf"), DATA / "tiny-bitnet.expected.json")


def test_a_prompt_at_once_equals_token_by_token(each_isa):
    llm = LLM(TINY_BITNET)
    engine = llm.loaded.engine()
    whole, single = engine.model.new_state(), engine.model.new_state()

    def run(state, ids):
        return engine.call(lambda: engine.model.forward([Feed(state, ids, len(ids))]))

    at_once = np.concatenate([run(whole, IDS[:250]), run(whole, IDS[250:])])
    assert np.array_equal(at_once, np.concatenate([run(single, [token]) for token in IDS]))


def test_any_number_of_threads_gives_the_same_bits(many_cpus):
    results = []
    for threads in (1, 2, 3, 18):
        with LLM(TINY_BITNET, n_threads=threads) as llm:
            assert llm.n_threads == threads
            generated = llm.generate(IDS, max_tokens=8, seed=1, logprobs=2, ignore_eos=True)
            results.append((llm.logits(IDS).tobytes(), generated.logprobs))
    assert results[1:] == results[:1] * 3


@pytest.mark.parametrize(
    ("shape", "tolerance"),
    [
        ({"architecture": "bitnet", "width": 400, "ffn": 8640, "kv_heads": 4, "layers": 1}, 0.03),
        ({"architecture": "bitnet-25"}, 0.05),
        ({"architecture": "qwen3", "width": 60, "ffn": 75, "heads": 3, "kv_heads": 1, "types": ["F32"]}, 0.002),
        ({"width": 60, "ffn": 75, "heads": 3, "kv_heads": 1, "types": ["F32", "F16"]}, 0.002),
        ({"types": ["TQ1_0", "TQ2_0", "Q2_0", "Q2_0_G128", "Q1_0", "Q4_0", "Q8_0", "F16", "I2_S", "TQ1_0"]}, 0.03),
    ],
    ids=["heads of 100", "ReLU squared", "qwen3", "odd floats", "mixed types"],
)
def test_random_models_match_numpy(tmp_path, shape, tolerance):
    """The tolerance is what rounding activations to int8 costs; a wrong graph or weight is off by 0.2 or more."""
    assert relative_error(random_model(tmp_path / "model.gguf", **shape), IDS[:30]) < tolerance


def test_scale_tensors_multiply_a_matrix(tmp_path):
    plain = random_model(tmp_path / "plain.gguf", types=["I2_S", "F16", "Q8_0"])
    scales = [tensor(f"blk.0.{name}.scale", [0.25]) for name in ("attn_v", "attn_output", "ffn_up", "ffn_down")]
    assert relative_error(rewritten(plain, tmp_path / "scaled.gguf", tensors=scales), IDS[:30]) < 0.03


def test_an_i2_s_file_from_arm_gives_the_same_logits(tmp_path):
    with GGUFFile(TINY_BITNET) as file:
        matrices = [t for t in file.tensors.values() if t.type.levels]
        from_arm = [NewTensor(t.name, t.shape, t.type, [encode(t.codes(), "I2_S", i2s_layout="arm")]) for t in matrices]
    llm = LLM(rewritten(TINY_BITNET, tmp_path / "arm.gguf", tensors=from_arm), i2s_layout="arm")
    assert np.array_equal(llm.logits(IDS[:9]), LLM(TINY_BITNET).logits(IDS[:9]))


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    missing = next(isa.name for isa in isas.ALL if isa.name not in ISA_NAMES)
    for name, cause in [(missing, "this CPU lacks"), ("mmx", "not an instruction set")]:
        monkeypatch.setenv("TERNARY_ISA", name)
        with pytest.raises(TernaryError, match=cause):
            LLM(DEMO)
