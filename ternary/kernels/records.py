"""What Python and the kernels agree on: argument records, limits and constants. Addresses are integers."""

import enum

import numpy as np

CACHE_LINE = 128  # Apple's, and the pair that x86 fetches together

# Each thread's scratch memory is sized for these limits.
MAX_TOKENS = 256
MAX_WIDTH = 65536
MAX_HEAD_SIZE = 512
MAX_HEADS = 256
PRIVATE_BYTES = 1 << 18  # a lone token's quantized activations
WORK_BYTES = 9 << 18
FOLLOWER_BYTES = 1 << 16  # after those, for a step that runs in the middle of another

TOKEN_TILE = 4
TOKEN_PADDING = 32  # table kernels read rounded tokens in tiles of up to this many
EVEN_SHARE = 1024  # a thread's `share` when it does as much as the others
PARTS_PER_THREAD = 2  # into which `sparse_columns` cuts its work


class Combine(enum.IntEnum):
    """How a product meets what its output buffer already holds."""

    STORE = 0
    ADD = 1
    SILU_GATE = 2
    RELU2_GATE = 3
    GELU_GATE = 4  # in its tanh form


def record_type(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


THREAD = record_type(
    "private work threads counter items item first next stop taken share last_run follower picked_bytes"
)
CONTROL = np.dtype(
    {
        "names": ["run", "steps", "step_count", "yield_cpu", "done", "active", "queue", "queued"],
        "formats": ["i8"] * 8,
        "offsets": [0, 8, 16, 24, CACHE_LINE, 2 * CACHE_LINE, 2 * CACHE_LINE + 8, 2 * CACHE_LINE + 16],
        "itemsize": 3 * CACHE_LINE,
    }
)
QUEUED = record_type("steps step_count")  # a program that waits for its turn
# What the number of tokens decides about a step. One that `leads` calls the next step itself, which then `runs` not.
SCHEDULE = record_type("kernel runs leads barrier")
ARGUMENTS_OFFSET, _CLAIMED_OFFSET = SCHEDULE.itemsize, 2 * CACHE_LINE
# Every argument record starts with `tokens`, so that one assignment sets it for a whole program.
STEP = np.dtype(
    {
        "names": ["schedule", "tokens", "claimed"],
        "formats": [SCHEDULE, "i8", "i8"],
        "offsets": [0, ARGUMENTS_OFFSET, _CLAIMED_OFFSET],
        "itemsize": 3 * CACHE_LINE,
    }
)

# Beside each group of rounded activations: what a sum over codes must start from to become one over code - zero,
# the activations' scale, and their sum.
SEGMENT = np.dtype({"names": ["offset", "scale", "sum"], "formats": ["i4", "f4", "f4"], "itemsize": 16})

# Consecutive tokens of one sequence. Of its `count` tokens, the first `firm` change the state; the rest are guesses.
DELTA_RUN = record_type("row count position replay firm state log")
GATES = record_type("", "decay strength")

_ROW = "tokens input input_stride columns out out_stride"
_DELTA = "tokens batch layer prepared prepared_stride checkpoints"
_PRODUCT = "tokens input input_stride out out_stride combine weights rows columns"
_PACKED = record_type(f"{_PRODUCT} row_scales segments picks indices")
ARGUMENTS = {
    "executor": CONTROL,
    "normalize": record_type(f"{_ROW} norm", "epsilon"),
    "hadamard": record_type(f"{_ROW} signs"),
    "quantize": record_type(f"{_ROW} norm signs segments twice_zero", "epsilon"),
    "dot": _PACKED,
    "shuffle_tables": _PACKED,
    "register_tables": _PACKED,
    "memory_tables": _PACKED,
    "expanded_dot": _PACKED,
    "sparse_rows": record_type(f"{_PRODUCT} row_scales segments item_tiles"),
    "sparse_columns": record_type(f"{_PRODUCT} row_scales segments partials partials_stride counters"),
    "table_indices": record_type("tokens weights rows columns indices"),
    "retile": record_type("tokens weights rows columns out"),
    "dense": record_type(f"{_PRODUCT} picks read file file_offset", "scale"),
    "convolve": record_type(f"{_DELTA} input input_stride weights alpha beta gate_stride decay_scale bias", "epsilon"),
    "delta_rule": record_type(f"{_DELTA} gate gate_stride norm out out_stride grouped", "epsilon"),
    "stream": record_type("tokens input size"),
}
assert all(
    ARGUMENTS_OFFSET + record.itemsize <= _CLAIMED_OFFSET for record in ARGUMENTS.values() if record is not CONTROL
)
DELTA_BATCH = record_type("runs run_count")


def declare_arguments(kernel: str, integers: str, floats: str = "") -> None:
    """From a file that both the kernel's source and its callers import."""
    ARGUMENTS[kernel] = record_type(f"tokens {integers}", floats)
    assert ARGUMENTS_OFFSET + ARGUMENTS[kernel].itemsize <= _CLAIMED_OFFSET
