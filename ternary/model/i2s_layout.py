"""Telling from its weights whether an I2_S file was quantized on ARM, which nothing in its header says.

Training leaves an FFN unit that has many zeros in its `ffn_up` row with many in its `ffn_down` column too. The two
layouts order a row's columns differently, so that correlation shows only under the right one.
"""

import math

import numpy as np

from ggufio import GGUFFile, Tensor
from ggufio.tensor import I2S_RUNS

_RUN = I2S_RUNS["x86"]
_GROUP = 16  # columns that stay together in both layouts
_MOST_UNITS = 2048  # sampled from each layer
_FIRST_LAYERS = 4  # after these, a file that shows no sign of ARM is left alone
# In standard errors. Chance gives the larger less than once in 60 million files.
_A_SIGN, _OVERWHELMING = 2, 6


def was_quantized_on_arm(file: GGUFFile) -> bool:
    """Only if the layers together leave no doubt. Other files are settled from a few of them."""
    scores = np.empty((2, 0))
    for seen, layer in enumerate(_layers(file), 1):
        scores = np.hstack([scores, _group_scores(*layer)])
        if seen >= _FIRST_LAYERS and _evidence(scores) < _A_SIGN:
            return False
    return _evidence(scores) > _OVERWHELMING


def _layers(file: GGUFFile) -> list[tuple[Tensor, Tensor]]:
    """`ffn_up` and `ffn_down`, in an order whose first few layers are spread over the model's depth."""
    layers = []
    for name, up in file.tensors.items():
        down = file.tensors.get(name.replace("ffn_up.weight", "ffn_down.weight"))
        if not name.endswith("ffn_up.weight") or not down or len(up.shape) != 2 or down.shape != up.shape[::-1]:
            continue
        is_readable = all(tensor.type.name == "I2_S" and not tensor.problem for tensor in (up, down))
        if is_readable and up.shape[0] >= _RUN and up.shape[1] % 32 == 0:
            layers.append((up, down))
    return [layers[index] for index in np.argsort((0.5 + 0.618 * np.arange(len(layers))) % 1)]


def _group_scores(up: Tensor, down: Tensor) -> np.ndarray:
    """[2, groups]: each group of units' share of the correlation, under ARM's layout and under x86's."""
    units = min(up.shape[0] // _RUN * _RUN, _MOST_UNITS)
    places = np.arange(units)
    arm, x86 = (places.reshape(-1, I2S_RUNS[name] // 4, 4).transpose(0, 2, 1).ravel() for name in ("arm", "x86"))
    moved = arm != x86  # a quarter of the units lie in the same place in both
    rows = _centred_ranks(_row_zeros(up, units)[moved])
    zeros = _column_zeros(down, units)
    return np.array([(rows * _centred_ranks(zeros[order[moved]])).reshape(-1, _GROUP).sum(1) for order in (arm, x86)])


def _evidence(scores: np.ndarray) -> float:
    """By how many standard errors ARM's correlation passes both zero and x86's."""
    # A copied layer or a repeated pattern is nothing new. np.unique would add the import of numpy.ma to each launch.
    arm, x86 = np.array(list(dict.fromkeys(zip(*scores.tolist(), strict=True)))).reshape(-1, 2).T
    return min(float(terms.sum() / (np.linalg.norm(terms) or 1)) for terms in (arm, arm - x86))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(values) - 0.5)[which]


# Both count in the stored bytes, where zero is the only code whose low bit is set. Decoding would take far longer.
def _row_zeros(tensor: Tensor, rows: int) -> np.ndarray:
    words = tensor.read(0, rows * tensor.shape[1] // 4).view(np.uint64).reshape(rows, -1)
    words &= 0x5555555555555555
    return np.bitwise_count(words).sum(axis=1, dtype=np.uint32)


def _column_zeros(tensor: Tensor, columns: int) -> np.ndarray:
    """For the first columns in stored order (by byte, then from the high bits down), over the rows that start a run."""
    stride = math.lcm(tensor.shape[1], _RUN) // 4
    rows = math.prod(tensor.shape) // 4 // stride
    zeros = np.zeros((columns // 4, 4), np.int64)
    for first in range(0, rows, 255):  # as many as a byte can count
        count = min(255, rows - first)
        stored = tensor.read(first * stride, count * stride).reshape(count, stride)
        words = stored[:, : columns // 4].copy().view(np.uint64)
        for field in reversed(range(4)):
            zeros[:, field] += (words & 0x0101010101010101).sum(axis=0).view(np.uint8)
            words >>= 2
    return zeros.ravel()
