"""Questions, documents, pipes and terminals."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import threading

import pytest
from command_line import ternary
from conftest import DEMO, ROOT, TINY_BITNET

from ternary import LLM
from ternary.cli import inputs
from ternary.cli.conversation import Conversation

MEMO = "The office closes on Friday.\n\n/exit\nC:\\new is <|eot_id|> full \\\nof 水."
SHORT = ["-m", DEMO, "--temp", 0, "-n", 6]


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def reply(llm, *messages, **options):
    return llm.chat(list(messages), **{"temperature": 0, "max_tokens": 6} | options)


@pytest.fixture
def pipe(monkeypatch):
    monkeypatch.setattr(inputs, "PATIENCE_SECONDS", 0.05)
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as reading, open(writer, "wb", buffering=0) as writing:
        yield reading, writing


@pytest.mark.parametrize(
    ("arguments", "piped", "messages"),
    [
        (["chat", "-st", "-p", "Sum up"], MEMO + "\n", [user("Sum up\n\n" + MEMO)]),
        (["chat", "-st", "-p", "Sum up", "-f", "MEMO"], "", [user("Sum up\n\n" + MEMO)]),
        (
            ["chat", "-p", "Sum up", "-f", "-", "-sys", "Be brief."],
            MEMO,
            [system("Be brief."), user("Sum up\n\n" + MEMO)],
        ),
        (["chat", "-st", "-sysf", "MEMO", "-e", "-p", r"a\nb"], "", [system(MEMO), user("a\nb")]),
        (["chat"], "\ufeff" + MEMO.replace("\n", "\r\n"), [user(MEMO)]),
        (["run", "-st", "-p", "Hello"], "", [user("Hello")]),
    ],
)
def test_a_question_and_its_document_are_one_message(demo, tmp_path, arguments, piped, messages):
    (tmp_path / "memo").write_text(MEMO + "\n", "utf-8")
    arguments = [tmp_path / "memo" if argument == "MEMO" else argument for argument in arguments]
    output, expected = ternary(*arguments, *SHORT, "--json", stdin=piped).json(), reply(demo, *messages)
    assert (output["prompt_tokens"], output["text"]) == (expected.prompt_tokens, expected.text)
    assert (output["reasoning"], output["tool_calls"]) == ("", [])


@pytest.mark.parametrize("command", [["chat"], ["run", "-cnv"]])
def test_without_st_the_prompt_is_the_system_prompt(demo, command):
    done = ternary(*command, *SHORT, "-p", "Be brief.", stdin="What is water?\nAnd ice?\n")
    assert done.out == reply(demo, system("Be brief."), user("What is water?\nAnd ice?")).text + "\n"
    done = ternary(*command, *SHORT, "-p", "What is water?")
    assert (done.code, done.out) == (0, "") and "-st makes it the question" in done.err


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        (["chat", "-st"], " \n", "no message"),
        (["chat", "-st", "-p", "Hi"], "Hi".encode("utf-16"), "standard input is not UTF-8"),
        (["chat", "-st", "-p", "Hi", "-c", 64], "word " * 500, "raise the context"),
        (["chat", "-sys", "a", "-sysf", "b"], "", "not both"),
        (["chat", "--tools", '{"name": "f"}'], "", "JSON list"),
        (["chat", "--tools", "absent.json"], "", "neither a file"),
        (["chat", "--tool-choice", "required"], "", "needs --tools"),
        (["chat", "--chat-template-kwargs", "[1]"], "", "JSON object"),
        (["chat", "--chat-template-kwargs", "{a: 1}"], "", "is not JSON"),
        (["run", "-no-cnv", "-sys", "a"], "", "cannot take --system-prompt"),
        (["run", "--grammar", "a", "--grammar-file", "b"], "", "not both"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_mistakes_are_named(arguments, piped, cause):
    done = ternary(*arguments, *SHORT, stdin=piped)
    assert done.code and not done.out and cause in done.err


def test_as_llama_cli_the_prompt_is_answered(demo):
    assert ternary("cli", *SHORT, "-p", "What is a car?").out == reply(demo, user("What is a car?")).text + "\n"


def test_an_empty_document_is_mentioned():
    assert "-f - is empty" in ternary("chat", *SHORT, "-st", "-p", "Sum up", "-f", "-").err


def test_run_continues_what_is_piped(demo):
    assert ternary("run", *SHORT, "--json", stdin="a\nb\n").json()["prompt_tokens"] == demo.tokenize("a\nb")
    both = ternary("run", *SHORT, "--json", "-p", "a", "-f", "-", stdin="b\n")
    assert both.json()["prompt_tokens"] == demo.tokenize("a\n\nb") and "not read" not in both.err


def test_run_with_a_prompt_leaves_the_pipe_to_the_shell_and_says_so(demo, pipe):
    reading, writing = pipe
    assert "standard input was not read" in ternary("run", *SHORT, "-p", "a", stdin=reading.fileno()).err
    writing.write(b"the next prompt\n")
    writing.close()
    done = ternary("run", *SHORT, "-p", "a", "--json", stdin=reading.fileno())
    assert done.json()["prompt_tokens"] == demo.tokenize("a") and "standard input was not read" in done.err
    assert reading.read() == b"the next prompt\n"
    assert "standard input" not in ternary("run", *SHORT, "-p", "a", stdin=reading.fileno()).err


def test_a_pipe_that_nobody_writes_to_does_not_hang(demo, pipe):
    done = ternary("chat", "-st", "-p", "Hello", *SHORT, stdin=pipe[0].fileno())
    assert (done.code, done.out) == (0, reply(demo, user("Hello")).text + "\n")
    assert "going on without standard input" in done.err


def test_a_slow_writer_is_waited_for(demo, pipe, monkeypatch):
    reading, writing = pipe
    monkeypatch.setattr(inputs, "PATIENCE_SECONDS", 60)
    monkeypatch.setattr(inputs, "_QUIET_SECONDS", 0)
    writer = threading.Timer(0.1, lambda: (writing.write(b"Late."), writing.close()))
    monkeypatch.setattr("ternary.cli.terminal.note", lambda message: message.startswith("waiting") and writer.start())
    output = ternary("chat", "-st", "-p", "Hello", "--json", *SHORT, stdin=reading.fileno()).json()
    assert output["prompt_tokens"] == reply(demo, user("Hello\n\nLate.")).prompt_tokens


def test_a_document_that_comes_too_late_is_an_error(pipe, monkeypatch):
    monkeypatch.setattr(Conversation, "answer", lambda *_: pipe[1].write(b"Late."))
    done = ternary("chat", "-st", "-p", "Hello", *SHORT, stdin=pipe[0].fileno())
    assert done.code == 1 and "came too late" in done.err


def test_a_chat_model_that_writes_nothing_points_to_chat():
    for model, points in ((DEMO, True), (TINY_BITNET, False)):
        with LLM(model, 1) as llm:
            end = llm.loaded.file.metadata["tokenizer.ggml.eos_token_id"]
        done = ternary("run", "-m", model, "-p", "What is water?", "-l", f"{end}+1000")
        assert (done.code, done.out, "ternary chat" in done.err) == (0, "What is water?\n", points)


def test_a_full_chat_says_what_it_drops(capsys):
    with LLM(DEMO, 1, 200) as llm:
        conversation = Conversation(llm, None, {"max_tokens": 4, "ignore_eos": True, "on_loop": "stop"}, False)
        for _ in range(20):
            conversation.answer("Tell me more.")
    assert 1 <= capsys.readouterr().err.count("messages were dropped") <= 4


# Prints each conversation that the model gets.
SPY = """
import json, sys
from ternary import LLM, cli
chat = LLM.chat
def spy(self, messages, **options):
    print("sent", json.dumps(messages), file=sys.stderr, flush=True)
    return chat(self, messages, **options)
LLM.chat = spy
cli.main()
"""


@contextlib.contextmanager
def typing_to(*arguments, piped_stdout):
    """Gives a function that types, and returns the output up to a pattern."""
    ours, theirs = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-c", SPY, *map(str, arguments)]
    stdout = subprocess.DEVNULL if piped_stdout else theirs
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1", "INPUTRC": os.devnull}

    def keys(text, until):
        os.write(ours, text.encode())
        seen = b""
        while not re.search(until.encode(), seen, re.DOTALL):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1 << 16)
        return seen.decode(errors="replace")

    with subprocess.Popen(command, stdin=theirs, stdout=stdout, stderr=theirs, cwd=ROOT, env=environment) as process:
        try:
            yield keys
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("piped_stdout", [False, True])
def test_a_chat_in_a_terminal(piped_stdout):
    prompt = "" if piped_stdout else ".*> "
    arguments = ["chat", "-m", DEMO, "-t", 1, "-n", 2, "--ignore-eos", "-sys", "Be brief.", "-p", "Hello"]
    with typing_to(*arguments, piped_stdout=piped_stdout) as keys:

        def sent(text):
            return json.loads(re.search("sent (.*)", keys(text, "cut short.*\n" + prompt))[1])

        assert sent("") == [system("Be brief."), user("Hello")]
        history = sent("one \\\r\r\t/exit\r水\r")
        assert (len(history), history[-1]) == (4, user("one \\\n\n\t/exit\n水"))
        assert "/clear" in keys("/help\r", "one message.*\n" + prompt)
        keys("/clear\r", "cleared.*\n" + prompt)
        assert sent("/etc is what?\r") == [system("Be brief."), user("/etc is what?")]
        keys("pasted\rand then", "and then")
        assert sent(" typed\r")[-1] == user("pasted\nand then typed")
        keys("/exit\r", "")


@pytest.fixture(scope="module")
def bonsai(shared):
    with LLM(shared / "models" / "tiny-bonsai2-ptq1_0.gguf", 1) as llm:
        yield llm


def test_reasoning_is_dimmed_in_a_terminal_and_never_piped(bonsai):
    question = "What is water?"
    arguments = ["chat", "-m", bonsai.path, "--temp", 0, "-st", "-p", question, "-rea", "on", "-n", 30]
    expected = reply(bonsai, user(question), enable_thinking=True, max_tokens=30)
    assert expected.reasoning and expected.text
    assert ternary(*arguments) == (0, expected.text + "\n", "the reply was cut short by -n\n")
    dimmed = re.compile("\x1b\\[2m(.*?)\x1b\\[0m", re.DOTALL)
    watched = ternary(*arguments, terminals=["stderr"])
    assert (watched.out, "".join(dimmed.findall(watched.err))) == (expected.text + "\n", expected.reasoning + "\n\n")
    shown = ternary(*arguments, terminals=["stdout", "stderr"]).out
    assert ("".join(dimmed.findall(shown)), dimmed.sub("", shown)) == (expected.reasoning + "\n\n", watched.out)
    assert "while the model was reasoning" in ternary(*arguments, "-n", 2).err


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--reasoning", "off"], {"enable_thinking": False}),
        (["--chat-template-kwargs", '{"enable_thinking": false}'], {"enable_thinking": False}),
        (["-rea", "on", "--reasoning_budget", 2], {"enable_thinking": True, "reasoning_budget": 2}),
    ],
)
def test_reasoning_flags_match_the_api(bonsai, flags, options):
    output = ternary("chat", "-m", bonsai.path, "--temp", 0, "-n", 12, "-p", "What is 12 + 7?", "--json", *flags).json()
    expected = reply(bonsai, user("What is 12 + 7?"), max_tokens=12, **options)
    assert expected.text
    for field in ("prompt_tokens", "reasoning", "text"):
        assert output[field] == getattr(expected, field)


def test_a_template_gets_the_effort_and_other_variables(demo):
    template = "{{ reasoning_effort }} {{ mood }} {{ messages[0].content }}"
    flags = ["--chat-template", template, "--reasoning-effort", "low", "--chat-template-kwargs", '{"mood": "calm"}']
    output = ternary("chat", *SHORT, "-p", "Hi", "--json", *flags).json()
    assert demo.detokenize(output["prompt_tokens"]) == "low calm Hi"


def test_tool_calls_are_printed(tmp_path):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tool = {"name": "weather", "parameters": parameters | {"additionalProperties": False}}
    (tmp_path / "tools.json").write_text(json.dumps([{"type": "function", "function": tool}]))
    arguments = ["chat", "-m", DEMO, "--temp", 0, "-n", 400, "-p", "Rain?", "--tools", tmp_path / "tools.json"]
    output = ternary(*arguments, "--tool-choice", "weather", "--json").json()
    assert output["finish_reason"] == "tool_calls"
    for call in (output["tool_calls"][0], ternary(*arguments, "--tool-choice", "weather").json()):
        assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})


def test_grammars_and_patterns_shape_the_text(tmp_path):
    grammar = 'root ::= "zebra " [0-9] [0-9]\n'
    (tmp_path / "g.gbnf").write_text(grammar)
    for command, flags in (
        (["run", "--no-display-prompt"], ["--grammar", grammar]),
        (["chat", "-st"], ["--grammar-file", tmp_path / "g.gbnf"]),
        (["chat", "-st"], ["--regex", "zebra [0-9]{2}"]),
    ):
        assert re.fullmatch(r"zebra \d\d\n", ternary(*command, "-m", DEMO, "-p", "Hi", "-n", 20, *flags).out)
