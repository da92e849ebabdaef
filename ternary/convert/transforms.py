"""Where GGUF holds a tensor's values otherwise than a checkpoint does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ternary.convert.model import SourceTensor
from ternary.convert.rotation import GROUPED_KEY, ROTATED_KEY
from ternary.convert.tensor_names import part_of


def as_in_gguf(tensor: SourceTensor, metadata: dict[str, Any]) -> SourceTensor:
    architecture = metadata["general.architecture"]
    if architecture == "llama" and part_of(tensor.name) in ("attn_q", "attn_k"):
        return _with_rope_pairs_adjacent(tensor, metadata["llama.attention.key_length"])
    return _as_in_qwen35(tensor, metadata) if architecture == "qwen35" else tensor


def _with_rope_pairs_adjacent(tensor: SourceTensor, head_size: int) -> SourceTensor:
    """Each head's rows go from RoPE pairs (i, i + d/2) to (2i, 2i + 1)."""

    def interleave(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1, 2, head_size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    return replace(_mapped(tensor, interleave), rows_together=head_size)


def _as_in_qwen35(tensor: SourceTensor, metadata: dict[str, Any]) -> SourceTensor:
    """Norms get their implied 1. Value heads go from grouped by key head to taking the key heads in turn."""
    groups, values, size = (metadata[f"qwen35.ssm.{key}"] for key in ("group_count", "time_step_rank", "state_size"))
    heads = np.arange(values).reshape(groups, -1).T.ravel()
    channels = (heads[:, None] * size + np.arange(size)).ravel()
    match part_of(tensor.name):
        case "attn_qkv" | "ssm_conv1d":
            return _with_rows(tensor, np.concatenate([np.arange(2 * groups * size), 2 * groups * size + channels]))
        case "attn_gate":
            return _with_rows(tensor, channels)
        case "ssm_alpha" | "ssm_beta":
            return _with_rows(tensor, heads)
        case "ssm_dt":
            return _mapped(tensor, lambda biases: biases[heads])
        case "ssm_a":
            return _mapped(tensor, np.errstate(over="ignore")(lambda logarithms: -np.exp(logarithms[heads])))
        case "ssm_out" if not (metadata.get(GROUPED_KEY) and tensor.name in metadata[ROTATED_KEY]):
            return _mapped(tensor, lambda rows: rows.take(channels, axis=1))
        case part if part.endswith("_norm") and part != "ssm_norm":
            return _mapped(tensor, lambda weights: weights + 1)
    return tensor


def _mapped(tensor: SourceTensor, change: Callable[[np.ndarray], np.ndarray]) -> SourceTensor:
    return replace(tensor, read=lambda start, stop: change(tensor.read(start, stop)))


def _with_rows(tensor: SourceTensor, order: np.ndarray) -> SourceTensor:
    def read(start: int, stop: int) -> np.ndarray:
        wanted = order[start:stop]
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        return np.concatenate([tensor.read(int(run[0]), int(run[-1]) + 1) for run in runs])

    return replace(tensor, read=read)
