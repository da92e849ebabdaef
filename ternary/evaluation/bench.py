"""Speed, with llama-bench's meanings, through the same calls as any other generation."""

import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ternary.engine.loaded import LoadedModel
from ternary.engine.options import GenerationOptions
from ternary.engine.results import Timings
from ternary.engine.stream import Stream
from ternary.kernels import memory
from ternary.kernels.program import Call, Program

_BANDWIDTH_BYTES = 512 << 20


@dataclass(frozen=True)
class Measurement:
    test: str
    depth: int
    tokens_per_second: float  # the mean over repetitions
    deviation: float
    gigabytes_per_second: float | None  # weights and sequence state read, for generation


def read_bandwidth(model: LoadedModel) -> float:
    """The GB/s at which the model's threads can read memory."""
    engine, data = model.engine(), memory.zeros(_BANDWIDTH_BYTES)
    data[:] = 1
    program = Program(engine.pool, 1)
    program.add(Call("stream", {}), [], input=data, size=len(data))

    def seconds() -> float:
        started = time.perf_counter()
        program.run(1)
        return time.perf_counter() - started

    return len(data) / min(engine.call(seconds) for _ in range(8)) / 1e9


def picked_bytes(model: LoadedModel) -> int:
    """All that has been read so far of the weights that only some tokens need."""
    engine, head = model.engine(), model.weights.head
    return engine.pool.picked_bytes + (engine.head.rescored * head.nbytes // head.rows if head else 0)


def measure_prompt(model: LoadedModel, tokens: int, depth: int, repetitions: int) -> Measurement:
    rates = [timings.prompt_tokens_per_second for timings in _repeat(model, depth, tokens, 1, repetitions)]
    return Measurement(f"pp{tokens}", depth, statistics.fmean(rates), statistics.pstdev(rates), None)


def measure_generation(model: LoadedModel, tokens: int, depth: int, repetitions: int) -> Measurement:
    # The first token comes from the prompt's pass, so one more gives `tokens` timed passes.
    runs = _repeat(model, depth, 1, tokens + 1, repetitions)
    before = picked_bytes(model)
    rates = [timings.tokens_per_second for timings in runs]
    picked = (picked_bytes(model) - before) / ((tokens + 1) * repetitions)
    cached = model.config.memory_bytes(depth + tokens // 2)
    rate = statistics.fmean(rates)
    read = rate * (model.weights.bytes_per_token + picked + cached) / 1e9
    return Measurement(f"tg{tokens}", depth, rate, statistics.pstdev(rates), read)


def _repeat(model: LoadedModel, depth: int, prompt: int, generated: int, repetitions: int) -> Iterator[Timings]:
    """The first `depth` tokens are the same each time, so they stay in the cache and are not timed."""
    rng, vocabulary = random.Random(0), model.config.vocabulary
    prefix = rng.choices(range(vocabulary), k=depth)

    def run(index: int, length: int, max_tokens: int) -> Timings:
        ids = [*prefix, index % vocabulary, *rng.choices(range(vocabulary), k=length - 1)]
        options = GenerationOptions(max_tokens=max_tokens, ignore_eos=True, on_loop="warn", draft=False, seed=index)
        generation = model.generation(ids, options)
        with Stream(generation, model.engine().start) as stream:
            model.engine().start(generation)
            return stream.wait().timings

    if depth:  # a recurrent state keeps a checkpoint just before a prompt's last token
        run(0, 1, 1)
    run(1, prompt, min(generated, 2))
    return (run(index + 2, prompt, generated) for index in range(repetitions))
