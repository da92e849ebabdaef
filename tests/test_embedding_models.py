"""Models that give vectors and no text."""

import numpy as np
import pytest
from conftest import DATA, DEMO, ROOT
from model_files import random_embedder, random_matrix, random_model, rewritten, tensor
from reference import Reference

from ggufio import GGUFFile
from ternary import LLM, TernaryError
from ternary.cli.inspection import describe
from ternary.evaluation import vectors
from ternary.kernels import memory

IDS = np.random.default_rng(0).integers(0, 300, 400).tolist()
TEXTS = [IDS[:20], IDS[5:6], IDS[:300], IDS[40:180]]
FLOATS = {"width": 96, "ffn": 160, "types": ["F32"]}


def embed(llm, texts, pooling=None):
    return vectors.embed(llm.loaded.engine(), texts, pooling, normalize=True)


def distance(got, expected):
    return np.linalg.norm(got - expected / np.linalg.norm(expected, axis=1, keepdims=True), axis=1).max()


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3"])
@pytest.mark.parametrize(("kind", "tolerance"), [("F32", 0.002), ("I2_S", 0.03)])
def test_vectors_match_transformers_and_numpy(tmp_path, architecture, kind, tolerance):
    """Recorded from transformers 5.27, with an RMSNorm and, for I2_S, BitNet's rounding before each linear layer."""
    path = random_embedder(tmp_path / "model.gguf", architecture, **FLOATS | {"types": [kind]})
    with LLM(path, n_threads=1) as llm, np.load(DATA / "embedding_vectors.npz") as recorded:
        got = embed(llm, TEXTS)
        assert distance(got, recorded[f"{architecture} {kind}"]) < tolerance
    assert distance(got, np.array([Reference(path).hidden(ids).mean(axis=0) for ids in TEXTS])) < tolerance


@pytest.mark.parametrize(("number", "name"), [(0, "mean"), (1, "mean"), (2, "first"), (3, "last")])
def test_an_ordinary_file_is_pooled_as_it_says_unless_the_user_says_otherwise(tmp_path, number, name):
    path = random_model(tmp_path / "model.gguf", "qwen3", keys={"pooling_type": number}, **FLOATS)
    states = [Reference(path).hidden(ids) for ids in TEXTS]
    pooled = {
        "mean": [h.mean(axis=0) for h in states],
        "first": [h[0] for h in states],
        "last": [h[-1] for h in states],
    }
    with LLM(path, n_threads=1) as llm:
        assert llm.loaded.config.generates == (number == 0)
        assert distance(embed(llm, TEXTS), np.array(pooled[name])) < 0.002
        assert distance(embed(llm, TEXTS, "last"), np.array(pooled["last"])) < 0.002


def test_a_vector_has_the_same_bits_in_any_company_and_on_any_threads(tmp_path, many_cpus):
    path, rng = (
        random_embedder(tmp_path / "model.gguf", "gemma3", **FLOATS | {"types": ["I2_S"]}),
        np.random.default_rng(1),
    )
    texts = [IDS[n:][:length] for n, length in enumerate([*rng.integers(1, 5, 70), 256, 257, 3, 300, 129, 20, 290])]
    with LLM(path, n_threads=1) as one, LLM(path, n_threads=3) as three:
        for pooling in ("mean", "last"):
            assert np.array_equal(embed(three, texts, pooling), [embed(one, [ids], pooling)[0] for ids in texts])


def test_short_texts_share_passes_and_take_one_layers_cache(tmp_path, monkeypatch):
    with LLM(random_embedder(tmp_path / "model.gguf", "qwen3", layers=5, **FLOATS), n_threads=1) as llm:
        model, zeros, sizes, passes = llm.loaded.engine().model, memory.zeros, [], []
        forward = model.forward
        embed(llm, [IDS[:1]])
        monkeypatch.setattr(memory, "zeros", lambda size: sizes.append(size) or zeros(size))
        monkeypatch.setattr(model, "forward", lambda feeds: passes.append(len(feeds)) or forward(feeds))
        embed(llm, [IDS[n : n + 20] for n in range(64)])
        assert passes == [12] * 5 + [4]
        assert sizes == [llm.loaded.config.memory_bytes(1) // 5] * 12


def test_a_text_gets_the_files_eos(tmp_path):
    with GGUFFile(DEMO) as demo:
        tokenizer = {key: value for key, value in demo.metadata.items() if key.startswith("tokenizer.")}
    tokenizer |= {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.add_eos_token": True}
    path = random_embedder(tmp_path / "model.gguf", "qwen3", {"vocab_size": 4096}, more=tokenizer, **FLOATS)
    with LLM(path, n_threads=1) as llm:
        ids = [*llm.tokenize("Water is wet"), tokenizer["tokenizer.ggml.eos_token_id"]]
        assert np.array_equal(llm.embed(["Water is wet"]), embed(llm, [ids]))


def test_it_has_no_head_and_says_so(tmp_path, screen_small_heads):
    source = random_embedder(tmp_path / "source.gguf", "qwen3", **FLOATS)
    left_behind = [tensor("output.weight", random_matrix(np.random.default_rng(1), (301, 96), "Q8_0"), "Q8_0")]
    for path in (source, rewritten(source, tmp_path / "with-head.gguf", tensors=left_behind)):
        with LLM(path, n_threads=1) as llm:
            weights = llm.loaded.weights
            assert weights.head is None and weights.screen is None
            assert describe(llm.loaded.file)["memory"]["weights_bytes"] == weights.bytes_per_token
            for ask in (llm.logits, llm.generate, lambda ids: llm.score(ids, [ids])):
                with pytest.raises(TernaryError, match="embedding model"):
                    ask(IDS[:3])
            assert embed(llm, [IDS[:3]]).shape == (1, 96)


def test_a_missing_norm_is_refused(tmp_path):
    source, name = random_embedder(tmp_path / "source.gguf", "qwen3", **FLOATS), "blk.1.attn_k_norm_in.weight"
    with pytest.raises(TernaryError, match=name):
        LLM(rewritten(source, tmp_path / "model.gguf", without=[name]))


def test_the_comparison_with_the_published_vector(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import published

    assert not published.compare_vector(str(DEMO)) and "DIFFERS" in capsys.readouterr().out
    with LLM(DEMO, n_threads=1) as llm:
        monkeypatch.setattr(published, "VECTOR", llm.embed(published.QUERY)[:7].tolist())
    assert published.compare_vector(str(DEMO))
