"""Time Maple, the BitNet embedding models, Hy-MT2 and BitCPM beside llama.cpp and ik_llama.cpp, in alternation.

    python -m benchmarks.families FOLDER --llama PATH --ik PATH

Each PATH is that engine's llama-bench. FOLDER keeps the random-weight models (11 GB) between runs. Use an idle machine.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import family_files
from benchmarks.cases import Case, beside_both_peers
from benchmarks.engines import Engine, ik_llama, output_of
from benchmarks.family_files import MODELS
from ternary import LLM


def embedding_rate(model: Path, threads: int, texts: int, length: int) -> float:
    ids = np.random.default_rng(0).integers(0, 100_000, (texts, length)).tolist()
    with LLM(model, threads) as llm:
        llm.embed([ids[0][:20]] * 2)
        started = time.perf_counter()
        llm.embed(ids)
        return texts * length / (time.perf_counter() - started)


def cases(folder: Path, llama_bench: Path, ik_bench: Path, threads: int) -> list[Case]:
    ours, ik = Engine("ternary", None, threads), ik_llama(ik_bench, threads)
    llama = Engine("llama.cpp", llama_bench, threads)

    def model(name: str) -> Path:
        """Each file is written when it is first needed."""
        path = folder / f"{name}.gguf"
        if not path.exists():
            family_files.write(path, MODELS[name])
        return path

    def rate(engine: Engine, name: str, *size: int) -> Callable[[], float]:
        return lambda: engine.rate(model(name), *size)

    def ik_rate(prompt: int) -> float:
        path = folder / "qwen3-0.6b-pq2_0.gguf"
        if not path.exists():
            output_of(*ik.program("quantize"), "--allow-requantize", model("qwen3-0.6b-i2_s"), path, "pq2_0")
        return ik.rate(path, prompt, 0)

    def speed(name: str, own: str, theirs: str, *size: int) -> Case:
        return Case(name, rate(ours, own, *size), {llama.name: rate(llama, theirs, *size)})

    def embedding(name: str, texts: int, length: int, *prompts: int) -> Case:
        others = {f"{ik.name}, prompt of {prompt}": functools.partial(ik_rate, prompt) for prompt in prompts}
        return Case(name, lambda: embedding_rate(model("embedding-0.6b-i2_s"), threads, texts, length), others)

    return [
        speed("Maple generation", "maple-tq2_0", "maple-tq2_0", 0, 64),
        speed("Maple prompt of 512", "maple-tq2_0", "maple-tq2_0", 512, 0),
        embedding("Embedding 512 tokens", 1, 512, 512),
        # llama-bench cannot pack texts. Its best prompt of a pass's size stands for them.
        embedding("Embedding 64 texts of 20 tokens", 64, 20, 64, 128, 256),
        speed("Hy-MT2 generation", "hy-mt2-stq1_0", "hy-mt2-tq2_0", 0, 64),
        speed("BitCPM 0.5B generation", "bitcpm-0.5b-tq2_0", "bitcpm-0.5b-tq2_0", 0, 128),
        speed("BitCPM 8B generation", "bitcpm-8b-tq2_0", "bitcpm-8b-tq2_0", 0, 32),
    ]


if __name__ == "__main__":
    beside_both_peers(__doc__, cases)
