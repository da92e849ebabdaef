"""Each group of tokens times its expert's matrices, by the ordinary matrix kernels.

A thread takes a group and a part of the rows. It gathers the group's inputs, and then runs that part's recorded steps
by itself, with their addresses moved to the group's expert.
"""

from typing import Any

from ternary.kernels.expert_records import GROUP, GROUP_TOKENS, LANE_BYTES, MOVE, STEP_MOVES
from ternary.kernels.isa import Isa
from ternary.kernels.records import EVEN_SHARE, SCHEDULE, STEP, THREAD
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.functions import silu
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import F32, I64, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, call_step, claim_item


@inline
def item_count(e: Emitter, a: Record) -> Value:
    return e.scalar(I64, a.group_count) * a.parts


@inline
def take_lane(e: Emitter, a: Record) -> Value:
    """A step's tickets are consecutive, and no more than the lanes."""
    return e.atomic_add(a.tickets, e.constant(I64, 1)) % a.lane_count


def _gather(e: Emitter, a: Record, group: Record, lane: Value, gated: bool) -> None:
    """The tokens' rows or, if `gated`, their places' units. Rows are padded to a multiple of 64 floats."""
    size = e.isa.vector_bytes
    for index in e.range(group.count):
        place, out = group.place + index, a.gathered + (lane * GROUP_TOKENS + index) * a.gathered_stride
        start = (place if gated else e.scalar(I64, a.sources + place * 8)) * a.input_stride
        source, up, limit = a.input + start, a.up + start, a.limit
        for vector in e.range((a.columns + 63) // 64 * (256 // size)):
            value = e.load(F32, source + vector * size)
            if gated:
                clipped = e.load(F32, up + vector * size).at_most(limit).at_least(0.0 - limit)
                value = silu(e, value.at_most(limit)) * clipped
            e.store(out + vector * size, value)


def _copy(e: Emitter, source: Value, size: int, out: Value) -> None:
    e.store(out, e.load(I64, source, size // 8))


def _run_alone(e: Emitter, step: Record, thread: Record, room: Value) -> None:
    """As the executor would, if this thread were its only one."""
    _copy(e, thread.address, THREAD.itemsize, room)
    alone = Record(e, room, THREAD.fields)
    alone.threads, alone.share, alone.counter = 1, EVEN_SHARE, step.address_of("claimed")
    alone.items = alone.next = alone.stop = alone.taken = 0
    call_step(e, step.address, alone)


def build(isa: Isa, gated: bool) -> Kernel:
    @inline
    def run_item(e: Emitter, a: Record, thread: Record, lane: Value) -> None:
        group = Record(e, a.groups + thread.item // a.parts * GROUP.itemsize, GROUP.fields)
        step = Record(e, a.lanes + lane * LANE_BYTES, STEP.fields)
        _gather(e, a, group, lane, gated)
        for number in e.range(a.part_steps):
            index = thread.item % a.parts * a.part_steps + number
            _copy(e, a.steps + index * STEP.itemsize, STEP.itemsize, step.address)
            step.tokens, schedule = group.count, Record(e, step.address, SCHEDULE.fields)
            schedule.kernel = e.scalar(I64, a.kernels + (index * GROUP_TOKENS + group.count - 1) * 8)
            for slot in range(STEP_MOVES):
                move = Record(e, a.moves + (index * STEP_MOVES + slot) * MOVE.itemsize, MOVE.fields)
                distance = group.expert * move.by_expert + group.place * move.by_place + lane * move.by_lane
                e.store(step.address + move.offset, e.scalar(I64, step.address + move.offset) + distance)
            _run_alone(e, step, thread, step.address + STEP.itemsize)

    def run_experts(a: Any, thread: Any) -> None:
        lane = -1
        while claim_item(thread, item_count(a)):
            if lane < 0:
                lane = take_lane(a)
            run_item(a, thread, lane)

    return run_experts
