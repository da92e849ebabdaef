"""The loop that every thread runs: all the steps of a program, with no Python between them.

A barrier waits for work to be finished, not for threads to arrive, so a thread that is late or asleep holds nobody
up. `run` is odd while a program is open to workers.
"""

from typing import Any

from ternary.kernels.isa import Isa
from ternary.kernels.records import CACHE_LINE, QUEUED, SCHEDULE, STEP
from ternary.kernels.source.compiler import inline
from ternary.kernels.source.record import Record
from ternary.kernels.source.values import I32, Value
from ternary.kernels.source.vector import Emitter
from ternary.kernels.source.work import Kernel, call_step

_SPINS_PER_YIELD = 256
_IDLE_SPINS = 100_000  # a millisecond or two: longer than Python takes between passes


def _counter(name: str) -> tuple[Any, Any]:
    @inline
    def read(e: Emitter, control: Record) -> Value:
        return e.atomic_load(control.address_of(name))

    @inline
    def add(e: Emitter, control: Record, amount: Value) -> None:
        e.atomic_add(control.address_of(name), amount)

    return read, add


read_run, add_run = _counter("run")
read_done, add_done = _counter("done")
read_active, add_active = _counter("active")


@inline
def spin(e: Emitter, control: Record, spins: Value) -> Value:
    """Wait a moment, now and then offering the CPU to whichever thread is being waited for."""
    e.pause()
    with e.when(((spins + 1) % _SPINS_PER_YIELD).equals(0)):
        e.call(control.yield_cpu, I32)
    return spins + 1


@inline
def prepare(e: Emitter, control: Record, number: Value) -> None:
    program = Record(e, control.queue + number * QUEUED.itemsize, QUEUED.fields)
    control.steps, control.step_count, control.done = program.steps, program.step_count, 0
    for index in e.range(control.step_count):
        Record(e, control.steps + index * STEP.itemsize, STEP.fields).claimed = 0


@inline
def run_step(e: Emitter, control: Record, thread: Record, index: Value) -> Value:
    """Returns whether a barrier follows."""
    step = Record(e, control.steps + index * STEP.itemsize, STEP.fields)
    schedule, following = Record(e, step.address, SCHEDULE.fields), step.address + STEP.itemsize
    thread.counter, thread.follower = step.address_of("claimed"), schedule.leads * following
    thread.items = thread.next = thread.stop = thread.taken = 0
    e.prefetch(following, 2 * CACHE_LINE)  # the weights have long since pushed it out
    with e.when(schedule.runs > 0):
        call_step(e, step.address, thread)
    return schedule.barrier


def build(isa: Isa) -> Kernel:
    def execute(control: Any, thread: Any) -> None:
        """A worker runs programs until it has been idle.

        The caller's thread (`last_run` is -1) runs the `queued` ones. If that is 0, it only opens the first.
        """
        leader = thread.last_run < 0
        idle = number = 0
        while idle < _IDLE_SPINS:
            if leader and read_run(control) % 2 == 0:
                prepare(control, number)
                add_run(control, 1)
                if not control.queued:
                    return
            run = read_run(control)
            if run % 2 == 0 or run == thread.last_run:
                idle = spin(control, idle)
                continue
            add_active(control, 1)
            if read_run(control) == run:
                expected = finished = 0
                for index in range(control.step_count):
                    barrier = run_step(control, thread, index)
                    expected += thread.items
                    finished += thread.taken
                    if barrier:
                        if finished:
                            add_done(control, finished)
                            finished = 0
                        spins = 0
                        while read_done(control) < expected:
                            spins = spin(control, spins)
            add_active(control, -1)
            if leader:
                add_run(control, 1)
                while read_active(control):
                    idle = spin(control, idle)
                number += 1
                if number == control.queued:
                    return
            else:
                thread.last_run = run
            idle = 0

    return execute
