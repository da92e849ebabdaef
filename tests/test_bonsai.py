"""The `qwen35` graph and Bonsai 2's rotation, against a NumPy model and against results recorded from transformers."""

import json

import numpy as np
import pytest
from model_files import (
    assert_pass_marks,
    merged,
    random_matrix,
    random_model,
    random_qwen35,
    relative_error,
    rewritten,
    rotation_keys,
    tensor,
)
from reference import MERGED

from ggufio import Codes, GGUFFile
from ternary import LLM, TernaryError
from ternary.cli.inspection import describe

IDS = np.random.default_rng(0).integers(0, 300, 40).tolist()
FLOATS = {"width": 96, "ffn": 160, "state_size": 16, "types": ["F32"]}
# What the 16-bit KV cache costs, and what rounding activations to int8 does. A wrong graph is off by 0.2 or more.
FLOAT_ERROR, INT8_ERROR = 0.002, 0.03


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return random_qwen35(tmp_path_factory.mktemp("bonsai") / "plain.gguf", **FLOATS)


def test_the_graph_and_the_rotation_on_every_path(each_isa, plain, tmp_path):
    assert relative_error(plain, IDS) < FLOAT_ERROR
    assert relative_error(rewritten(plain, tmp_path / "m.gguf", rotation_keys(plain, 32)), IDS) < FLOAT_ERROR


@pytest.mark.parametrize(
    "keys",
    [
        {"attention.recurrent_layers": np.array([False, True, True])},
        {"full_attention_interval": 9, "ssm.conv_kernel": 2},
    ],
    ids=["listed layers", "no attention"],
)
def test_any_order_of_layers(tmp_path, keys):
    path = random_qwen35(tmp_path / "model.gguf", keys, **FLOATS)
    assert relative_error(path, IDS) < FLOAT_ERROR
    with LLM(path) as llm:  # only the prompt's last token goes through the end of the graph
        assert llm.generate(IDS, max_tokens=1, temperature=0).tokens == [llm.logits(IDS)[-1].argmax()]


def test_merged_tensors_give_the_same_bits(plain, tmp_path):
    joined = merged(plain, tmp_path / "delta.gguf", MERGED)
    joined = merged(joined, tmp_path / "all.gguf", {"attn_qkv": ("attn_q", "attn_k", "attn_v")})
    assert np.array_equal(LLM(joined).logits(IDS), LLM(plain).logits(IDS))


def test_an_untied_head_and_a_draft_block(plain, tmp_path):
    head = [tensor("output.weight", random_matrix(np.random.default_rng(1), (301, 96), "F32"))]
    untied = rewritten(plain, tmp_path / "untied.gguf", tensors=head)
    draft = [tensor(f"blk.3.{name}.weight", np.zeros((96, 192))) for name in ("nextn.eh_proj", "attn_q")]
    drafting = rewritten(
        untied, tmp_path / "draft.gguf", {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}, draft
    )
    assert np.array_equal(LLM(drafting).logits(IDS), LLM(untied).logits(IDS))
    keys = rotation_keys(untied, 32, tied=False)
    keys["prism.hadamard.weight_names"].extend(["blk.3.attn_q.weight", "blk.3.nextn.eh_proj.weight"])
    keys["prism.hadamard.sign_mode"] = "identity"
    assert relative_error(rewritten(drafting, tmp_path / "rotated.gguf", keys), IDS) < FLOAT_ERROR


@pytest.mark.parametrize(
    ("block", "changes"),
    [
        (2, {"prism.hadamard.gdn_v_grouped": False}),
        (
            32,
            {"prism.hadamard.weight_names": ["blk.0.attn_gate.weight", "blk.1.ssm_out.weight", "blk.2.attn_k.weight"]},
        ),
    ],
    ids=["within a vector", "some matrices"],
)
def test_other_rotations(plain, tmp_path, block, changes):
    assert (
        relative_error(rewritten(plain, tmp_path / "m.gguf", rotation_keys(plain, block) | changes), IDS) < FLOAT_ERROR
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_rotation_under_other_architectures(tmp_path, architecture):
    source = random_model(tmp_path / "source.gguf", architecture, 1024, 2048, 16, types=["PQ2_0"], layers=1)
    assert relative_error(rewritten(source, tmp_path / "m.gguf", rotation_keys(source, 1024)), IDS) < INT8_ERROR


def test_every_matrix_may_have_any_type(tmp_path):
    source = random_qwen35(tmp_path / "source.gguf", types=["PTQ1_0", "Q1_0", "PQ2_0", "Q2_0", "F16", "PTQ1_0", "Q1_0"])
    table = [tensor("token_embd.weight", random_matrix(np.random.default_rng(1), (301, 256), "Q1_0"), "Q1_0")]
    assert relative_error(rewritten(source, tmp_path / "plain.gguf", tensors=table), IDS) < INT8_ERROR
    assert relative_error(rewritten(source, tmp_path / "m.gguf", rotation_keys(source, 128), table), IDS) < INT8_ERROR


def test_equal_weights_are_stored_alike_in_every_type(tmp_path):
    source, loaded = random_qwen35(tmp_path / "source.gguf"), []
    with GGUFFile(source) as file:
        matrices = {name: t.codes() for name, t in file.tensors.items() if t.type.levels}
    for kind, copies in [("PTQ1_0", 1), ("PQ2_0", 1), ("Q2_0", 2)]:
        tensors = [tensor(name, Codes(c.codes, c.scales.repeat(copies, 1)), kind) for name, c in matrices.items()]
        llm = LLM(rewritten(source, tmp_path / f"{kind}.gguf", rotation_keys(source, 128), tensors))
        matrix = llm.loaded.weights.matrices["blk.0.ffn_up.weight"]
        loaded.append((matrix.layout, matrix.data.tobytes(), llm.logits(IDS).tobytes()))
    assert loaded[0] == loaded[1] == loaded[2] and loaded[0][0].levels == 3


def test_an_outlier_spares_distant_columns_unless_rotated(tmp_path):
    """A norm's weight makes one input a thousand times the others, and the matrices ignore that input."""
    source = random_model(tmp_path / "source.gguf", "qwen3", types=["PTQ1_0"], layers=1)
    changed = [tensor("blk.0.ffn_norm.weight", np.where(np.arange(256) == 0, 1000, 1))]
    with GGUFFile(source) as file:
        for name in ("blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"):
            codes = file.tensors[name].codes()
            codes.codes[:, :32] = 1
            changed.append(tensor(name, codes, "PTQ1_0"))
    assert relative_error(rewritten(source, tmp_path / "model.gguf", tensors=changed), IDS) < INT8_ERROR


REFUSALS = [
    ("version", 3),
    ("version", 1),
    ("tied_output", False),
    ("block_size", 48),
    ("block_size", 64),
    ("transform", "dct"),
    ("axis", "output"),
    ("sign_mode", "seeded"),
    ("sign_widths", np.array([96, 160], np.int32)),
    ("sign_widths", np.array([96, 192, 224], np.int32)),
    ("sign_values", np.zeros(512, np.int32)),
    ("weight_names", ["blk.0.ssm_alpha.weight"]),
    ("weight_names", ["blk.7.ffn_up.weight"]),
    ("weight_names", ["blk.0.ffn_up.weight"] * 2),
    ("inverse_weight_names", ["blk.0.ffn_up.weight"]),
    ("gdn_v_grouped", "yes"),
    ("seed", 7),
]


@pytest.mark.parametrize(("key", "value"), REFUSALS)
def test_any_other_rotation_is_refused_by_name(plain, tmp_path, key, value):
    path = rewritten(plain, tmp_path / "model.gguf", rotation_keys(plain, 32) | {f"prism.hadamard.{key}": value})
    with pytest.raises(
        TernaryError, match=rf"prism\.hadamard\.{'tied_output' if (key, str(value)) == ('version', '1') else key}"
    ):
        LLM(path)


@pytest.mark.parametrize(
    ("key", "value"), [("state_size", 20), ("group_count", 4), ("inner_size", 128), ("conv_kernel", 1)]
)
def test_a_delta_layer_that_cannot_run_is_refused_by_name(plain, tmp_path, key, value):
    with pytest.raises(TernaryError, match=rf"qwen35\.ssm\.{key}"):
        LLM(rewritten(plain, tmp_path / "model.gguf", {f"qwen35.ssm.{key}": value}))


def test_inspect_reports_the_layers_the_rotation_and_the_memory(plain, tmp_path):
    with GGUFFile(rewritten(plain, tmp_path / "model.gguf", rotation_keys(plain, 32))) as file:
        report = describe(file)
    assert report["layers"] == {"delta": 2, "attention": 1, "feed-forward": 3}
    assert report["rotation"] == {"block": 32, "tensors": 20}
    assert report["memory"]["state_bytes"] == 2 * 4 * (6 * 16 * 16 + 3 * 10 * 16)
    assert report["memory"]["kv_cache_bytes"] == 512 * 2 * 2 * (2 * 64 + 4)


# Twice llama.cpp's mean logit error.
@pytest.mark.parametrize(
    ("name", "kind", "mean_error"),
    [*(("tiny-bonsai2", kind, 0.03) for kind in ("q2_0", "pq2_0", "ptq1_0")), ("tiny-bonsai1", "q1_0", 0.05)],
)
def test_trained_models_give_their_recorded_results(each_isa, shared, name, kind, mean_error):
    expected = shared / "models" / f"{name}.expected.json"
    with LLM(shared / "models" / f"{name}-{kind}.gguf") as llm:
        assert_pass_marks(llm, expected, mean_error)
        found = llm.perplexity((shared / "models" / "sample.txt").read_text("utf-8"), 256, 16).perplexity
    assert found == pytest.approx(json.loads(expected.read_bytes())["perplexity"]["value"], rel=0.005)
