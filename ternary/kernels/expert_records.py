"""What Python and the kernels for experts agree on.

Each of a token's choices gets a place, and the places of one expert are neighbours. Buffers have a row for each place.
"""

from ternary.kernels.records import CACHE_LINE, STEP, THREAD, declare_arguments, record_type

MAX_EXPERTS = 4096
MAX_USED = 64  # by one token
GROUP_TOKENS = 64  # a popular expert has several groups, so that no thread is left with all of its tokens

GROUP = record_type("expert place count")
CHOICE = record_type("expert place", "share")
# How to adapt one address in a step that was recorded for the first expert, place and lane.
MOVE = record_type("offset by_expert by_place by_lane")
STEP_MOVES = 4
# A lane is what a thread works in: its copy of a step, then its own record as the only thread of that step.
LANE_BYTES = STEP.itemsize + (THREAD.itemsize // CACHE_LINE + 1) * CACHE_LINE

declare_arguments("route", "scores scores_stride experts used choices sources groups group_count")
declare_arguments(
    "run_experts",
    "groups group_count sources input up input_stride columns gathered gathered_stride "
    "parts part_steps steps moves kernels lanes lane_count tickets",
    "limit",
)
declare_arguments("mix_experts", "choices used input input_stride columns out out_stride")
