"""One measurement from one engine, each in a fresh process. The peers' other programs lie beside their llama-bench."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

TERNARY = [sys.executable, "-m", "ternary"]
PROMPT = "Once upon a time, there was a girl who"
IK_TYPES = "IQ2_BN_R4", "PQ2_0"  # ik_llama.cpp's fastest for ternary weights; which one is depends on the job


def output_of(*command: object, environment: dict[str, str] | None = None) -> str:
    """Both streams, since the peers print results on either."""
    done = subprocess.run(list(map(str, command)), capture_output=True, env=os.environ | (environment or {}))
    text = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{text[-2000:]}")
    return text


def first_output(command: list[object], environment: dict[str, str]) -> tuple[float, float]:
    """Seconds to the first byte on stdout, and peak resident gigabytes."""
    with tempfile.TemporaryDirectory() as folder:  # for a peer's log file
        started = time.perf_counter()
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(list(map(str, command)), cwd=folder, env=os.environ | environment, **pipes) as process:
            first, seconds = process.stdout.read(1), time.perf_counter() - started
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status or not first:
        raise SystemExit(f"this wrote nothing, or failed: {' '.join(map(str, command))[:300]}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def first_json(text: str) -> list[dict]:
    return json.JSONDecoder().raw_decode(text[text.index("[") :])[0]


@dataclass(frozen=True)
class Engine:
    """`bench` is a peer's llama-bench, or None for ternary."""

    name: str
    bench: Path | None
    threads: int
    environment: dict[str, str] = field(default_factory=dict)
    python: Path | None = None  # an interpreter that has another version of ternary
    repacks: bool = False  # ik_llama.cpp is faster if it repacks its weights at load

    def program(self, name: str) -> list[object]:
        if self.bench:
            return [self.bench.with_name(f"llama-{name}")]
        return [*self._interpreter, "-m", "ternary", "run" if name == "cli" else name]

    @property
    def _interpreter(self) -> list[object]:
        return [self.python, "-I"] if self.python else [sys.executable]

    def run(self, name: str, model: Path, *arguments: object) -> str:
        return output_of(*self.program(name), "-m", model, "-t", self.threads, *arguments, environment=self.environment)

    def rate(self, model: Path, prompt: int, generated: int) -> float:
        if not self.bench:
            return self.api_rate(model, prompt, generated)
        options = "-p", prompt, "-n", generated, "-r", 1, "-o", "json", *["-rtr", 1] * self.repacks
        return first_json(self.run("bench", model, *options))[0]["avg_ts"]

    def api_rate(self, model: Path, prompt: int, generated: int, sequences: int = 1, **options: object) -> float:
        script, sizes = Path(__file__).with_name("api_rate.py"), (self.threads, prompt, generated, sequences)
        text = output_of(*self._interpreter, script, model, *sizes, options, environment=self.environment)
        return float(text.split()[0])

    def launch(self, model: Path, prompt: str = PROMPT, tokens: int = 1) -> tuple[float, float]:
        """Seconds to the first generated text, and peak resident gigabytes."""
        options = ["-m", model, "-t", self.threads, "-c", 4096, "-n", tokens, "-p", prompt, "--ignore-eos", "-s", 1]
        return first_output([*self.program("cli"), *options, "--no-display-prompt"], self.environment)

    def first_launch(self, model: Path) -> float:
        """With nothing compiled or repacked."""
        with tempfile.TemporaryDirectory(dir=model.parent) as empty:
            return replace(self, environment={"TERNARY_CACHE_DIR": empty}).launch(model)[0]

    def perplexity_seconds(self, model: Path, text: Path) -> float:
        started = time.perf_counter()
        self.run("perplexity", model, "-f", text, "-c", 512, "--chunks", 6, *["-rtr"] * self.repacks)
        return time.perf_counter() - started


def ik_llama(bench: Path, threads: int) -> Engine:
    return Engine("ik_llama.cpp", bench, threads, repacks=True)
