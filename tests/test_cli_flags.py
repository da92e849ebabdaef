"""Command lines from the READMEs and scripts of bitnet.cpp and llama.cpp, with the program's name changed."""

import csv
import io
import json
import shlex

import click
import pytest
from command_line import ternary
from conftest import DEMO, ROOT
from hypothesis import given
from hypothesis import strategies as st

from ternary import cli
from ternary.cli import bench
from ternary.evaluation.bench import Measurement

WORKING = r"""
run -m MODEL -p "You are a helpful assistant" -cnv
run -m MODEL -n 128 -t 2 -p "Microsoft Corporation is" -ngl 0 -c 2048 --temp 0.8
completion -m MODEL -no-cnv --prompt "Once upon a time"
run -m MODEL --jinja --single-turn -sys "You are a helpful assistant" -p "Hello"
run -no-cnv --model MODEL -ngl 99 -c 1024 -s 1234 -n 64 --ignore-eos -p "I believe the meaning of life is"
run -m MODEL -no-cnv -p "Step 1:\n" -n 200 -e -ngl 99 -s 0 -c 4096 -mg 0 -sm none --no-mmap
run -m MODEL --chat-template chatml
run -m MODEL -cnv -i --chat-template llama3 --color -fa --mlock --no-warmup -tb 4 -ub 512 -b 1 --n_predict 8
cli -m MODEL -ngl 100 -c 16384 -t 10 -n -2
chat -m MODEL -sm tensor -ctk f16 -ctv f16
perplexity --model MODEL -f README.md -ngl 99 -c 64 -b 512 --chunks 2
embedding -m MODEL --pooling mean --log-disable -p "Hello World!"
embed --model MODEL -p "I believe the meaning of life is" -ngl 99 -c 0 --no-op-offload
tokenize -m MODEL -f README.md --ids --no-escape
bench -m MODEL -n 128 -ngl 0 -b 1 -t 2 -p 512 -r 5
bench -m MODEL --n-token 200 --n-prompt 256 --threads 4
bench -m MODEL -fa 1 -ub 2048 -mmp 0 -n 0 -p 1024 -b 128,256,512,1024 -ngl 10,20,30 -d 0,512 -o md
"""
SERVING = """
serve -m MODEL -c 2048 -t 2 -n 4096 -ngl 0 --temp 0.8 --host 127.0.0.1 --port 8080 -cb
serve --host localhost --port 9931 --model MODEL --cont-batching --metrics --parallel 8 --batch-size 512 -ngl 33
serve --jinja -fa -hf owner/repo-GGUF:Q4_K_M
serve -m MODEL -md draft.gguf --spec-type draft-dflash -fa on --jinja
"""


@pytest.fixture
def instant_bench(monkeypatch):
    for name, kind in (("measure_prompt", "pp"), ("measure_generation", "tg")):

        def measure(_model, tokens, depth, _repetitions, kind=kind):
            return Measurement(f"{kind}{tokens}", depth, 12.5, 0.25, 2.0 if kind == "tg" else None)

        monkeypatch.setattr(f"ternary.cli.bench.{name}", measure)
    monkeypatch.setattr("ternary.cli.bench.read_bandwidth", lambda model: 4.0)


def words(line):
    return [{"MODEL": str(DEMO), "README.md": str(ROOT / "README.md")}.get(word, word) for word in shlex.split(line)]


def parsed(name, *arguments):
    return cli.ternary.commands[name].make_context(name, list(arguments)).params


@pytest.mark.parametrize("line", WORKING.strip().splitlines())
def test_their_commands_work(line, instant_bench):
    briefly = ["-n", 4, "--ignore-eos"] if line.split()[0] in ("run", "completion", "chat", "cli") else []
    done = ternary(*words(line), *briefly, stdin="Hello\n")
    assert done.code == 0 and done.out.strip(), done.err


@pytest.mark.parametrize("line", SERVING.strip().splitlines())
def test_their_server_commands_are_understood(line):
    values = parsed(*words(line))
    assert values["model"] == str(DEMO) or values["hf_repo"] == "owner/repo-GGUF:Q4_K_M"


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ('run -r "User:" --in-prefix " "', "--in-prefix"),
        ("run -i", "-i"),
        ("run --lora adapter.gguf", "--lora"),
        ("run --mirostat 2", "--mirostat 2"),
        ("run -ctk q8_0", "-ctk q8_0"),
        ("run --rope_freq_base=1000", "--rope-freq-base 1000"),
        ("run -ngl -p Hello", "-ngl"),
        ("run -b", "-b needs a value"),
        ("chat --no-jinja", "--no-jinja"),
        ("chat -mli", "-mli"),
        ("chat --mmproj v.gguf --image cat.png", "--image"),
        ("chat --reasoning-format none", "--reasoning-format none"),
        ("chat --chat-template gemma", "'gemma'"),
        ("perplexity -f README.md --hellaswag", "--hellaswag"),
        ("embed -p a --embd-normalize 1", "--embd-normalize"),
        ("bench -pg 512,128", "-pg"),
        ("bench -o sql", "'sql'"),
        ("bench -p 1-8*1", "1-8*1"),
        ("bench -p 8-1", "8-1"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(line, name):
    command, *arguments = words(line)
    done = ternary(command, "-m", DEMO, *arguments)
    assert done.code and not done.out and name in done.err


HARMLESS = ["-ngl 99", "--n_gpu_layers=-1", "-fa", "-fa on", "--color", "--mlock", "-b 1", "--mirostat 0", "-cb"]
OWN = [["-p", "-fa"], ["--top_k", "7"], ["-r", "--top_p"], ["--min_p=0.5"], ["-sys", "a=b_c"], ["-n", "-1"]]


@given(st.lists(st.sampled_from(HARMLESS)).flatmap(lambda flags: st.permutations([*map(str.split, flags), *OWN])))
def test_harmless_flags_change_nothing_wherever_they_stand(groups):
    plain = ["-p", "-fa", "--top-k", "7", "-r", "--top_p", "--min-p", "0.5", "-sys", "a=b_c", "-n", "-1"]
    values = parsed("run", *(word for group in groups for word in group))
    assert values == parsed("run", *plain)
    assert (values["prompt"], values["stop"], values["system_prompt"]) == ("-fa", ("--top_p",), "a=b_c")


def test_harmless_flags_stay_out_of_the_help():
    for name, command in cli.ternary.commands.items():
        text = command.get_help(click.Context(command, info_name=name))
        assert "--mlock" not in text and text.count("-ngl") == 1


def test_with_no_model_the_error_gives_a_command_that_works(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    command = ternary("run", "-p", "Water", "-n", 2).err.partition("for example: ternary ")[2]
    assert ternary(*command.split()).out.startswith("Water")
    monkeypatch.chdir(tmp_path)
    assert ternary("chat").err.endswith(": ternary chat -hf microsoft/bitnet-b1.58-2B-4T-gguf\n")
    assert "a command comes before -m" in ternary("-m", DEMO).err


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("chat -m owner/repo -st -hft secret", "chat -m hf:owner/repo -st -hft ..."),
        ("inspect owner/repo:Q2_0", "inspect hf:owner/repo:Q2_0"),
        ("convert owner/repo -o m.gguf --type f16", "convert hf:owner/repo -o m.gguf --type f16"),
        ("run --model=https://huggingface.co/o/r/blob/v2/m.gguf?download=true", "run --model hf:o/r@v2/m.gguf"),
        ("run -m folder/absent.gguf", None),
        ("run -m here/absent", None),
    ],
)
def test_a_repository_without_its_prefix_gets_the_command(line, meant, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "")
    (tmp_path / "here").mkdir()
    done = ternary(*line.split())
    assert done.code == 1 and (done.err.endswith(f"run: ternary {meant}\n") if meant else "hf:" not in done.err)


def test_bench_writes_llama_benchs_formats(instant_bench):
    arguments = ["bench", "-m", DEMO, "-t", "1,1", "-p", 8, "-n", 4, "-b", 1]
    done = ternary(*arguments, "-o", "csv")
    rows = [
        (r["n_prompt"], r["n_gen"], r["avg_ts"], r["model_filename"]) for r in csv.DictReader(io.StringIO(done.out))
    ]
    assert rows == [("8", "0", "12.5", str(DEMO)), ("0", "4", "12.5", str(DEMO))] * 2
    assert "no effect here: -b" in done.err
    lines = ternary(*arguments, "-o", "jsonl").out.splitlines()
    assert [json.loads(line) for line in lines] == ternary(*arguments, "-o", "json").json()
    assert "12.50 ± 0.25" in ternary(*arguments).out  # which bitnet.cpp's scripts look for


def test_bench_takes_ranges():
    assert [bench._range(text) for text in ("3", "1-3", "0-9+4", "1-8*2")] == [[3], [1, 2, 3], [0, 4, 8], [1, 2, 4, 8]]


def test_embed_takes_a_prefix_and_llama_embeddings_flags(demo):
    expected = demo.embed(["query: a", "query: b"]).tolist()
    assert ternary("embed", "-m", DEMO, "--prefix", "query: ", "--json", stdin="a\nb\n").json() == expected
    flags = [
        "--embd-separator",
        "<#sep#>",
        "--embd-normalize",
        -1,
        "--embd-output-format",
        "array",
        "--pooling",
        "last",
    ]
    vectors = ternary("embed", "-m", DEMO, "-p", "a<#sep#>b", *flags).json()
    assert vectors == demo.embed(["a", "b"], "last", False).tolist()
