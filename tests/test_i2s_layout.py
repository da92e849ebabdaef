"""Telling ARM's I2_S layout from the weights."""

import logging

import numpy as np
import pytest
from conftest import DEMO, TINY_BITNET
from model_files import rewritten

from ggufio import TYPES, Codes, GGUFFile, Tensor
from ggufio.encode import encode
from ggufio.writer import NewTensor, write_gguf
from ternary import LLM
from ternary.model.file import open_model


def packed(name, codes, layout):
    return NewTensor(name, codes.codes.shape, TYPES["I2_S"], [encode(codes, "I2_S", i2s_layout=layout)])


def from_arm(source, path):
    with GGUFFile(source) as file:
        tensors = [packed(t.name, t.codes(), "arm") for t in file.tensors.values() if t.type.name == "I2_S"]
    return rewritten(source, path, tensors=tensors)


def trits(rng, densities, width):
    """A row for each unit, with about that share of non-zeros."""
    shape = (len(densities), width)
    return np.where(rng.random(shape) < densities[:, None], 2 * rng.integers(0, 2, shape), 1).astype(np.uint8)


def detected(folder, layers, layout):
    """For a file of these (`ffn_up`, transposed `ffn_down`) codes."""
    tensors = [
        packed(f"blk.{index}.{name}.weight", Codes(codes, np.ones((1, 1), np.float32)), layout)
        for index, (up, down) in enumerate(layers)
        for name, codes in (("ffn_up", up), ("ffn_down", down.T))
    ]
    write_gguf(folder / "a.gguf", {}, tensors, overwrite=True)
    with open_model(folder / "a.gguf") as file:
        return file.i2s_layout


@pytest.mark.parametrize("source", [DEMO, TINY_BITNET], ids=["b158", "bitnet"])
def test_trained_models_tell_their_layout_and_the_option_overrides(source, tmp_path, caplog):
    arm = from_arm(source, tmp_path / "arm.gguf")
    caplog.set_level(logging.INFO, "ternary")
    for path, option, expected in [(source, None, "x86"), (source, "arm", "arm"), (arm, "x86", "x86")]:
        with open_model(path, i2s_layout=option) as file:
            assert file.i2s_layout == expected and not caplog.messages
    with open_model(arm, ignore_keys=["general.architecture"]) as file:
        assert file.i2s_layout == "arm" and "general.architecture" not in file.metadata
    assert len(caplog.messages) == 1 and "quantized on ARM" in caplog.messages[0]


def test_a_model_from_arm_gives_the_same_logits_without_any_option(demo, tmp_path):
    with LLM(from_arm(DEMO, tmp_path / "arm.gguf")) as llm:
        assert np.array_equal(llm.logits([1, 5, 9]), demo.logits([1, 5, 9]))


@pytest.mark.parametrize("layout", ["x86", "arm"])
@pytest.mark.parametrize(("units", "width"), [(2560, 128), (1088, 320), (1056, 576)])
def test_weak_correlation_and_runs_that_cross_rows(units, width, layout, tmp_path):
    rng = np.random.default_rng(0)
    shares = [rng.normal(0.6, 0.025, units) for _ in range(8)]
    layers = [(trits(rng, share, width), trits(rng, share, width)) for share in shares]
    assert detected(tmp_path, layers, layout) == layout


@pytest.mark.parametrize("seed", range(6))
def test_chance_is_no_evidence_however_often_it_is_repeated(seed, tmp_path):
    rng = np.random.default_rng(seed)
    up, down = (trits(rng, rng.uniform(0.2, 0.9, 16).repeat(16), 64) for _ in range(2))
    for layers in ([(up, down)] * 60, [(np.tile(up, (8, 1)), np.tile(down, (8, 1)))] * 8):
        assert {detected(tmp_path, layers, layout) for layout in ("x86", "arm")} == {"x86"}


def test_a_negative_or_absent_correlation_leaves_a_file_alone(tmp_path):
    rng = np.random.default_rng(0)
    share = rng.uniform(0.2, 0.8, 2048)
    assert detected(tmp_path, [(trits(rng, share, 64), trits(rng, 1 - share, 64)) for _ in range(6)], "x86") == "x86"
    assert detected(tmp_path, [(np.ones((256, 64), np.uint8),) * 2] * 6, "arm") == "x86"


def test_an_ordinary_file_is_settled_from_a_few_layers(tmp_path, monkeypatch):
    names, read, rng = set(), Tensor.read, np.random.default_rng(0)
    monkeypatch.setattr(Tensor, "read", lambda tensor, *span: names.add(tensor.name) or read(tensor, *span))
    assert detected(tmp_path, rng.integers(0, 3, (30, 2, 512, 64), np.uint8), "x86") == "x86"
    assert 0 < len(names) <= 8
