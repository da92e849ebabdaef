"""Time ternary beside its peers, in alternation, and write the median ratios.

    python -m benchmarks.compare FOLDER --ik PATH --bitnet PATH --llama PATH --vocab LLAMA3.gguf --text TEXT

Each PATH is that engine's llama-bench. FOLDER keeps the models (about 25 GB) between runs. Use an idle machine.
"""

import argparse
import dataclasses
import json
import re
import sys
from pathlib import Path

from benchmarks.cases import TABLE_HEADER, Case, measure, table_row
from benchmarks.engines import Engine, output_of
from benchmarks.serving import api_rate, server_rate


class Models:
    """Each file is written when it is first needed."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments

    def synthetic(self, shape: str, type_name: str, *flags: str) -> Path:
        path = (
            self._arguments.folder.absolute() / f"{'-'.join([shape, type_name, *(f.strip('-') for f in flags)])}.gguf"
        )
        if not path.exists():
            vocab = ["--vocab", self._arguments.vocab]
            output_of(sys.executable, "-m", "benchmarks.synthetic", shape, type_name, path, *vocab, *flags)
        return path

    def relabelled(self, type_name: str, *flags: str) -> Path:
        """llama.cpp and bitnet.cpp build 3947 lack the 2B's own architecture; `bitnet` has the same shapes."""
        return self.synthetic("2b", type_name, "--architecture", "bitnet", *flags)

    def for_ik(self, shape: str, head: str = "f16") -> Path:
        """ik_llama.cpp cannot run I2_S, so it gets the same weights in its fastest type."""
        source = self.synthetic(shape, "I2_S")
        path = source.with_name(f"{shape}-IQ2_BN_R4-{head}.gguf")
        if not path.exists():
            types = ["--token-embedding-type", head, "--output-tensor-type", head]
            output_of(
                self._arguments.ik.with_name("llama-quantize"), "--allow-requantize", *types, source, path, "iq2_bn_r4"
            )
        return path

    def smol(self, type_name: str) -> Path:
        path = self._arguments.folder.absolute() / f"smol-{type_name}.gguf"
        if not path.exists():
            source = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
            output_of(sys.executable, "-m", "ternary", "convert", source, "-o", path, "--type", type_name)
        return path


def cases(arguments: argparse.Namespace) -> list[Case]:
    threads, models = arguments.threads, Models(arguments)
    ours, ik = Engine("ternary", None, threads), Engine("ik_llama.cpp", arguments.ik, threads)
    bitnet, llama = Engine("bitnet.cpp", arguments.bitnet, threads), Engine("llama.cpp", arguments.llama, threads)
    avx2 = dataclasses.replace(ours, environment={"TERNARY_ISA": "avx2"})
    small, large, twin = models.synthetic("2b", "I2_S"), models.synthetic("8b", "I2_S"), models.synthetic("8b", "TL2")
    small_ik, large_ik = models.for_ik("2b"), models.for_ik("8b")
    tg, pp, long_prompt = (0, 128), (512, 0), "word " * 3900

    def speed(name: str, target: float, size: tuple[int, ...], *runs: tuple[Engine, Path]) -> Case:
        first, *others = (lambda engine=engine, model=model: engine.rate(model, *size) for engine, model in runs)
        labels = [e.name if e.bench else f"ternary, {model.stem}, -t {e.threads}" for e, model in runs[1:]]
        return Case(name, first, dict(zip(labels, others, strict=True)), target)

    peers = [(ik, small_ik), (bitnet, models.relabelled("I2_S")), (llama, models.relabelled("TQ2_0"))]
    found = [
        speed("2B generation", 2.0, tg, (ours, small), *peers),
        speed("2B generation, peer with a Q6_K head", 1.25, tg, (ours, small), (ik, models.for_ik("2b", "q6_K"))),
        speed("2B generation after 2048 tokens", 1.8, (*tg, 2048), (ours, small), (ik, small_ik)),
        speed("2B prompt of 512", 1.5, pp, (ours, small), (ik, small_ik)),
        speed("2B prompt of 16", 1.25, (16, 0, 0, 20), (ours, small), (ik, small_ik)),
        speed("2B prompt of 2048", 1.25, (2048, 0), (ours, small), (ik, small_ik)),
        speed("8B generation", 1.5, tg, (ours, large), (ik, large_ik)),
        speed("8B prompt of 512", 1.2, pp, (ours, large), (ik, large_ik)),
        speed("2B generation, AVX2 only", 1.8, tg, (avx2, small), (bitnet, models.relabelled("I2_S"))),
        speed("2B prompt of 512, AVX2 only", 2.5, pp, (avx2, small), (bitnet, models.relabelled("I2_S"))),
        speed("-t 18", 0.95, tg, (dataclasses.replace(ours, threads=18), small), (ours, small)),
        Case("Launch to first token", lambda: ours.launch(small)[0], {ik.name: lambda: ik.launch(small_ik)[0]}, 3, "s"),
        Case("The first run ever", lambda: ours.first_launch(small), {"the limit": lambda: 30}, 1, "s"),
        Case(
            "Peak memory, context of 4096 filled",
            lambda: ours.launch(small, long_prompt, 128)[1],
            {ik.name: lambda: ik.launch(small_ik, long_prompt, 128)[1]},
            0.8,
            "GB",
        ),
        speed("8B tl2 generation", 0.95, (0, 64), (ours, twin), (ours, large)),
        Case("8B tl2 launch", lambda: ours.launch(twin)[0], {"i2_s": lambda: ours.launch(large)[0]}, 1.5, "s"),
        Case("8B tl2 first run", lambda: ours.first_launch(twin), {"i2_s": lambda: ours.first_launch(large)}, 1.5, "s"),
        Case(
            "2B perplexity",
            lambda: ours.perplexity_seconds(small, arguments.text),
            {ik.name: lambda: ik.perplexity_seconds(small_ik, arguments.text)},
            round(1 / 1.3, 3),
            "s",
        ),
        Case(
            "2B server, 8 requests",
            lambda: server_rate(small, threads, 8, 16, 128),
            {ik.name: lambda: ik.batched_rate(small_ik, 8, 16, 128)},
            1.5,
        ),
    ]
    api = {"the API": lambda: api_rate(small, threads, 256)}
    found.append(Case("2B server, 1 request", lambda: server_rate(small, threads, 1, 11, 256), api, 0.95))
    adjusted = {"repeat_penalty": 1.1, "dry_multiplier": 0.8, "logit_bias": dict.fromkeys(range(20), -1.0)}
    found.append(Case("2B with penalties, bias and DRY", lambda: api_rate(small, threads, 256, **adjusted), api, 0.95))
    for kind, size in (("generation", tg), ("prompt", pp)):
        for name in ("TQ1_0", "TQ2_0"):
            found.append(speed(f"2B {name} {kind}", 0.9, size, (ours, models.synthetic("2b", name)), (ours, small)))
        for name in ("TQ2_0", "Q2_0", "Q1_0"):
            model, target = models.relabelled(name, "--block-scales"), 1.5 if size is tg else 2.0
            short = (0, 64) if size is tg else (256, 0)
            found.append(speed(f"2B {name} with block scales, {kind}", target, short, (ours, model), (llama, model)))
        for name in ("q8_0", "q4_0"):
            runs = [(ours, models.smol(name)), (llama, models.smol(name)), (ours, models.smol("f16"))]
            found.append(speed(f"SmolLM2 {name.upper()} {kind}", 1.0, (*size, 0, 3), *runs))
    return [
        case._replace(
            warms_up=case.unit != "tokens/s" and "first run" not in case.name,
            # These compare ternary with itself, to within less than one run's noise.
            more_rounds=3 if case.unit == "tokens/s" and case.target < 1 and "8B" not in case.name else 1,
        )
        for case in found
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    for name in ("ik", "bitnet", "llama", "vocab", "text"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression for the cases to run")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    chosen, results = [case for case in cases(arguments) if re.search(arguments.only, case.name)], []
    print(TABLE_HEADER)
    for case in chosen:
        results.append(measure(case, arguments.rounds))
        print(table_row(results[-1]), flush=True)
        (arguments.folder / "results.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
