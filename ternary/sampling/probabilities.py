"""Logits as log-probabilities."""

import numpy as np


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    # The floor keeps exp away from subnormal results, which are slow and add nothing to the sum.
    shifted -= np.log(np.exp(np.maximum(shifted, -80)).sum())
    return shifted
