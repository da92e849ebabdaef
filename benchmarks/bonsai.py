"""Time Bonsai 2 files beside llama.cpp and ik_llama.cpp, in alternation.

    python -m benchmarks.bonsai FOLDER --llama PATH --ik PATH

Each PATH is that engine's llama-bench. FOLDER holds 2b-q2_0.gguf, 2b-pq2_0.gguf, 27b-q2_0.gguf and
27b-ptq1_0.gguf. They need no tokenizer. Use an idle machine.
"""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cases import Case, beside_both_peers
from benchmarks.engines import Engine, first_json, first_output, ik_llama
from ggufio import TYPES, GGUFFile
from ggufio.writer import NewTensor, write_gguf
from ternary import LLM
from ternary.evaluation.bench import measure_generation
from ternary.model.config import tensor_shapes

_DEPTH = 8192
_LAUNCH = """
import sys
from ternary import LLM

llm = LLM(sys.argv[1], int(sys.argv[2]))
print(llm.generate([1], max_tokens=1).tokens, flush=True)
if sys.argv[3:]:  # long enough to use every buffer and both checkpoints
    llm.generate(list(range(300)), max_tokens=16)
"""


def narrow_twin(model: Path, path: Path) -> Path:
    """The same sequence state with hardly any weights, which llama-bench fills in a moment and then reuses."""
    with GGUFFile(model) as file:
        metadata = {key: value for key, value in file.metadata.items() if not key.startswith("prism.")}
        types = {key: kind for key, kind in file.value_types.items() if key in metadata}
    metadata |= {"qwen35.embedding_length": 32, "qwen35.feed_forward_length": 32}
    metadata["qwen35.attention.head_count"] = metadata["qwen35.attention.head_count_kv"]
    rng, tensors = np.random.default_rng(0), []
    for name, shape in tensor_shapes(metadata).items():
        values = -rng.uniform(0.1, 1, shape) if name.endswith("ssm_a") else rng.normal(0, shape[-1] ** -0.5, shape)
        tensors.append(NewTensor(name, shape, TYPES["F32"], [values.astype(np.float32).view(np.uint8).ravel()]))
    write_gguf(path, metadata, tensors, value_types=types, overwrite=True)
    return path


def cases(folder: Path, llama_bench: Path, ik_bench: Path, threads: int) -> list[Case]:
    small, for_ik, large, packed = (
        folder / f"{name}.gguf" for name in ("2b-q2_0", "2b-pq2_0", "27b-q2_0", "27b-ptq1_0")
    )
    ours, ik = Engine("ternary", None, threads), ik_llama(ik_bench, threads)
    llama = Engine("llama.cpp", llama_bench, threads)

    def speed(name: str, model: Path, peer: Engine, *size: int) -> Case:
        theirs = functools.partial(peer.rate, model, *size)
        return Case(name, functools.partial(ours.rate, model, *size), {peer.name: theirs})

    @functools.cache
    def deep_model() -> LLM:
        return LLM(small, threads)  # it keeps the context between rounds

    def llama_at_depth() -> float:
        twin = narrow_twin(small, folder / "2b-narrow.gguf")
        sizes = ["-p", 0, "-n", 32, "-d", _DEPTH, "-r", 1]
        return first_json(llama.run("bench", twin, "-m", small, *sizes, "-o", "json"))[1]["avg_ts"]

    def launch(*more: str, **environment: str) -> tuple[float, float]:
        return first_output([sys.executable, "-c", _LAUNCH, packed, threads, *more], environment)

    peaks: list[float] = []

    def first_load() -> float:
        with tempfile.TemporaryDirectory(dir=folder) as empty:
            seconds, peak = launch("and more", TERNARY_CACHE_DIR=empty)
        peaks.append(peak)
        return seconds

    def peak_memory() -> float:
        """Of a first load that was already timed, if one is left."""
        if not peaks:
            first_load()
        return peaks.pop()

    return [
        speed("2B generation, llama.cpp", small, llama, 0, 64),
        speed("2B prompt of 256, llama.cpp", small, llama, 256, 0),
        speed("2B generation, ik_llama.cpp", for_ik, ik, 0, 128),
        speed("2B prompt of 256, ik_llama.cpp", for_ik, ik, 256, 0),
        Case(
            f"2B generation after {_DEPTH} tokens",
            lambda: measure_generation(deep_model().loaded, 32, _DEPTH, 1).tokens_per_second,
            {llama.name: llama_at_depth},
        ),
        speed("27B generation", large, llama, 0, 8),
        speed("27B prompt of 32", large, llama, 32, 0),
        Case("27B first load", first_load, {}, "s"),
        Case(
            "27B peak memory, first load included",
            peak_memory,
            {"the PTQ1_0 file": lambda: packed.stat().st_size / 1e9},
            "GB",
        ),
        Case("27B launch to first token", lambda: launch()[0], {}, "s", warms_up=True),
    ]


if __name__ == "__main__":
    beside_both_peers(__doc__, cases)
