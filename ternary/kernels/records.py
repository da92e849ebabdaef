"""What Python and the kernels agree on: argument records, limits and constants. Addresses are integers."""

import enum

import numpy as np

from ternary.kernels.kv_layout import padded_head

CACHE_LINE = 128  # Apple's, and the pair that x86 fetches together

# Each thread's scratch memory is sized for these limits.
MAX_TOKENS = 256
MAX_WIDTH = 65536
MAX_HEAD_SIZE = 512
MAX_HEADS = 256
PRIVATE_BYTES = 1 << 18  # a lone token's quantized activations
WORK_BYTES = 7 << 18

SPAN_QUERIES = 64
SPLIT_TOKENS = 16  # with more tokens than this, there is work for every thread without splitting contexts
PARTIAL_HEADER = 64  # a partial attention result is its maximum and its sum, then its values
TOKEN_TILE = 4
TOKEN_PADDING = 32  # table kernels read rounded tokens in tiles of up to this many
EVEN_SHARE = 1024  # a thread's `share` when it does as much as the others


class Combine(enum.IntEnum):
    """How a product meets what its output buffer already holds."""

    STORE = 0
    ADD = 1
    SILU_GATE = 2
    RELU2_GATE = 3


def _record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


THREAD = _record("private work threads counter items item next stop taken share last_run")
CONTROL = np.dtype(
    {
        "names": ["run", "steps", "step_count", "yield_cpu", "done", "active"],
        "formats": ["i8"] * 6,
        "offsets": [0, 8, 16, 24, CACHE_LINE, 2 * CACHE_LINE],
        "itemsize": 3 * CACHE_LINE,
    }
)
ARGUMENTS_OFFSET, _CLAIMED_OFFSET = 16, 2 * CACHE_LINE
# Every argument record starts with `tokens`, so that one assignment sets it for a whole program.
STEP = np.dtype(
    {
        "names": ["kernel", "barrier", "tokens", "claimed"],
        "formats": ["i8"] * 4,
        "offsets": [0, 8, ARGUMENTS_OFFSET, _CLAIMED_OFFSET],
        "itemsize": 3 * CACHE_LINE,
    }
)

# Consecutive tokens of one sequence, and the range of key chunks that they attend to in one piece of work.
# `chunks` is the address of the list of that sequence's chunks' addresses.
SPAN = _record("row count position chunks first_chunk stop_chunk")
# Beside each group of rounded activations: what a sum over codes must start from to become one over code - zero,
# the activations' scale, and their sum.
SEGMENT = np.dtype({"names": ["offset", "scale", "sum"], "formats": ["i4", "f4", "f4"], "itemsize": 16})

# The same for the delta rule. Of its `count` tokens, the first `firm` change the state and the rest are guesses.
DELTA_RUN = _record("row count position replay firm state log")
GATES = _record("", "decay strength")

_ROW = "tokens input input_stride columns out out_stride"
_DELTA = "tokens batch layer prepared prepared_stride checkpoints"
_PRODUCT = "tokens input input_stride out out_stride combine weights rows columns"
_PACKED = _record(f"{_PRODUCT} row_scales segments picks")
_ATTENTION = _record("tokens batch queries heads kv_heads layer q q_stride out out_stride partials")
ARGUMENTS = {
    "executor": CONTROL,
    "normalize": _record(f"{_ROW} norm", "epsilon"),
    "hadamard": _record(f"{_ROW} signs"),
    "quantize": _record(f"{_ROW} norm signs segments zero", "epsilon"),
    "dot": _PACKED,
    "shuffle_tables": _PACKED,
    "register_tables": _PACKED,
    "memory_tables": _PACKED,
    "dense": _record(f"{_PRODUCT} picks read file file_offset", "scale"),
    "rope_and_store": _record(
        "tokens batch queries heads kv_heads layer q q_stride k v kv_stride q_norm k_norm angles pair_distance",
        "epsilon query_scale",
    ),
    "attend": _ATTENTION,
    "merge": _ATTENTION,
    "convolve": _record(f"{_DELTA} input input_stride weights alpha beta gate_stride decay_scale bias", "epsilon"),
    "delta_rule": _record(f"{_DELTA} gate gate_stride norm out out_stride grouped", "epsilon"),
    "stream": _record("tokens input size"),
}
assert all(
    ARGUMENTS_OFFSET + record.itemsize <= _CLAIMED_OFFSET for record in ARGUMENTS.values() if record is not CONTROL
)
# What changes from pass to pass in attention: whole spans, and the same spans cut into pieces of work.
BATCH = _record("spans span_count pieces piece_count split")
DELTA_BATCH = _record("runs run_count")


def partial_bytes(head_size: int) -> int:
    return PARTIAL_HEADER + 4 * padded_head(head_size)
