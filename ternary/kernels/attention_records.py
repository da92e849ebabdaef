"""What Python and the attention kernels agree on."""

import numpy as np

from ternary.kernels.kv_layout import padded_head
from ternary.kernels.records import declare_arguments, record_type

SPAN_QUERIES = 64
SPLIT_TOKENS = 16  # with more tokens than this, there is work for every thread without splitting contexts
PARTIAL_HEADER = 64  # a partial attention result is its maximum and its sum, then its values

# Consecutive tokens of one sequence, and the range of key chunks that they attend to in one piece of work.
# `chunks` is the address of the list of that sequence's chunks' addresses. In a chunk, layers are `layer_bytes` apart.
SPAN = record_type("row count position chunks layer_bytes first_chunk stop_chunk")
# What changes from pass to pass: whole spans, and the same spans cut into pieces of work. A token that is `alone` in
# its pass gets RoPE and is stored by the attention kernel itself, which saves a barrier.
BATCH = record_type("spans span_count pieces piece_count split alone")
# A rounded query, or its weights for a chunk. Its words follow.
FACTOR = np.dtype([("scale", "f4"), ("surplus", "i4")])
FACTOR_HEADER = 32

_COMMON = "batch queries heads kv_heads layer q q_stride"
_HEADS, _OUTPUT = "k v kv_stride q_norm k_norm angles pair_distance", "out out_stride partials"
declare_arguments("rope_and_store", f"{_COMMON} {_HEADS}", "epsilon query_scale")
declare_arguments("attend", f"{_COMMON} {_HEADS} {_OUTPUT}", "epsilon query_scale")
declare_arguments("merge", f"{_COMMON} {_OUTPUT}")


def factor_bytes(length: int) -> int:
    return 2 * FACTOR_HEADER + 2 * padded_head(length)


def partial_bytes(head_size: int) -> int:
    return PARTIAL_HEADER + 4 * padded_head(head_size)
