"""The command line, as a user runs it."""

import contextlib
import errno
import io
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import DEMO, ROOT, TINY_BITNET, looping_prompt
from model_files import random_model, rewritten

from ternary import LLM, Loop, cli
from ternary.cli import terminal

COMMAND = [sys.executable, "-m", "ternary"]
PROMPT = "Once upon a time, there was a girl who"
ENDLESS = ["run", "-m", DEMO, "-c", "100000", "--ignore-eos", "--on-loop", "off"]


def ternary(*arguments, stdin="", python=(), **environment):
    command = [sys.executable, *python, "-m", "ternary", *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, encoding="utf-8", cwd=ROOT, env=os.environ | environment
    )


def as_json(*arguments, **settings):
    result = ternary(*arguments, "--json", **settings)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def in_process(monkeypatch, capsys):
    """Runs a command here, which is quicker and lets a test stand in for the system."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ternary", *map(str, arguments)])
        return cli._exit_code(), *capsys.readouterr()

    return run


def test_run_as_bitnet_cpp_users_type_it(demo):
    result = ternary("run", "-m", DEMO, "-p", PROMPT, "-n", 32, "-temp", 0, "-t", 1800)
    assert result.stdout == PROMPT + demo.generate(PROMPT, max_tokens=32, temperature=0).text + "\n"
    assert "-t 1800 lowered to" in result.stderr
    assert f"({demo.isa}, " in result.stderr.splitlines()[-1]


def test_json_and_sampling_options_match_the_api(demo):
    flags = "-n 20 -s 7 --temp 1.1 --top-k 9 --top-p 0.9 --repeat-penalty 1.2 -l 11-inf -l 13+1.5 -r zzz --logprobs 1"
    output = as_json("run", "-m", DEMO, "-p", PROMPT, *flags.split())
    options = {
        "temperature": 1.1,
        "top_k": 9,
        "top_p": 0.9,
        "repeat_penalty": 1.2,
        "logit_bias": {11: -np.inf, 13: 1.5},
    }
    expected = demo.generate(PROMPT, max_tokens=20, seed=7, **options)
    for field in ("text", "tokens", "prompt_tokens", "finish_reason"):
        assert output[field] == getattr(expected, field)
    assert [entry["token"] for entry in output["logprobs"]] == expected.tokens
    assert set(output["timings"]) == {"load_seconds", "prompt_tokens_per_second", "tokens_per_second"}


def test_a_loop_is_quoted_with_the_way_out():
    prompt = looping_prompt(LLM(TINY_BITNET))
    result = ternary("run", "-m", TINY_BITNET, "-p", prompt, "-n", 600, "-temp", 0, "--ignore-eos", "--json")
    assert json.loads(result.stdout)["finish_reason"] == "loop"
    assert 'repetition loop: "' in result.stderr and "--on-loop escape" in result.stderr


@pytest.mark.parametrize(
    ("cycle", "quote"),
    [
        ("ful. She was so beauti", "She was so beautiful."),
        ("en brown and gold", "brown and golden"),
        (" a walk\n1. Go for", "1. Go for a walk"),
        ("好。天气很", "天气很好。"),
        ("ha", "ha"),
    ],
)
def test_a_quote_starts_where_a_sentence_or_word_does(demo, capsys, cycle, quote):
    tokens = demo.loaded.tokenizer.encode_continuation(cycle)
    result = SimpleNamespace(tokens=tokens * 2, loop=Loop(0, len(tokens), 4), finish_reason="loop")
    terminal.report_loop(demo, result, {"on_loop": "stop"})
    assert f'loop: "{quote}";' in capsys.readouterr().err


def test_a_prompt_file_as_windows_saves_it(demo, tmp_path):
    path = tmp_path / "pröm pt.txt"
    path.write_bytes("\ufeffWasser\r\nC:\\new 水\r\n".encode())
    assert as_json("run", "-m", DEMO, "-f", path, "-n", 0)["prompt_tokens"] == demo.tokenize("Wasser\nC:\\new 水")
    assert as_json("tokenize", "-m", DEMO, "-e", "-p", r"a\nb") == demo.tokenize("a\nb")
    path.write_text("Wasser", encoding="utf-16")
    assert "save it as UTF-8" in ternary("run", "-m", DEMO, "-f", path).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "-m", "absent.gguf"], "absent.gguf"),
        (["run", "-m", "tests"], "folder"),
        (["run", "-m", DEMO, "-f", "absent.txt"], "absent.txt"),
        (["run", "-m", DEMO, "-c", 4, "-p", PROMPT], "context of 4"),
        (["run", "-m", DEMO, "--top-p", 2], "top_p"),
        (["run", "-m", DEMO, "-mli"], "-mli"),
        (["chat", "-m", TINY_BITNET], "chat-template"),
        (["perplexity", "-m", DEMO, "-f", ".gitignore"], "needs 512"),
        (["serve", "-m", DEMO, "--host", "0.0.0.0"], "--api-key|extra"),
    ],
)
def test_errors_are_one_line(arguments, cause):
    result = ternary(*arguments)
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("compiling"))
    assert result.returncode and not result.stdout and any(word in line for word in cause.split("|"))


def test_help_and_a_second_run_do_not_import_numba():
    assert "numpy" not in ternary("run", "--help", python=["-X", "importtime"]).stderr
    first, second = (ternary("run", "-m", DEMO, "-n", 2, python=["-X", "importtime"]) for _ in range(2))
    assert first.returncode == 0
    assert "numba" not in second.stderr and "compiling" not in second.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and pipes")
@pytest.mark.parametrize(("how", "code"), [("interrupt", 130), ("close", 0)])
def test_ctrl_c_and_a_closed_pipe_end_cleanly(how, code):
    def default_interrupt():  # a test run in the background inherits an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *ENDLESS], cwd=ROOT, preexec_fn=default_interrupt, **pipes) as process:
        process.stdout.read(10)
        process.send_signal(signal.SIGINT) if how == "interrupt" else process.stdout.close()
        assert process.wait(60) == code
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("state", ["closed pipe", "full pipe", "full disk"])
def test_a_long_prompt_needs_no_stderr(demo, state):
    reader, writer = os.pipe()
    with open(reader, "rb") as reading, open(writer, "wb") as pipe, open("/dev/full", "wb") as disk:
        os.set_blocking(writer, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(writer, bytes(4096))
        os.set_blocking(writer, True)
        if state == "closed pipe":
            reading.close()
        command = [*COMMAND, "run", "-m", DEMO, "-p", PROMPT * 40, "-n", "3", "--temp", "0", "--json"]
        stderr = disk if state == "full disk" else pipe
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=stderr, timeout=120)
    assert done.returncode == 0
    assert json.loads(done.stdout)["text"] == demo.generate(PROMPT * 40, max_tokens=3, temperature=0).text


@pytest.mark.parametrize("arguments", [["run", "-m", DEMO, "-n", 2], ["run", "--help"]])
def test_a_closed_pipe_as_windows_reports_it(in_process, monkeypatch, arguments):
    class Closed(io.TextIOWrapper):
        def flush(self):
            if sys.stdout is self:
                raise OSError(errno.EINVAL, "Invalid argument")

    reader, writer = os.pipe()
    with open(reader, "rb"), Closed(open(writer, "wb")) as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        code, _, errors = in_process(*arguments)
    assert (code, errors) == (0, "")


def test_escape_codes_reach_a_pipe_but_not_a_terminal(demo, in_process, monkeypatch):
    (escape,) = demo.tokenize("\x1b", add_bos=False)
    arguments = ["run", "-m", DEMO, "-p", "a\x9b\tb\r\n", "-n", 2, "-l", f"{escape}+1000"]
    assert in_process(*arguments)[1] == "a\x9b\tb\r\n\x1b\x1b\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert in_process(*arguments)[1] == "a\\x9b\tb\n\\x1b\\x1b\n"
    assert "\\x1b[2J.gguf" in in_process("run", "-m", "\x1b[2J.gguf")[2]


def test_running_out_of_memory_is_one_line(in_process, monkeypatch):
    monkeypatch.setattr("ternary.model.head.Head.expect", lambda *_: np.empty(1 << 60, np.uint8))
    code, _, errors = in_process("run", "-m", DEMO)
    assert code == 1 and errors.startswith("error: there is not enough memory") and errors.count("\n") == 1


def test_repeated_options_drop_nothing(demo, in_process, tmp_path, monkeypatch):
    monkeypatch.setattr("ternary.cli.bench.read_bandwidth", lambda model: 1.0)
    flags = ["-m", DEMO, "-m", TINY_BITNET, "-t", 1, "-p", 0, "-n", 2, "-n", 3, "-r", 1, "--json"]
    rows = json.loads(in_process("bench", *flags)[1])
    expected = [(str(model), test) for model in (DEMO, TINY_BITNET) for test in ("tg2", "tg3")]
    assert [(row["model"], row["test"]) for row in rows] == expected
    for name in "ab":
        (tmp_path / name).write_text(name)
    vectors = in_process("embed", "-m", DEMO, "-f", tmp_path / "a", "-f", tmp_path / "b", "--json")[1]
    assert json.loads(vectors) == demo.embed(["a", "b"]).tolist()
    assert in_process("run", "-m", DEMO, "-p", "a", "--prompt", "b") == (
        2,
        "",
        "error: -p was given 2 times, but takes one value\n",
    )
    assert "the last one counts" in in_process("run", "-m", DEMO, "-n", 5, "-n", 0)[2]


def test_the_files_sampling_defaults_are_used_and_named(demo, in_process, tmp_path):
    path = rewritten(DEMO, tmp_path / "m.gguf", {"general.sampling.temp": 0.0, "general.sampling.top_k": 7})
    _, output, notes = in_process("run", "-m", path, "-p", PROMPT, "-n", 9, "--top-k", 3)
    assert output == PROMPT + demo.generate(PROMPT, max_tokens=9, temperature=0).text + "\n"
    assert "sampling defaults from the file: temperature 0\n" in notes


def test_perplexity_and_embed_match_the_api(demo):
    output = as_json("perplexity", "-m", DEMO, "-f", "pyproject.toml", "-c", 64, "--chunks", 2, "--against", DEMO)
    assert output["perplexity"] == demo.perplexity((ROOT / "pyproject.toml").read_text("utf-8"), 64, 2).perplexity
    assert (output["against"]["kl_divergence"], output["against"]["top_agreement"]) == (0, 1)
    assert as_json("embed", "-m", DEMO, "-f", "-", stdin="one\ntwo\n") == demo.embed(["one", "two"]).tolist()


def test_bench_takes_a_file_without_a_tokenizer(tmp_path):
    rows = as_json("bench", "-m", random_model(tmp_path / "m.gguf"), "-p", 32, "-n", 4, "-d", "0,20", "-r", 2)
    assert [(row["test"], row["depth"]) for row in rows] == [("pp32", 0), ("tg4", 0), ("pp32", 20), ("tg4", 20)]
    assert all(row["tokens_per_second"] > 0 for row in rows)


def test_convert_then_inspect(tmp_path):
    arguments = ["convert", DEMO, "-o", tmp_path / "out.gguf", "--type", "tq1_0"]
    assert ternary(*arguments).returncode == 0
    assert "--force" in ternary(*arguments).stderr
    report = as_json("inspect", tmp_path / "out.gguf")
    assert (report["can_run"], report["types"]["TQ1_0"]["tensors"]) == (True, 56)
    assert len(as_json("inspect", DEMO)["repairs"]) == 3


def test_tokenize_takes_a_vocabulary_alone(shared):
    assert as_json("tokenize", "-m", shared / "vocabs" / "ggml-vocab-gpt-2.gguf", "-p", "Hello world") == [15496, 995]
