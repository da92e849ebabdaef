"""Small model files for tests, and the pass marks for recorded logits."""

import itertools
import json
import math
import re

import numpy as np
from reference import Reference

from ggufio import TYPES, Codes, GGUFFile
from ggufio.encode import encode
from ggufio.writer import NewTensor, write_gguf
from ternary import LLM
from ternary.model.config import tensor_shapes


def tensor(name, values, type_name="F32", shape=None):
    if isinstance(values, Codes):
        return NewTensor(name, shape or values.codes.shape, TYPES[type_name], [encode(values, type_name)])
    stored = np.asarray(values, np.float16 if type_name == "F16" else np.float32)
    return NewTensor(name, shape or stored.shape, TYPES[type_name], [stored.view(np.uint8).ravel()])


def rewritten(source, path, metadata=None, tensors=(), without=()):
    """A copy of a model with some keys and tensors added, replaced or left out."""
    with GGUFFile(source) as file:
        keys = {key: value for key, value in (file.metadata | (metadata or {})).items() if key not in without}
        types = {key: kind for key, kind in file.value_types.items() if key not in (metadata or {})}
        kept = {t.name: NewTensor(t.name, t.shape, t.type, [t.read(0, t.nbytes)]) for t in file.tensors.values()}
        kept |= {new.name: new for new in tensors}
        write_gguf(path, keys, [t for t in kept.values() if t.name not in without], value_types=types, overwrite=True)
    return path


def random_matrix(rng, shape, type_name):
    """Block types get a different scale in each block."""
    kind, columns = TYPES[type_name], shape[-1]
    shape = (rows := math.prod(shape[:-1]), columns)  # experts are stacked
    if not kind.levels:
        return rng.normal(size=shape) * columns**-0.5
    scales = rng.uniform(0.5, 1.5, (rows, columns // kind.group)) if kind.group else np.ones((rows, 1))
    scales = (scales * 2 / kind.levels * columns**-0.5).astype(np.float16).astype(np.float32)
    if type_name == "STQ1_0":  # one of four weights that lie 16 apart is zero
        fours = (rows, columns // 64, 4, 16)
        is_zero = rng.random(fours).argsort(axis=2) == 0
        return Codes(np.where(is_zero, 1, 2 * rng.integers(0, 2, fours)).astype(np.uint8).reshape(shape), scales)
    return Codes(rng.integers(0, kind.levels, shape, np.uint8), scales, scales / -2 if kind.has_mins else None)


def random_model(
    path, architecture="llama", width=256, ffn=512, heads=4, kv_heads=2, types=("I2_S",), layers=2, keys=None, more=None
):
    """With no tokenizer. Matrices take the types in turn. `keys` lack the architecture's prefix, unlike `more`."""
    sizes = {"context_length": 512, "embedding_length": width, "feed_forward_length": ffn, "block_count": layers}
    sizes |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "vocab_size": 301}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5} | (keys or {})
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in sizes.items()}
    rng, tensors, kinds = np.random.default_rng(0), [], itertools.cycle(types)
    for name, shape in tensor_shapes(metadata).items():
        if name.endswith(("ssm_a", "ssm_dt.bias")):  # biases of published models reach 18.5
            tensors.append(tensor(name, np.linspace(*(-4, -0.01) if name.endswith("a") else (-6, 19), shape[0])))
        elif len(shape) == 1 or "conv1d" in name:
            tensors.append(tensor(name, rng.uniform(0.5, 1.5, shape) if len(shape) == 1 else rng.normal(0, 0.5, shape)))
        else:
            kind = "F16" if name == "token_embd.weight" else "F32" if "gate_inp" in name else next(kinds)
            tensors.append(tensor(name, random_matrix(rng, shape, kind), kind, shape))
    write_gguf(path, metadata | (more or {}), tensors)
    return path


def random_qwen35(path, keys=None, state_size=64, **options):
    """Two key heads with three value heads each, so that no mistake in their order can hide."""
    sizes = {"ssm.group_count": 2, "ssm.time_step_rank": 6, "ssm.state_size": state_size, "ssm.conv_kernel": 4}
    sizes |= {"ssm.inner_size": 6 * state_size, "full_attention_interval": 3}
    sizes |= {"attention.key_length": 64, "attention.value_length": 64, "rope.dimension_count": 16}
    return random_model(path, "qwen35", keys=sizes | (keys or {}), **{"layers": 3, "types": ["PTQ1_0"]} | options)


def random_maple(path, keys=None, window=40, experts=11, used=3, units=72, **options):
    """Its limit is low enough to clamp many units."""
    slides = np.resize([True, False, True], options.setdefault("layers", 3))
    sizes = {"attention.sliding_window": window, "attention.sliding_window_pattern": slides, "rope.dimension_count": 8}
    sizes |= {"expert_count": experts, "expert_used_count": used, "expert_feed_forward_length": units}
    sizes |= {"swiglu_clamp_exp": np.full(len(slides), 0.75, np.float32)}
    source = random_model(path.with_suffix(".tied"), "maple", keys=sizes | (keys or {}), **options)
    head = random_matrix(np.random.default_rng(1), (301, options.get("width", 256)), "F32")
    return rewritten(source, path, tensors=[tensor("output.weight", head)])


def random_minicpm(path, keys=None, **options):
    sizes = {"embedding_scale": 2.5, "residual_scale": 0.4, "logit_scale": 4.0}
    sizes |= {"rope.scaling.original_context_length": 256} | (keys or {})
    source = random_model(path.with_suffix(".plain"), "minicpm", keys=sizes, **options)
    pairs = options.get("width", 256) // options.get("heads", 4) // 2
    factors = [
        tensor(f"rope_factors_{name}.weight", np.linspace(1, top, pairs)) for name, top in [("short", 2), ("long", 30)]
    ]
    return rewritten(source, path, {"minicpm.rope.scaling.type": "longrope"}, factors)


def random_embedder(path, architecture, keys=None, **options):
    """As BitNet's embedding models are: a norm before each matrix, and the mean for pooling."""
    source = random_model(path.with_suffix(".plain"), architecture, keys={"pooling_type": 1} | (keys or {}), **options)
    with GGUFFile(source) as file:
        widths = {name: t.shape[1] for name, t in file.tensors.items() if len(t.shape) == 2 and "blk" in name}
    rng = np.random.default_rng(2)
    norms = [
        tensor(n.replace(".weight", "_norm_in.weight"), rng.uniform(0.5, 1.5, k), "F16") for n, k in widths.items()
    ]
    return rewritten(source, path, tensors=norms)


def rotation_keys(path, block, tied=True, names=None):
    """`prism.hadamard.*` for a file. Any weights can stand for rotated ones."""
    with GGUFFile(path) as file:
        widths = {name: t.shape[1] for name, t in file.tensors.items() if len(t.shape) == 2}
    widths = {name: width for name, width in widths.items() if not re.search("conv1d|alpha|beta", name)}
    distinct = sorted(set(widths.values()))
    keys = {"version": 1 + tied, "block_size": block, "axis": "input-last-dimension", "sign_mode": "explicit"}
    keys |= {"transform": "normalized-sylvester-walsh-hadamard", "gdn_v_grouped": True, "tied_output": tied}
    keys["sign_widths"] = np.array(distinct, np.int32)
    keys["sign_values"] = np.random.default_rng(1).choice(np.array([-1, 1], np.int32), sum(distinct))
    keys["weight_names"] = names or [name for name in widths if name != "token_embd.weight"]
    keys["inverse_weight_names"] = ["token_embd.weight"]
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def merged(source, path, groups):
    """A copy of a float model in which each group of matrices is one tensor."""
    with GGUFFile(source) as file:
        tensors, parts = [], []
        for block, (name, members) in itertools.product(range(9), groups.items()):
            names = [f"blk.{block}.{member}.weight" for member in members]
            if all(each in file.tensors for each in names):
                tensors.append(
                    tensor(f"blk.{block}.{name}.weight", np.vstack([file.tensors[n].floats() for n in names]))
                )
                parts += names
    assert parts
    return rewritten(rewritten(source, path.with_suffix(".part"), without=parts), path, tensors=tensors)


def relative_error(path, ids):
    expected = Reference(path).logits(ids)
    with LLM(path) as llm:
        return np.abs(llm.logits(ids) - expected).mean() / np.abs(expected).mean()


def assert_pass_marks(llm, expected_path, mean_error=0.06):
    errors, same_top = [], []
    for case in json.loads(expected_path.read_text(encoding="utf-8"))["cases"]:
        prompt = case["prompt_ids"]
        assert llm.tokenize(case["prompt"], special=True) == prompt
        logits = llm.logits(prompt + case["greedy_ids"][:-1])[len(prompt) - 1 :]
        errors.extend(np.abs(np.take_along_axis(logits, np.array(case["top5_ids"]), 1) - case["top5_logits"]))
        same_top.extend(logits.argmax(axis=1) == case["greedy_ids"])
    assert np.mean(errors) <= mean_error
    assert np.max(errors) <= 0.5
    assert np.mean(same_top) >= 0.96
