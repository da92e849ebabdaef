"""Time the BitNet shapes beside ik_llama.cpp, and beside another version of ternary if one is given.

    python -m benchmarks.compare FOLDER --ik PATH --vocab LLAMA3.gguf [--text TEXT] [--other PYTHON]

PATH is the peer's llama-bench, and PYTHON the interpreter that has the other version. FOLDER keeps the models (about
20 GB) between runs. Use an idle machine.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.cases import Case, absolute, new_parser, print_table
from benchmarks.engines import IK_TYPES, Engine, ik_llama, output_of
from benchmarks.serving import server_rate

_ADJUSTED = {"repeat_penalty": 1.1, "dry_multiplier": 0.8, "logit_bias": dict.fromkeys(range(20), -1.0)}


class Models:
    """Each file is written when it is first needed."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments

    def synthetic(self, shape: str, type_name: str = "I2_S") -> Path:
        path = self._arguments.folder / f"bitnet-{shape}-{type_name}.gguf"
        if not path.exists():
            vocab = ["--vocab", self._arguments.vocab]
            output_of(sys.executable, "-m", "benchmarks.synthetic", shape, type_name, path, *vocab)
        return path

    def for_ik(self, shape: str, kind: str, head: str) -> Path:
        """ik_llama.cpp cannot run I2_S, so it gets the same weights in a type of its own."""
        path = self._arguments.folder / f"bitnet-{shape}-{kind}-{head}.gguf"
        if not path.exists():
            quantize = self._arguments.ik.with_name("llama-quantize")
            types = ["--token-embedding-type", head, "--output-tensor-type", head]
            output_of(quantize, "--allow-requantize", *types, self.synthetic(shape), path, kind)
        return path


def cases(arguments: argparse.Namespace) -> list[Case]:
    models, ours = Models(arguments), Engine("ternary", None, arguments.threads)
    ik = ik_llama(arguments.ik, arguments.threads)
    other = arguments.other and dataclasses.replace(ours, name="the other version", python=arguments.other)

    def case(name: str, shape: str, measure: Callable[[Engine, Path], float], *heads: str, **settings: object) -> Case:
        """The peer runs once for each type of head, with the type of weights that did best in a first trial."""

        @functools.cache
        def best_file(head: str) -> Path:
            best = min if "unit" in settings else max
            path = best((models.for_ik(shape, kind, head) for kind in IK_TYPES), key=functools.partial(measure, ik))
            print(f"{name}: {ik.name} runs {path.name}", file=sys.stderr)
            return path

        def peer(head: str) -> float:
            return measure(ik, best_file(head))

        others = {ik.name + ("" if head == "f16" else ", Q6_K head"): functools.partial(peer, head) for head in heads}
        others |= {other.name: lambda: measure(other, models.synthetic(shape))} if other else {}
        return Case(name, lambda: measure(ours, models.synthetic(shape)), others, **settings)

    def rate(*size: int) -> Callable[[Engine, Path], float]:
        return lambda engine, model: engine.rate(model, *size)

    def generation(shape: str = "2b", type_name: str = "I2_S", engine: Engine = ours, **options: object) -> float:
        return engine.api_rate(models.synthetic(shape, type_name), 0, 64, **options)

    def peak_memory(engine: Engine, model: Path) -> float:
        return engine.launch(model, "word " * 3900, 128)[1]

    def perplexity(engine: Engine, model: Path) -> float:
        return engine.perplexity_seconds(model, arguments.text)

    plain, many_threads = {"the API": generation}, dataclasses.replace(ours, threads=18)
    return [
        case("2B generation", "2b", rate(0, 128), "f16", "q6_K"),
        case("2B prompt of 16", "2b", rate(16, 0), "f16"),
        case("2B prompt of 512", "2b", rate(512, 0), "f16"),
        case("2B prompt of 3968", "2b", rate(3968, 0), "f16"),
        case("2B generation, 8 sequences", "2b", lambda engine, model: engine.api_rate(model, 0, 32, 8)),
        case("2B launch to first token", "2b", lambda e, model: e.launch(model)[0], unit="s", warms_up=True),
        case("2B first run ever", "2b", lambda engine, model: engine.first_launch(model), unit="s"),
        case("2B peak memory, context of 4096 filled", "2b", peak_memory, "f16", unit="GB"),
        *[case("2B perplexity", "2b", perplexity, "f16", unit="s")] * bool(arguments.text),
        case("8B generation", "8b", rate(0, 32), "f16"),
        case("8B prompt of 512", "8b", rate(512, 0), "f16"),
        Case("2B server, one request", lambda: server_rate(models.synthetic("2b"), ours.threads, 1, 1, 64), plain),
        Case("2B with penalties, bias and DRY", functools.partial(generation, **_ADJUSTED), plain),
        Case("2B with -t 18", functools.partial(generation, engine=many_threads), plain),
        Case("2B as TQ2_0", functools.partial(generation, "2b", "TQ2_0"), {"I2_S": generation}),
        Case("8B as TL2", functools.partial(generation, "8b", "TL2"), {"I2_S": functools.partial(generation, "8b")}),
    ]


def main() -> None:
    parser = new_parser(__doc__, rounds=7)
    for name in ("ik", "vocab", "text", "other"):
        parser.add_argument(f"--{name}", type=absolute, required=name in ("ik", "vocab"))
    arguments = parser.parse_args()
    print_table(cases(arguments), arguments)


if __name__ == "__main__":
    main()
