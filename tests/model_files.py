"""Small model files for tests, and the pass marks for recorded logits."""

import json

import numpy as np

from ggufio import TYPES, Codes, GGUFFile
from ggufio.encode import encode
from ggufio.writer import NewTensor, write_gguf


def tensor(name, values, type_name="F32"):
    if isinstance(values, Codes):
        return NewTensor(name, values.codes.shape, TYPES[type_name], [encode(values, type_name)])
    stored = np.asarray(values, np.float16 if type_name == "F16" else np.float32)
    return NewTensor(name, stored.shape, TYPES[type_name], [stored.view(np.uint8).ravel()])


def rewritten(source, path, metadata=None, tensors=(), without=()):
    """A copy of a model with some keys and tensors added, replaced or left out."""
    with GGUFFile(source) as file:
        keys = {key: value for key, value in (file.metadata | (metadata or {})).items() if key not in without}
        types = {key: kind for key, kind in file.value_types.items() if key not in (metadata or {})}
        kept = {t.name: NewTensor(t.name, t.shape, t.type, [t.read(0, t.nbytes)]) for t in file.tensors.values()}
        kept |= {new.name: new for new in tensors}
        write_gguf(path, keys, [t for t in kept.values() if t.name not in without], value_types=types, overwrite=True)
    return path


def random_model(path, architecture="llama", width=256, ffn=512, heads=4, kv_heads=2, types=("I2_S",), layers=2):
    """With no tokenizer. Matrices take the types in turn; block types get a different scale in each block."""
    rng, size = np.random.default_rng(0), width // heads
    shapes = {"attn_q": (width, width), "attn_k": (kv_heads * size, width), "attn_v": (kv_heads * size, width)}
    shapes |= {
        "attn_output": (width, width),
        "ffn_gate": (ffn, width),
        "ffn_up": (ffn, width),
        "ffn_down": (width, ffn),
    }
    norms = {"attn_norm": width, "ffn_norm": width}
    norms |= {"attn_sub_norm": width, "ffn_sub_norm": ffn} if architecture != "llama" else {}
    tensors = [tensor("token_embd.weight", rng.normal(size=(301, width)) * width**-0.5, "F16")]
    tensors.append(tensor("output_norm.weight", rng.uniform(0.5, 1.5, width)))
    for layer in range(layers):
        tensors += [tensor(f"blk.{layer}.{name}.weight", rng.uniform(0.5, 1.5, n)) for name, n in norms.items()]
        for name, (rows, columns) in shapes.items():
            kind = TYPES[types[len(tensors) % len(types)]]
            values = rng.normal(size=(rows, columns)) * columns**-0.5
            if kind.levels:
                scales = rng.uniform(0.5, 1.5, (rows, columns // kind.group)) if kind.group else np.ones((rows, 1))
                scales = (scales * 2 / kind.levels * columns**-0.5).astype(np.float16).astype(np.float32)
                codes = rng.integers(0, kind.levels, (rows, columns), np.uint8)
                values = Codes(codes, scales, scales / -2 if kind.has_mins else None)
            tensors.append(tensor(f"blk.{layer}.{name}.weight", values, kind.name))
    keys = {"context_length": 512, "embedding_length": width, "feed_forward_length": ffn, "block_count": layers}
    keys |= {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}
    write_gguf(path, metadata, tensors)
    return path


def assert_pass_marks(llm, expected_path):
    errors, same_top = [], []
    for case in json.loads(expected_path.read_text(encoding="utf-8"))["cases"]:
        prompt = case["prompt_ids"]
        assert llm.tokenize(case["prompt"], special=True) == prompt
        logits = llm.logits(prompt + case["greedy_ids"][:-1])[len(prompt) - 1 :]
        errors.extend(np.abs(np.take_along_axis(logits, np.array(case["top5_ids"]), 1) - case["top5_logits"]))
        same_top.extend(logits.argmax(axis=1) == case["greedy_ids"])
    assert np.mean(errors) <= 0.06
    assert np.max(errors) <= 0.5
    assert np.mean(same_top) >= 0.96
