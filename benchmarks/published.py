"""Compare Microsoft's published files with the figures that it has published for them.

    python -m benchmarks.published --text wiki.test.raw

It fetches 1.6 GB, unless it is given the files. Without WikiText-2's test text, only the vector is compared.
"""

import argparse
from pathlib import Path

import numpy as np

from ternary import LLM

# Both are from the documentation in github.com/microsoft/BitNet, and were computed by bitnet.cpp.
PERPLEXITY = 17.109
QUERY, VECTOR = "query: What is BitNet?", [0.0239517, 0.6826404, 0, -0.0644535, 0.0613754, 0.0473094, 0.0114330]
_MOST_EXCESS = 0.02  # of the perplexity
_MOST_ERROR = 0.005  # root mean square; the wrong pooling is off by 0.24


def compare_vector(model: str) -> bool:
    with LLM(model) as llm:
        found = llm.embed(QUERY)[: len(VECTOR)]
    error = np.sqrt(np.mean((found - VECTOR) ** 2))
    print(f"vector: {np.round(found.tolist(), 4)}\npublished: {np.round(VECTOR, 4)}")
    return _verdict(f"off by {error:.4f}", error <= _MOST_ERROR)


def compare_perplexity(model: str, text: Path) -> bool:
    with LLM(model) as llm:
        result = llm.perplexity(text.read_text("utf-8"))
    print(f"perplexity: {result.perplexity:.3f} +/- {result.error:.3f}\npublished: {PERPLEXITY}")
    excess = result.perplexity / PERPLEXITY - 1
    return _verdict(f"off by {excess:+.1%}", abs(excess) <= _MOST_EXCESS)


def _verdict(difference: str, agrees: bool) -> bool:
    print(f"{difference}: {'agrees' if agrees else 'DIFFERS'}", flush=True)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default="hf:microsoft/bitnet-b1.58-2B-4T-gguf")
    parser.add_argument(
        "--embedding-model", default="hf:microsoft/bitnet-embedding-0.6b/bitnet-embeddings-0.6b-bf16-i2_s.gguf"
    )
    arguments = parser.parse_args()
    verdicts = [compare_vector(arguments.embedding_model)]
    if arguments.text:
        verdicts.append(compare_perplexity(arguments.model, arguments.text))
    raise SystemExit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
