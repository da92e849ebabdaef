"""The graphs of Gemma 3, Hy-MT2, BitCPM and Maple, against a NumPy model and logits recorded from llama.cpp."""

import time
from functools import partial

import numpy as np
import pytest
from conftest import DATA
from model_files import random_maple, random_minicpm, random_model, rewritten, tensor
from reference import Reference

from ggufio import GGUFFile
from ternary import LLM, TernaryError
from ternary.cli.inspection import describe
from ternary.sampling import TopK

IDS = np.random.default_rng(0).integers(0, 300, 200).tolist()
FLOATS = {"width": 96, "ffn": 160, "types": ["F32"]}
# What the 16-bit KV cache costs, and what rounding activations to int8 does. A wrong graph is off by 0.1 or more.
FLOAT_ERROR, INT8_ERROR = 0.002, 0.03
_WINDOWS = {"attention.sliding_window": 50, "attention.sliding_window_pattern": 2, "rope.freq_base": 1e6}
FAMILIES = {
    "gemma3": partial(random_model, architecture="gemma3"),
    "gemma3 with windows": partial(random_model, architecture="gemma3", keys=_WINDOWS),
    "hunyuan-dense": partial(random_model, architecture="hunyuan-dense"),
    "minicpm, long": random_minicpm,
    "minicpm, short": partial(random_minicpm, keys={"rope.scaling.original_context_length": 512}),
    "maple": random_maple,
}
# tests/data/family_logits.npz has llama.cpp f5e6915c2's logits for IDS, at these rows and columns.
RECORDED = np.s_[3::7, ::20]


def error(got, expected):
    """The median token's, since rounding may tip a near tie between experts."""
    return np.median(np.abs(got - expected).mean(axis=1)) / np.abs(expected).mean()


def logits(path, ids=IDS, **options):
    with LLM(path, n_threads=1, **options) as llm:
        return llm.logits(ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_graph_matches_llama_cpp_and_numpy(tmp_path, name):
    path = FAMILIES[name](tmp_path / "model.gguf", **FLOATS)
    got, expected = logits(path), Reference(path).logits(IDS)
    assert np.abs(got - expected).mean() < FLOAT_ERROR * np.abs(expected).mean()
    with np.load(DATA / "family_logits.npz") as recorded:
        assert np.abs(got[RECORDED] - recorded[name]).mean() < FLOAT_ERROR * np.abs(expected).mean()


class Dawdling:
    """A stage that changes nothing, and lets the workers get through a pass before the engine's thread joins them."""

    def touched(self, history):
        time.sleep(len(history) % 4 * 3e-4)
        return []

    def __call__(self, candidates, history):
        return candidates


@pytest.mark.parametrize("name", ["gemma3 with windows", "minicpm, short", "maple"])
def test_text_is_the_same_however_late_the_first_thread_joins_a_pass(tmp_path, many_cpus, name):
    path, texts = FAMILIES[name](tmp_path / "model.gguf", **FLOATS), []
    for threads in (1, 3):
        with LLM(path, threads) as llm:
            texts.append(llm.generate([5], max_tokens=80, stages=[Dawdling(), TopK(9)], seed=0, on_loop="off").tokens)
    assert texts[0] == texts[1] and len(set(texts[0])) > 9


@pytest.mark.parametrize(
    ("name", "kind"), [("hunyuan-dense", "STQ1_0"), ("minicpm, long", "TQ2_0"), ("gemma3", "I2_S")]
)
def test_the_published_types(tmp_path, name, kind):
    path = FAMILIES[name](tmp_path / "model.gguf", types=[kind])
    assert error(logits(path, IDS[:12]), Reference(path).logits(IDS[:12])) < INT8_ERROR


@pytest.mark.parametrize(
    "shape",
    [
        {"types": ["TQ2_0", "TQ1_0"], "units": 256},
        {"types": ["F32", "F16"], "width": 96, "units": 36, "experts": 70, "used": 1},
        {"types": ["Q8_0", "F16"], "width": 96, "units": 96, "experts": 2, "used": 2},
    ],
    ids=["published types", "floats, one used", "mixed types, all used"],
)
def test_experts_of_any_shape_and_type(tmp_path, shape):
    path = random_maple(tmp_path / "model.gguf", layers=2, **shape)
    assert error(logits(path, IDS[:70]), Reference(path).logits(IDS[:70])) < INT8_ERROR


def test_experts_and_windows_on_every_path(each_isa, tmp_path):
    """These experts fill no tile, and have enough tokens for the table kernels."""
    path = random_maple(tmp_path / "model.gguf", width=96, units=36, experts=32, used=8, types=["I2_S"], layers=2)
    got = logits(path)
    assert error(got, Reference(path).logits(IDS)) < INT8_ERROR
    assert np.array_equal(logits(path, IDS[:3]), got[:3])


def test_a_token_reads_only_its_experts(tmp_path):
    """An expert that the router never chooses may hold anything."""
    source = random_maple(tmp_path / "source.gguf", layers=1, **FLOATS)
    with GGUFFile(source) as file:
        router, down = (file.tensors[f"blk.0.ffn_{name}.weight"].floats() for name in ("gate_inp", "down_exps"))
    router[3:] = router[2]  # of equals, the first are chosen
    down[5 * 96 :] = np.nan
    tied = rewritten(source, tmp_path / "tied.gguf", tensors=[tensor("blk.0.ffn_gate_inp.weight", router)])
    spoilt = [tensor("blk.0.ffn_down_exps.weight", down, shape=(11, 96, 72))]
    assert np.array_equal(logits(rewritten(tied, tmp_path / "spoilt.gguf", tensors=spoilt)), logits(tied))
    with LLM(source) as llm:
        attention, expert, head = 96 * (96 + 48 + 48 + 96), 3 * 72 * 96, 301 * 96
        assert llm.loaded.weights.bytes_per_token == 4 * (attention + router.size + 3 * expert + head)
        assert describe(llm.loaded.file)["layers"] == {"attention": 1, "experts": 1}


@pytest.mark.parametrize("name", ["maple", "gemma3"])
def test_a_token_that_overflows_spoils_no_later_pass(tmp_path, name):
    source = FAMILIES[name](tmp_path / "source.gguf", width=100, heads=2, ffn=75, types=["F32"])
    with GGUFFile(source) as file:
        table = file.tensors["token_embd.weight"].floats()
    untied = rewritten(source, tmp_path / "untied.gguf", tensors=[tensor("output.weight", table)])
    table[7] = np.inf
    with LLM(rewritten(untied, tmp_path / "m.gguf", tensors=[tensor("token_embd.weight", table)]), n_threads=1) as llm:
        before = llm.logits([1, 2, 3])
        with pytest.raises(TernaryError, match="non-finite"):
            llm.logits([7, 7, 7])
        assert np.array_equal(llm.logits([1, 2, 3]), before)


def test_longrope_goes_by_the_context_in_use(tmp_path):
    long, short = (FAMILIES[f"minicpm, {name}"](tmp_path / f"{name}.gguf", **FLOATS) for name in ("long", "short"))
    assert np.array_equal(logits(long, n_ctx=256), logits(short))
    assert np.array_equal(logits(long, n_ctx=257), logits(long))
    assert error(logits(long), logits(short)) > 5 * FLOAT_ERROR


def test_a_screened_head_has_the_logit_scale(tmp_path, screen_small_heads):
    path = random_minicpm(tmp_path / "model.gguf", {"vocab_size": 4096}, **FLOATS)
    options = {"max_tokens": 12, "top_k": 5, "temperature": 2, "seed": 1, "on_loop": "off"}
    with LLM(path, n_threads=1) as screened, LLM(path, n_threads=1, full_head=True) as whole:
        assert screened.generate(IDS[:5], **options).tokens == whole.generate(IDS[:5], **options).tokens
        assert screened.loaded.engine().head.rescored


def test_keys_that_stand_for_others(tmp_path):
    """An old MiniCPM file has no scales, and a Hunyuan file may leave its NTK factor out of the base."""
    scales = {"embedding_scale": 12.0, "residual_scale": 1.4 / 2**0.5, "logit_scale": 96 / 256}
    stretched = {"rope.freq_base": 1e4 * 50 ** (24 / 22)}
    for name, *both in [("minicpm", {}, scales), ("hunyuan-dense", {"rope.scaling.alpha": 50.0}, stretched)]:
        paths = [random_model(tmp_path / f"{name}{n}.gguf", name, keys=keys, **FLOATS) for n, keys in enumerate(both)]
        assert error(*map(logits, paths)) < 1e-4


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("maple", "expert_used_count", 12),
        ("maple", "expert_shared_count", 1),
        ("maple", "expert_gating_func", 2),
        ("maple", "expert_group_count", 4),
        ("maple", "expert_weights_norm", False),
        ("maple", "expert_weights_scale", 2.5),
        ("maple", "swiglu_clamp_exp", np.array([7, 7, 6], np.float32)),
        ("maple", "attention.sliding_window", 0),
        ("maple", "attention.sliding_window_pattern", np.array([True, False])),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "attention.causal", False),
        ("hunyuan-dense", "attention.sliding_window", 64),
        ("minicpm, long", "expert_count", 8),
        ("minicpm, long", "logit_scale", -1.0),
    ],
)
def test_another_graph_is_refused_by_name(tmp_path, name, key, value):
    source, key = FAMILIES[name](tmp_path / "source.gguf", **FLOATS), f"{name.split(',')[0]}.{key}"
    with pytest.raises(TernaryError, match=key):
        LLM(rewritten(source, tmp_path / "model.gguf", {key: value}))
