"""What limits speed on many cores: a token's bytes, serial time and barriers, and the work that threads repeat.

python -m benchmarks.scaling MODEL.gguf [--prompt TEXT]
"""

import argparse
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

from benchmarks.api_rate import OPTIONS
from benchmarks.cases import summary
from benchmarks.engines import PROMPT
from ggufio import Codes
from ternary import LLM
from ternary.evaluation.bench import picked_bytes
from ternary.kernels import memory
from ternary.kernels.isa import Isa
from ternary.kernels.layout import Layout, PackedMatrix
from ternary.kernels.linear import Product, linear
from ternary.kernels.pool import Pool
from ternary.kernels.program import Program

_TOKENS, _ROUNDS = 128, 7
_SIDE, _PROMPT_TOKENS = 2560, 256


@contextlib.contextmanager
def watching(llm: LLM, method: str, substitute: Callable[..., None]) -> Iterator[None]:
    with mock.patch.object(llm.loaded.engine().pool, method, substitute):
        yield


def generate(llm: LLM, prompt: str, seed: int) -> None:
    """The prompt is in the cache after the first time, so each pass is one token."""
    llm.generate(prompt, max_tokens=_TOKENS, **OPTIONS | {"seed": seed})


def milliseconds_in_python(llm: LLM, prompt: str, seed: int) -> tuple[float, float]:
    """While no program is running, and while the other threads have one."""
    pool, moments, finished = llm.loaded.engine().pool, [], []

    def lead(programs: int) -> None:
        moments.append(time.perf_counter())
        Pool._lead(pool, programs)
        moments.append(time.perf_counter())
        finished.append(programs > 0)

    with watching(llm, "_lead", lead):
        generate(llm, prompt, seed)
    gaps, is_serial = 1e3 * np.diff(moments)[1::2] / _TOKENS, np.array(finished[:-1])
    return gaps[is_serial].sum(), gaps[~is_serial].sum()


def milliseconds_repeated(llm: LLM) -> float:
    """Each thread quantizes a lone token for itself, so more threads do not shorten that."""
    engine = llm.loaded.engine()
    program = engine.model.program
    chosen = [call.kernel == "quantize" for call in program.calls]
    copy = program.steps.view(np.uint8).reshape(len(program), -1)[chosen].ravel().view(program.steps.dtype)
    started = time.perf_counter()
    engine.pool.run(memory.addresses(copy))
    return 1e3 * (time.perf_counter() - started)


def barriers(program: Program) -> int:
    """For a lone token, quantizing leaves no work to wait for."""
    schedule, count, has_work = program.schedule(1), 0, False
    for call, step in zip(program.calls, schedule, strict=True):
        has_work |= bool(step["runs"]) and call.kernel != "quantize"
        if step["barrier"]:
            count, has_work = count + has_work, False
    return count


def megabytes(llm: LLM, prompt: str, seed: int) -> float:
    before = picked_bytes(llm.loaded)
    generate(llm, prompt, seed)
    return (llm.loaded.weights.bytes_per_token + (picked_bytes(llm.loaded) - before) / _TOKENS) / 1e6


def shares_skipped(llm: LLM, prompt: str) -> dict[str, float]:
    """Of the matrices that are stored in lines, found by running the layers a step at a time on one thread."""
    engine, read = llm.loaded.engine(), Counter[str]()
    pool, program = engine.pool, engine.model.program

    def start(steps: range) -> None:
        if len(steps) != len(program):
            return pool.run(steps)
        for index, call in enumerate(program.calls):
            before = pool.picked_bytes
            pool.run(steps[index : index + 1])
            read["ffn_down" if call.kernel == "sparse_columns" else "ffn_up"] += pool.picked_bytes - before

    with watching(llm, "start", start):
        generate(llm, prompt, 0)
    matrices = llm.loaded.weights.matrices
    sizes = {kind: sum(matrix.nbytes for name, matrix in matrices.items() if kind in name) for kind in +read}
    return {kind: 1 - read[kind] / _TOKENS / size for kind, size in sizes.items()}


def repeated_work(isa: Isa, thread_counts: tuple[int, ...]) -> list[list[float]]:
    """One thread does a prompt's matrix as it would be cut for each count. Gives its times over that for two."""
    layout, rng = Layout(isa, 3, 1, 0), np.random.default_rng(0)
    matrix = PackedMatrix(layout, _SIDE, _SIDE, memory.zeros(layout.size(_SIDE, _SIDE)), memory.rows(1, _SIDE)[0])
    matrix.fill(0, Codes(rng.integers(0, 3, (_SIDE, _SIDE), np.uint8), np.ones((_SIDE, 1), np.float32)))
    x, out = memory.rows(_PROMPT_TOKENS, _SIDE), memory.rows(_PROMPT_TOKENS, _SIDE)
    x[:] = rng.normal(size=x.shape)
    with contextlib.closing(Pool(isa, 1)) as pool:

        def seconds(threads: int) -> float:
            program = Program(pool, _PROMPT_TOKENS)
            program.threads = pool._leader.record["threads"] = threads
            linear(program, x, [Product(matrix, out)])
            program.run(_PROMPT_TOKENS)
            started = time.thread_time()
            for _ in range(5):
                program.run(_PROMPT_TOKENS)
            return time.thread_time() - started

        return [[seconds(threads) / seconds(2) for _ in range(_ROUNDS)] for threads in thread_counts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompt", default=PROMPT)
    arguments = parser.parse_args()
    with LLM(arguments.model) as llm:
        prompt, seeds = arguments.prompt, range(_ROUNDS)
        llm.generate(prompt, max_tokens=2)
        print("Bytes a token:", summary([megabytes(llm, prompt, seed) for seed in seeds], " MB"))
        serial, beside = zip(*(milliseconds_in_python(llm, prompt, seed) for seed in seeds), strict=True)
        print("Serial, in Python:", summary(serial, " ms"))
        print("In Python while the other threads work:", summary(beside, " ms"))
        print("Serial in effect, quantizing:", summary([milliseconds_repeated(llm) for _ in range(51)][1:], " ms"))
        print("Barriers:", barriers(llm.loaded.engine().model.program))
        counts = 16, 32, 64
        for threads, ratios in zip(counts, repeated_work(llm.loaded.isa, counts), strict=True):
            print(f"CPU time of a prompt's matrix cut for {threads} threads, against two:", summary(ratios))
    with LLM(arguments.model, 1) as llm:
        for name, share in shares_skipped(llm, prompt).items():
            print(f"Skipped of {name}: {share:.0%}")


if __name__ == "__main__":
    main()
