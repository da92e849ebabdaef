"""Write a full-size model with random weights, for timing. The same shape has the same trits in every ternary type.

python -m benchmarks.synthetic 2b I2_S model.gguf --vocab LLAMA3.gguf
"""

import argparse
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggufio import TYPES, Codes, GGUFFile
from ggufio.encode import encode
from ggufio.writer import NewTensor, write_gguf

VOCABULARY = 128256
_HEAD_SIZE = 128


class Shape(NamedTuple):
    architecture: str
    width: int
    ffn: int
    layers: int
    kv_heads: int
    context: int
    tied_head: bool


SHAPES = {
    "2b": Shape("bitnet-b1.58", 2560, 6912, 30, 5, 4096, tied_head=True),  # BitNet-b1.58-2B-4T
    "8b": Shape("llama", 4096, 14336, 32, 8, 8192, tied_head=False),  # Llama3-8B-1.58
}


def _random(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def _table(name: str, width: int) -> NewTensor:
    def pieces() -> Iterator[np.ndarray]:
        rng = _random(name)
        for _ in range(VOCABULARY // 256):
            yield (0.05 * rng.standard_normal(256 * width, np.float32)).astype(np.float16).view(np.uint8)

    return NewTensor(name, (VOCABULARY, width), TYPES["F16"], pieces())


def _norm(name: str, size: int) -> NewTensor:
    return NewTensor(name, (size,), TYPES["F32"], [np.ones(size, np.float32).view(np.uint8)])


def _matrix(name: str, rows: int, columns: int, type_name: str, block_scales: bool) -> NewTensor:
    kind = TYPES[type_name]

    def pieces() -> Iterator[np.ndarray]:
        rng = _random(name)
        codes = rng.integers(0, min(kind.levels, 3), (rows, columns), np.uint8)
        factors = rng.uniform(0.5, 1.5, (rows, columns // kind.group)) if block_scales else np.ones((rows, 1))
        scales = (factors / np.sqrt(columns)).astype(np.float16).astype(np.float32)
        yield encode(Codes(codes, 2 * scales, -scales) if kind.has_mins else Codes(codes, scales), type_name)

    return NewTensor(name, (rows, columns), kind, pieces())


def write(path: Path, shape: Shape, type_name: str, vocab: Path | None, block_scales: bool) -> None:
    architecture, width, ffn, layers, kv_heads, context, tied_head = shape
    matrices = {"attn_q": (width, width), "attn_k": (kv_heads * _HEAD_SIZE, width)}
    matrices |= {"attn_v": matrices["attn_k"], "attn_output": (width, width)}
    matrices |= {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    norms = {"attn_norm": width, "ffn_norm": width}
    norms |= {} if architecture == "llama" else {"attn_sub_norm": width, "ffn_sub_norm": ffn}
    tensors = [_table(name, width) for name in ("token_embd.weight", "output.weight")[: 1 if tied_head else 2]]
    tensors.append(_norm("output_norm.weight", width))
    for layer in range(layers):
        tensors += [_norm(f"blk.{layer}.{name}.weight", size) for name, size in norms.items()]
        tensors += [_matrix(f"blk.{layer}.{n}.weight", *size, type_name, block_scales) for n, size in matrices.items()]
    keys = {
        "vocab_size": VOCABULARY,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "block_count": layers,
        "attention.head_count": width // _HEAD_SIZE,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": _HEAD_SIZE,
        "rope.freq_base": 5e5,
    }
    metadata: dict[str, Any] = {"general.architecture": architecture, "tokenizer.ggml.model": "no_vocab"}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    if vocab:
        with GGUFFile(vocab) as file:
            metadata |= {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}
    write_gguf(path, metadata, tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("type", choices=["I2_S", "TL2", "TQ1_0", "TQ2_0", "Q2_0", "Q1_0"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--vocab", type=Path, help="a GGUF with Llama 3's tokenizer, to copy")
    parser.add_argument("--architecture", help="another label, for a peer that lacks the shape's own")
    parser.add_argument("--block-scales", action="store_true", help="a different scale in each block")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    shape = shape._replace(architecture=arguments.architecture or shape.architecture)
    write(arguments.out, shape, arguments.type, arguments.vocab, arguments.block_scales)


if __name__ == "__main__":
    main()
