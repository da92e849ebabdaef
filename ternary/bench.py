"""Speed, with llama-bench's meanings, through the same calls as any other generation."""

import random
import statistics
import time
from dataclasses import dataclass

from ternary.generation.results import Timings
from ternary.kernels import memory
from ternary.kernels.program import Program
from ternary.llm import LLM

_BANDWIDTH_BYTES = 512 << 20


@dataclass(frozen=True)
class Measurement:
    test: str
    depth: int
    tokens_per_second: float  # the mean over repetitions
    deviation: float
    gigabytes_per_second: float | None  # weights and KV cache read, for generation


def read_bandwidth(llm: LLM) -> float:
    """The GB/s at which the model's threads can read memory."""
    engine, data = llm.loaded.engine(), memory.zeros(_BANDWIDTH_BYTES)
    data[:] = 1
    program = Program(engine.pool, 1)
    program.add("stream", {}, input=data, size=len(data))

    def seconds() -> float:
        started = time.perf_counter()
        program.run(1)
        return time.perf_counter() - started

    return len(data) / min(engine.call(seconds) for _ in range(8)) / 1e9


def measure_prompt(llm: LLM, tokens: int, depth: int, repetitions: int) -> Measurement:
    rates = [timings.prompt_tokens_per_second for timings in _repeat(llm, depth, tokens, 1, repetitions)]
    return Measurement(f"pp{tokens}", depth, statistics.fmean(rates), statistics.pstdev(rates), None)


def measure_generation(llm: LLM, tokens: int, depth: int, repetitions: int) -> Measurement:
    # The first token comes from the prompt's pass, so one more gives `tokens` timed passes.
    rates = [timings.tokens_per_second for timings in _repeat(llm, depth, 1, tokens + 1, repetitions)]
    shape = llm.loaded.config.attention
    cached = (depth + tokens / 2) * shape.layers * shape.kv_heads * shape.head_size * 4
    rate = statistics.fmean(rates)
    read = rate * (llm.loaded.weights.bytes_per_token + cached) / 1e9
    return Measurement(f"tg{tokens}", depth, rate, statistics.pstdev(rates), read)


def _repeat(llm: LLM, depth: int, prompt: int, generated: int, repetitions: int) -> list[Timings]:
    """The first `depth` tokens are the same each time, so they stay in the cache and are not timed."""
    rng = random.Random(0)
    prefix = rng.choices(range(llm.n_vocab), k=depth)

    def run(index: int, max_tokens: int) -> Timings:
        ids = [*prefix, index % llm.n_vocab, *rng.choices(range(llm.n_vocab), k=prompt - 1)]
        return llm.generate(
            ids, max_tokens=max_tokens, ignore_eos=True, on_loop="warn", draft=False, seed=index
        ).timings

    run(0, min(generated, 2))
    return [run(index + 1, generated) for index in range(repetitions)]
