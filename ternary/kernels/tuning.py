"""Choosing between kernels that give the same bits, by a brief timing on this computer that is kept in the cache."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import llvmlite.binding as llvm
import numpy as np

from ggufio.types import round_up
from ternary.kernels import loader
from ternary.kernels.isa import Isa
from ternary.kernels.pool import Pool
from ternary.kernels.program import Program

_TOKENS = (4, 8, 16, 32, 64, 128)
_ROUNDS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Crossover:
    """Says whether a number of tokens is better served by the kernels for many."""

    isa: Isa
    subject: Hashable
    trial: Callable[[Program, Hashable], None]  # records a typical use of the subject
    token_tile: int  # the kernels for many tokens do a multiple of this
    overtakes: bool  # they are faster in the end on any CPU, which a timing on a busy one may hide

    def __call__(self, tokens: int) -> bool:
        if tokens <= self.isa.lanes:  # never worth a table, nor the time to compile its kernel
            return False
        return (self.overtakes and tokens >= _TOKENS[-1]) or _prefers_many(self, min(tokens, _TOKENS[-1]))


@functools.cache
def _prefers_many(crossover: Crossover, tokens: int) -> bool:
    few, many = _crossover_seconds(crossover).T
    return bool(np.interp(round_up(tokens, crossover.token_tile), _TOKENS, many) < np.interp(tokens, _TOKENS, few))


@functools.cache
def _crossover_seconds(crossover: Crossover) -> np.ndarray:
    def measure() -> list[np.ndarray]:
        with contextlib.closing(Pool(crossover.isa, 1)) as pool:
            programs = [Program(pool, _TOKENS[-1], always_many) for always_many in (False, True)]
            for program in programs:
                crossover.trial(program, crossover.subject)
            return [least_seconds(programs, tokens) for tokens in _TOKENS]

    return remembered(crossover.isa, crossover.subject, measure).reshape(len(_TOKENS), 2)


def least_seconds(programs: Sequence[Program], tokens: int) -> np.ndarray:
    """For each program. They take turns, and the shortest time counts, since other work can only add to it."""

    def seconds(program: Program) -> float:
        started = time.perf_counter()
        program.run(tokens)
        return time.perf_counter() - started

    for program in programs:
        program.schedule(tokens)
    return np.min([[seconds(program) for program in programs] for _ in range(_ROUNDS)], axis=0)


def remembered(isa: Isa, subject: Hashable, measure: Callable[[], object]) -> np.ndarray:
    """Timings from the cache, or new ones. Computers may share a home folder, so the CPU is part of the key."""

    def make() -> bytes:
        log.info("timing kernels for %s (first use only)", isa.name)
        return np.array(measure(), np.float64).tobytes()

    return np.frombuffer(loader.cached("timings", isa, (llvm.get_host_cpu_name(), subject), make))
