"""What Python and the attention kernels agree on."""

from ternary.kernels.kv_layout import padded_head
from ternary.kernels.records import declare_arguments, record_type

SPAN_QUERIES = 64
SPLIT_TOKENS = 16  # with more tokens than this, there is work for every thread without splitting contexts
PARTIAL_HEADER = 64  # a partial attention result is its maximum and its sum, then its values

# Consecutive tokens of one sequence, and the range of key chunks that they attend to in one piece of work.
# `chunks` is the address of the list of that sequence's chunks' addresses. In a chunk, layers are `layer_bytes` apart.
SPAN = record_type("row count position chunks layer_bytes first_chunk stop_chunk")
# What changes from pass to pass: whole spans, and the same spans cut into pieces of work.
BATCH = record_type("spans span_count pieces piece_count split")

_COMMON = "batch queries heads kv_heads layer q q_stride"
declare_arguments(
    "rope_and_store", f"{_COMMON} k v kv_stride q_norm k_norm angles pair_distance", "epsilon query_scale"
)
declare_arguments("attend", f"{_COMMON} out out_stride partials")
declare_arguments("merge", f"{_COMMON} out out_stride partials")


def partial_bytes(head_size: int) -> int:
    return PARTIAL_HEADER + 4 * padded_head(head_size)
