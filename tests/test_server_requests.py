"""What clients and command lines written for other servers send: idle values, flags, paths, origins."""

import contextlib
import http.client
import json
import math
import re
import shlex
import subprocess
import sys
import threading

import numpy as np
import pytest
from conftest import DEMO, ROOT, TINY_BITNET
from model_files import rewritten
from test_server import MESSAGES, serving
from test_server_sharing import wait_until

from ternary import LLM, TernaryError
from ternary.cli.serve import serve
from ternary.server import Access, request_log
from ternary.server.chat_page import PAGE_FILES
from ternary.server.options import take_options

KEY = {"Authorization": "Bearer secret"}
DEFAULTS = {"max_tokens": 9, "temperature": 1.3, "top_k": 3, "seed": 5, "stop": ["e"]}
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def plain():
    with serving() as server:
        yield server


@pytest.fixture(scope="module")
def embedding_model(tmp_path_factory):
    with LLM(TINY_BITNET, 1) as llm:
        pooled_at_the_end = {f"{llm.loaded.file.metadata['general.architecture']}.pooling_type": 3}
    return rewritten(TINY_BITNET, tmp_path_factory.mktemp("second") / TINY_BITNET.name, pooled_at_the_end)


@pytest.fixture(scope="module")
def flagged(embedding_model):
    """bitnet.cpp's run_inference_server.py passes the first line's flags."""
    flags = """-c 512 -t 1 -n 9 -ngl 0 --temp 1.3 --host 127.0.0.1 -cb -p 'Be brief.'
        --top-k 3 -s 5 -r e --alias first,second --jinja -fa -np -1 --api-key secret
        --allow-origin HTTPS://App.Example:443/ --allow-origin app://notes --allow-host chat.example"""
    with serving(*shlex.split(flags), "--embedding-model", embedding_model) as server:
        yield server


def exchange(server, method, path, headers=None, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def text_of(server, path="/v1/completions", **fields):
    status, reply = server.post(fields, path, KEY)
    assert status == 200, reply
    (choice,) = reply["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


IDLE = {"top_k": -1, "stop": [""], "tools": [], "tool_choice": "auto", "logit_bias": [], "logprobs": False}
IDLE |= {"top_logprobs": 0, "grammar": "", "response_format": {"type": "text"}, "repetition_penalty": 1.0}
IDLE |= {"n_predict": -1, "mirostat": 0, "mirostat_tau": 5, "n_probs": 0, "echo": False, "parallel_tool_calls": True}
IDLE |= dict.fromkeys(["top_p", "n", "stream", "stream_options", "suffix", "user", "reasoning_effort", "audio"])


@pytest.mark.parametrize("more", [{}, {"stop": "", "logit_bias": {}, "response_format": {}, "tool_choice": "none"}])
def test_idle_values_mean_off(plain, demo, more):
    options = {"seed": 2, "max_tokens": 16, "temperature": 3, "min_p": 0}
    expected = demo.generate("Water", top_k=0, **options).text
    assert expected != demo.generate("Water", **options).text
    assert text_of(plain, prompt="Water", **options | IDLE | more) == expected
    assert (
        text_of(plain, CHAT, messages=MESSAGES, **options | IDLE | more) == demo.chat(MESSAGES, top_k=0, **options).text
    )


def test_other_servers_names_are_understood(plain, demo):
    greedy = {"prompt": "Water is", "temperature": 0}
    first = demo.generate(**greedy, max_tokens=1).tokens[0]
    expected = demo.generate(**greedy, max_tokens=30, repeat_penalty=1.8, logit_bias={first: -math.inf}).text
    given = {"n_predict": 30, "repetition_penalty": 1.8, "logit_bias": [[first, False]]}
    assert text_of(plain, **greedy, **given) == text_of(plain, **greedy, **given, max_tokens=30) == expected
    for fields in ({"n_predict": 3, "max_tokens": 4}, {"mirostat": 2}, {"top_k": -2}, {"logit_bias": [["a", 1]]}):
        status, reply = plain.post(greedy | fields)
        assert status == 400 and next(iter(fields)) in reply["error"]["message"]


def test_regex_and_grammar(plain):
    assert re.fullmatch(r"\d{3}-[a-c]", text_of(plain, prompt="Call", regex=r"[0-9]{3}-[a-c]"))
    assert text_of(plain, CHAT, messages=MESSAGES, grammar='root ::= "yes" | "no"') in ("yes", "no")
    assert plain.post({"prompt": "a", "regex": "abc", "stop": "b"})[1]["choices"][0]["finish_reason"] == "length"
    assert plain.post({"prompt": "a", "regex": "("})[0] == 400


def test_flags_are_defaults_that_a_request_overrides(flagged, demo):
    assert text_of(flagged, prompt="Water") == demo.generate("Water", **DEFAULTS).text
    expected = demo.generate("Water", **DEFAULTS | {"stop": None, "max_tokens": 20, "top_k": 0}).text
    assert text_of(flagged, prompt="Water", stop=[], max_tokens=20, top_k=-1, temperature=None) == expected
    for messages in (MESSAGES, [SYSTEM | {"content": "Say more."}, *MESSAGES]):
        expected = demo.chat(messages if len(messages) == 2 else [SYSTEM, *messages], **DEFAULTS | {"stop": None})
        _, reply = flagged.post({"messages": messages, "stop": ""}, CHAT, KEY)
        assert reply["usage"]["prompt_tokens"] == len(expected.prompt_tokens)
        assert (reply["choices"][0]["message"]["content"], reply["model"]) == (expected.text, "first")


OFF, ON = {"enable_thinking": False}, {"enable_thinking": True}


def variables(**given):
    return {"chat_template_kwargs": given}


@pytest.mark.parametrize(
    ("defaults", "request_fields", "expected"),
    [
        ({"json_schema": "{}"}, {"regex": "a"}, {"regex": "a"}),
        ({"regex": "a"}, {"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        (OFF, {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        (OFF, variables(**ON), variables(**ON)),
        (variables(**OFF, a=1), ON | variables(b=2), ON | variables(a=1, b=2)),
        (variables(**OFF), {}, OFF),
        ({"reasoning_effort": "none"}, ON, ON),
        ({"reasoning_effort": "low"}, ON, ON | {"reasoning_effort": "low"}),
        ({"reasoning_budget": 9}, {"thinking_budget_tokens": 3}, {"reasoning_budget": 3}),
    ],
)
def test_a_request_wins_over_a_default_of_another_name(defaults, request_fields, expected):
    before = json.dumps(defaults)
    options = take_options(dict(request_fields), True, defaults)
    assert {name: value for name, value in options.items() if value is not None} == expected
    assert json.dumps(defaults) == before


@pytest.mark.parametrize(
    "line",
    [
        "-m models/7B/ggml-model.gguf -c 2048",
        "-m models/7B/ggml-model.gguf -c 512 --host 0.0.0.0 --port 8080 --n-gpu-layers 99",
        "-hf ggml-org/Qwen3.5-0.8B-GGUF -n 1024 -np 2",
        "--jinja -fa -hf bartowski/Qwen2.5-7B-Instruct-GGUF:Q4_K_M --chat-template-file t.jinja",
        "-m a.gguf --embedding --pooling last -ub 8192 -a name --reasoning-budget 0 --reasoning off",
    ],
)
def test_llama_servers_command_lines_are_read(line):
    words = line.split()
    found = serve.make_context("serve", list(words)).params
    assert found["model"] == (words[1] if words[0] == "-m" else None)
    assert (found["hf_repo"] in words) == ("-hf" in words)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--mcp-servers-config mcp.json", "--mcp-servers-config"), ("-l 999999+1", "logit_bias"), ("--regex (", "regex")],
)
def test_what_cannot_be_served_stops_the_start(flags, cause):
    command = [sys.executable, "-m", "ternary", "serve", "-m", DEMO, "-t", "1", "--port", "0", *flags.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode and cause in done.stderr and "serving" not in done.stderr


def test_models_and_the_paths_without_v1(flagged):
    assert [model.id for model in flagged.client.models.list()] == ["first", "second", TINY_BITNET.stem]
    assert flagged.client.models.retrieve("second").id == "second"
    bare = flagged.client.with_options(base_url=flagged.url.removesuffix("/v1"))
    assert bare.models.list().data == flagged.client.models.list().data
    assert bare.completions.create(model="", prompt="a").choices[0].text == text_of(flagged, prompt="a")
    expected = text_of(flagged, CHAT, messages=MESSAGES)
    assert bare.chat.completions.create(model="", messages=MESSAGES).choices[0].message.content == expected
    assert bare.responses.create(model="", input=MESSAGES).output_text == expected
    assert bare.embeddings.create(model="", input="a").model == TINY_BITNET.stem
    assert exchange(flagged, "GET", "/v1/health")[0] == 200
    for path in ("/models", "/tokenize", "/responses", "/page/../models"):
        assert exchange(flagged, "GET", path)[0] == 401


def test_a_second_model_gives_the_embeddings(flagged, embedding_model):
    def vectors(**fields):
        return [item["embedding"] for item in flagged.post(fields, "/v1/embeddings", KEY)[1]["data"]]

    with LLM(embedding_model, 1) as second:
        expected = second.embed(["query: one", "query: two"], pooling="last")
    assert np.array_equal(vectors(input=["one", "two"], prefix="query: "), expected)
    tokenizing = {"content": "query: one", "add_special": True, "model": TINY_BITNET.stem}
    ids = flagged.post(tokenizing, "/tokenize", KEY)[1]["tokens"]
    assert np.array_equal(vectors(input=ids, own_token_ids=True), expected[:1])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": [5, 6]}, "check_embedding_ctx_length=False"),
        ({"input": ["a", [5]], "own_token_ids": False}, "own_token_ids"),
        ({"input": [5], "own_token_ids": True, "prefix": "a"}, "prefix"),
        ({"input": ["a", 5], "prefix": "a"}, "each input"),
        ({"input": ["a"] * 2048, "prefix": "a" * 3000}, "limit"),
    ],
)
def test_embedding_inputs_that_are_refused(plain, fields, cause):
    status, reply = plain.post(fields, "/v1/embeddings")
    assert status == 400 and cause in reply["error"]["message"]


def test_tokenize_and_detokenize(plain, demo):
    tokenizer = demo.loaded.tokenizer
    text = f"Café 😀{tokenizer.spelling(tokenizer.eos_id).decode()} x"

    def tokens(**fields):
        return plain.post({"content": text, **fields}, "/tokenize")[1]["tokens"]

    assert tokenizer.eos_id in tokens() and tokens(add_special=True) == [tokenizer.bos_id, *tokens()]
    assert tokens(parse_special=False) == tokenizer.encode(text, add_bos=False)
    pieces = [entry["piece"] for entry in tokens(with_pieces=True)]
    assert {type(piece) for piece in pieces} == {str, list}
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces) == text.encode()
    for ids, expected in ((tokens(), text), (tokens(parse_special=False), text), ([], "")):
        assert plain.post({"tokens": ids}, "/detokenize") == (200, {"content": expected})
    for path, body in [("/tokenize", {}), ("/tokenize", {"content": "\ud800"}), ("/detokenize", {"tokens": [10**9]})]:
        assert plain.post(body, path)[0] == 400


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_gives_the_prompt_and_its_scores(plain, demo, as_ids):
    texts = ["Café water is" + " so wet" * 150, ""]
    prompts = [demo.tokenize(text) for text in texts]
    request = {"model": "", "prompt": prompts if as_ids else texts, "max_tokens": 3, "seed": 1, "n": 2, "logprobs": 1}
    create = plain.client.completions.create
    whole, written = create(**request, echo=True).choices, create(**request).choices
    chunks = [chunk.choices[0] for chunk in create(**request, echo=True, stream=True)]
    for index, (choice, alone) in enumerate(zip(whole, written, strict=True)):
        text, ids, found = texts[index // 2], prompts[index // 2], choice.logprobs
        assert choice.text == text + alone.text == "".join(chunk.text for chunk in chunks if chunk.index == index)
        scores = demo.score(ids[:1], [ids[1:]])[0].logprobs
        assert found.token_logprobs == [None, *scores, *alone.logprobs.token_logprobs]
        assert found.text_offset[len(ids) :] == alone.logprobs.text_offset
        for token, offset in list(zip(found.tokens, found.text_offset, strict=True))[1:]:
            assert choice.text.startswith("é" if "\\x" in token else token, offset)
        for name, column in found:
            parts = [getattr(chunk.logprobs, name) for chunk in chunks if chunk.index == index and chunk.logprobs]
            assert [*part for part in parts] == column
    assert text_of(plain, prompt="Water", echo=True, max_tokens=0) == "Water"


def test_the_page_needs_no_key(flagged):
    for path, (name, media_type) in PAGE_FILES.items():
        status, headers, body = exchange(flagged, "GET", path)
        assert (status, body) == (200, (ROOT / "ternary" / "server" / "page" / name).read_bytes())
        assert headers["Content-Type"] == f"{media_type}; charset=utf-8"
        assert headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")


@pytest.mark.parametrize(
    ("origin", "admitted"),
    [
        *((origin, True) for origin in ("http://localhost:5173", "http://[::1]", "https://app.example", "app://notes")),
        *(
            (origin, False)
            for origin in ("http://app.example", "https://app.example.org", "https://chat.example", "null")
        ),
    ],
)
def test_cors(flagged, origin, admitted):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    for method, headers, status in (("OPTIONS", asking, 200), ("GET", KEY, 200), ("GET", {}, 401)):
        found, sent, _ = exchange(flagged, method, "/v1/models", headers | {"Origin": origin})
        assert (found, sent["Access-Control-Allow-Origin"]) == ((status, origin) if admitted else (403, None))
        assert (sent["Access-Control-Allow-Headers"] == "authorization,x-stainless-os") == (
            admitted and headers is asking
        )


def test_an_allowed_host_serves_its_own_page(flagged):
    def status(host, **headers):
        return exchange(flagged, "GET", "/v1/models", KEY | {"Host": host, **headers})[0]

    assert status("chat.example:8443") == status("chat.example", Origin="https://chat.example") == 200
    assert status("other.example") == status("other.example", Origin="https://other.example") == 403
    assert status("chat.example", Origin="https://other.example") == 403


def test_what_is_no_origin_or_host_is_refused():
    for origin in ("example.com", "https://example.com/app", "https://*.example.com", "https://a.com,https://b.com"):
        with pytest.raises(TernaryError, match="--allow-origin"):
            Access("127.0.0.1", origins=[origin])
    for host in ("", "https://example.com", "*.example.com"):
        with pytest.raises(TernaryError, match="--allow-host"):
            Access("127.0.0.1", hosts=[host])


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(plain):
    plain.post({}, "/first")
    wait_until(lambda: plain.log and "/first" in plain.log[-1])
    before = len(plain.log)
    for _ in range(2):
        plain.post({"prompt": "private", "max_tokens": 2, "user": "private", "cache_prompt": False})
    plain.post({"messages": [{"role": "private"}]}, CHAT + "?private", {"Authorization": "private"})
    plain.post({}, "/last%0A%1B")
    wait_until(lambda: "/last" in plain.log[-1])
    lines = [re.sub(r"^\S+ \S+ | [\d.]+ s|\d+(?= tokens in)", "", line.strip()) for line in plain.log[before:]]
    completion = "POST /v1/completions 200,  tokens in (0 cached), 2 out, length"
    assert lines == [completion, completion, "POST /v1/chat/completions 400", "POST /last%0A%1B 404"]


def test_a_log_that_is_not_read_holds_nothing_up():
    read, written = threading.Event(), []
    with request_log.in_background(lambda line: read.wait(60) and written.append(line)) as write:
        for number in range(5000):
            write(str(number))
        read.set()
    assert written[:1000] == list(map(str, range(1000))) and len(written) <= 1001
