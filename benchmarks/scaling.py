"""A token's serial time and barriers, the scaling that they predict, and the speed beside a busy process.

python -m benchmarks.scaling MODEL.gguf
"""

import argparse
import contextlib
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from unittest import mock

import numpy as np

from benchmarks.serving import OPTIONS
from ternary import LLM
from ternary.evaluation.bench import measure_generation, measure_prompt
from ternary.kernels.pool import Pool
from ternary.loops import LoopDetector
from ternary.sampling import Sampler

_TOKENS = 128
_PREDICTED = [(18, 200), (64, 400)]  # cores, and the GB/s that such a computer's memory might give
_BARRIER_SECONDS_PER_THREAD = 0.15e-6  # assumed: a claim and a count each move one cache line between cores


def seconds_outside_kernels(llm: LLM) -> tuple[float, float]:
    """For each token: the whole time, and the time in Python."""
    pool, starts, native = llm.loaded.engine().pool, [], []

    def timed(steps: np.ndarray) -> None:
        starts.append(time.perf_counter())
        Pool.run(pool, steps)
        native.append(time.perf_counter() - starts[-1])

    pool.run = timed
    llm.generate([random.randrange(llm.n_vocab)], max_tokens=_TOKENS, **OPTIONS)
    del pool.run
    whole = starts[-1] + native[-1] - starts[0]
    return whole / _TOKENS, (whole - sum(native)) / _TOKENS


def seconds_sampling(llm: LLM) -> float:
    """For each token: the default chain and loop detection, with caches as cold as generation leaves them."""
    spent = []

    def timed(method: Callable) -> Callable:
        def call(*arguments: object) -> object:
            started, result = time.perf_counter(), method(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in [(Sampler, "needs"), (Sampler, "pick"), (LoopDetector, "push")]:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        tokens = llm.generate([1], max_tokens=512, **OPTIONS | {"ignore_eos": False}).tokens
    return sum(spent) / len(tokens)


def seconds_repeated_by_every_thread(llm: LLM) -> float:
    """Each thread quantizes a lone token for itself, so more threads do not shorten that."""
    engine = llm.loaded.engine()
    program = engine.model.program
    chosen = [name == "quantize" for name, *_ in program.calls]
    copy = program.steps.view(np.uint8).reshape(len(program), -1)[chosen].ravel().view(program.steps.dtype)
    times = []
    for _ in range(50):
        started = time.perf_counter()
        engine.pool.run(copy)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    path = parser.parse_args().model
    with LLM(path, n_threads=1) as llm:
        alone = 1 / measure_generation(llm.loaded, _TOKENS, 0, 1).tokens_per_second
    with LLM(path) as llm:
        whole, python = seconds_outside_kernels(llm)
        repeated, kernels = seconds_repeated_by_every_thread(llm), llm.loaded.engine().model.program.calls
        # For one token, quantizing has no work to wait for.
        barriers = llm.loaded.engine().model.program.steps["barrier"].sum() - sum(
            name == "quantize" for name, *_ in kernels
        )
        serial = python + repeated
        print(f"1 thread: {alone * 1e3:.2f} ms a token; {llm.n_threads} threads: {whole * 1e3:.2f} ms")
        print(f"serial: {python * 1e3:.2f} ms of Python and {repeated * 1e3:.2f} ms of quantizing; {barriers} barriers")
        print(f"sampling and loop detection: {seconds_sampling(llm) / whole:.1%} of a token")
        for cores, bandwidth in _PREDICTED:
            parallel = max((alone - serial) / cores, llm.loaded.weights.bytes_per_token / (bandwidth * 1e9))
            total = parallel + serial + barriers * cores * _BARRIER_SECONDS_PER_THREAD
            print(f"prediction for {cores} cores and {bandwidth} GB/s: {1 / total:.0f} tokens/s")

        def rates() -> np.ndarray:
            both = measure_generation(llm.loaded, _TOKENS, 0, 1), measure_prompt(llm.loaded, 512, 0, 1)
            return np.array([measurement.tokens_per_second for measurement in both])

        shares = []
        for _ in range(3):
            idle = rates()
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    shares.append(rates() / idle)
                finally:
                    busy.kill()
        generation, prompt = np.median(shares, axis=0)
        print(f"beside one busy process: generation keeps {generation:.0%} of its speed, and prompts {prompt:.0%}")


if __name__ == "__main__":
    main()
