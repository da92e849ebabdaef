"""What rounding activations to int8 costs a model that was trained on floats, simulated in NumPy on its own weights.

python -m benchmarks.rounding TEXT MODEL.gguf
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from ggufio import GGUFFile
from ternary.sampling.probabilities import log_softmax
from ternary.tokenizer import Tokenizer
from tests.reference import Reference, hadamard

_WINDOW = 256
_CASES = [(32, 0), (64, 0), (128, 0), (256, 0), (128, 512)]  # values to a scale, and to a block of the rotation


def rounded(x: np.ndarray, group: int, block: int) -> np.ndarray:
    """Rounding between a rotation and its inverse makes the error that a rotated model's matrices see."""
    width = x.shape[1]
    x = np.pad(x, ((0, 0), (0, -width % (block or group))))
    signs = np.random.RandomState(0).choice(np.float32([-1, 1]), x.shape[1])
    groups = (hadamard(x * signs, block) if block else x).reshape(len(x), -1, group)
    steps = np.maximum(np.abs(groups).max(axis=2, keepdims=True), 1e-30) / 127
    x = (np.rint(groups / steps) * steps).reshape(x.shape)
    return (hadamard(x, block) * signs if block else x)[:, :width]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--windows", type=int, default=4)
    arguments = parser.parse_args()
    with GGUFFile(arguments.model) as file:
        ids = Tokenizer(file.metadata).encode(arguments.text.read_text("utf-8"))
    model = Reference(arguments.model, np.float32)

    def predictions() -> np.ndarray:
        windows = (ids[start : start + _WINDOW] for start in range(0, arguments.windows * _WINDOW, _WINDOW))
        return np.array([log_softmax(row) for window in windows for row in model.logits(window)])

    exact = predictions()
    print("| Values to a scale | KL divergence | Same top token |\n|---|---|---|")
    for group, block in _CASES:
        model.rounding = partial(rounded, group=group, block=block)
        found = predictions()
        divergence, same = (np.exp(exact) * (exact - found)).sum(axis=1), exact.argmax(axis=1) == found.argmax(axis=1)
        name = f"{group}, rotated in blocks of {block}" if block else group
        print(f"| {name} | {divergence.mean():.5f} | {same.mean():.1%} |", flush=True)


if __name__ == "__main__":
    main()
