"""The server, on loopback, through the real `openai` client."""

import contextlib
import http.client
import json
import os
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from conftest import DEMO, ROOT, looping_prompt
from hypothesis import given
from hypothesis import strategies as st
from model_files import rewritten

from ternary.server.logprobs import TextOffsets
from ternary.server.queues import MAX_BODY_BYTES, MAX_WAITING
from ternary.server.sending import json_pieces

openai = pytest.importorskip("openai")

MESSAGES = [{"role": "user", "content": "List three facts about water."}]
ENDLESS = {"prompt": "Water", "ignore_eos": True, "on_loop": "off"}
KEYS = st.sampled_from(["", "a", 'é"'])


class Server:
    def __init__(self, process, port):
        self.process, self.port, self.url = process, port, f"http://127.0.0.1:{port}/v1"
        self.log, self.reader = [], threading.Thread(target=lambda: self.log.extend(process.stderr), daemon=True)
        self.reader.start()
        self.client = openai.OpenAI(base_url=self.url, api_key="secret", max_retries=0)

    def send(self, body, path="/v1/completions", headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
        return connection

    def post(self, *arguments, **keywords):
        with contextlib.closing(self.send(*arguments, **keywords)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())


@contextlib.contextmanager
def serving(*arguments):
    model = [] if "-m" in arguments else ["-m", DEMO]
    threads = [] if "-t" in arguments else ["-t", "1"]
    command = [sys.executable, "-m", "ternary", "serve", *model, *threads, "--port", "0", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(match[1] for line in process.stderr if (match := re.search(r"serving .*?:(\d+)", line)))
            yield (server := Server(process, int(port)))
            process.terminate()
            server.reader.join(60)
            assert "Traceback" not in "".join(server.log)
            assert process.wait(60) == 0 or os.name == "nt"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


def test_chat_whole_and_streamed(server, demo):
    expected = demo.chat(MESSAGES, seed=3, max_tokens=30, logprobs=2, presence_penalty=0.5)
    request = {"model": "any", "messages": MESSAGES, "seed": 3, "max_completion_tokens": 30, "presence_penalty": 0.5}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(**request)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert [entry.logprob for entry in choice.logprobs.content] == [entry.logprob for entry in expected.logprobs]
    assert len(choice.logprobs.content[0].top_logprobs) == 2
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(expected.prompt_tokens), 30)

    *chunks, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(c.delta.content or "" for c in choices) == expected.text
    assert [entry for c in choices if c.logprobs for entry in c.logprobs.content] == choice.logprobs.content
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_completions_whole_and_streamed(server, demo):
    prompts = ["Water is", "A city is"]
    expected = [demo.generate(p, seed=s, max_tokens=20, stop=[","], top_k=5) for p in prompts for s in (1, 2)]
    request = {"model": "any", "prompt": prompts, "n": 2, "seed": 1, "max_tokens": 20, "stop": [","], "logprobs": 1}
    whole = server.client.completions.create(**request, extra_body={"top_k": 5})
    assert [choice.text for choice in whole.choices] == [result.text for result in expected]
    assert len(whole.choices[0].logprobs.token_logprobs) == len(expected[0].tokens)
    streamed = [""] * 4
    for chunk in server.client.completions.create(**request, stream=True, extra_body={"top_k": 5}):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [result.text for result in expected]


def test_embeddings_models_and_health(server, demo):
    for encoding in ({}, {"encoding_format": "float"}):
        reply = server.client.embeddings.create(model="any", input=["one", "two"], **encoding)
        assert np.array_equal([item.embedding for item in reply.data], demo.embed(["one", "two"]))
    assert [model.id for model in server.client.models.list()] == [DEMO.stem]
    assert server.client.get(f"http://127.0.0.1:{server.port}/health", cast_to=object) == {"status": "ok"}


def test_response_format(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes", "no"]}}}
    (choice,) = server.client.chat.completions.create(
        model="any", messages=MESSAGES, response_format=response_format
    ).choices
    assert json.loads(choice.message.content) in ("yes", "no") and choice.finish_reason == "stop"


TWO_KEYS = {"type": "object", "minProperties": 2, "additionalProperties": {"const": 0}}


def toward_empty_keys(llm):
    """A bias under which an object has the same key twice, which no grammar can rule out."""
    biases = {'"': 100, "}": 70, ":": 40, ",": 40, "0": 40}
    return {llm.tokenize(mark, add_bos=False)[0]: bias for mark, bias in biases.items()}


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_does_not_fit_its_schema_is_no_success(server, demo, stream):
    def endings(**fields):
        reply = server.client.completions.create(
            model="any", prompt="a", stream=stream, temperature=0, extra_body=fields
        )
        return {chunk.choices[0].finish_reason for chunk in (reply if stream else [reply])} - {None}

    assert endings(json_schema={"const": [1, 2]}) == {"stop"}
    assert endings(json_schema={"const": [1, 2]}, stop="2") == {"length"}
    with pytest.raises(openai.APIError, match=r"does not fit the JSON schema.*appears twice"):
        endings(json_schema=TWO_KEYS, logit_bias=toward_empty_keys(demo))


def test_a_loop_ends_as_length(server, demo):
    _, reply = server.post({"prompt": looping_prompt(demo), "max_tokens": 600, "temperature": 0, "ignore_eos": True})
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["choices"][0]["loop"]["period"] > 0


def test_the_server_sets_the_default_for_loops():
    body = {"prompt": "Once upon a time", "max_tokens": 120, "logit_bias": {"300": 100}}
    with serving("--on-loop", "off") as server:
        replies = [server.post(body | asked)[1] for asked in ({}, {"on_loop": "stop"})]
    assert [(reply["usage"]["completion_tokens"], "loop" in reply) for reply in replies] == [(120, False), (32, True)]


@pytest.mark.parametrize("alternatives", [0, 2])
@pytest.mark.parametrize("as_ids", [False, True])
def test_text_log_probabilities_are_as_openais(server, demo, alternatives, as_ids):
    text = "Café water is"
    request = {"model": "any", "prompt": demo.tokenize(text) if as_ids else text, "logprobs": alternatives}
    request |= {"max_tokens": 20, "seed": 1, "temperature": 2}
    (choice,) = server.client.completions.create(**request).choices
    found = choice.logprobs
    assert [top[token] for token, top in zip(found.tokens, found.top_logprobs, strict=True)] == found.token_logprobs
    assert max(map(len, found.top_logprobs)) == alternatives + 1
    assert found.text_offset == [len(text + "".join(found.tokens[:index])) for index in range(20)]
    chunks = [chunk.choices[0].logprobs for chunk in server.client.completions.create(**request, stream=True)]
    assert [offset for chunk in chunks if chunk for offset in chunk.text_offset] == found.text_offset


@given(st.lists(st.sampled_from([b"", b"a", b"\xe2", b"\x82", b"\xac", b"\xacb", b"\xff", "é😀".encode()])))
def test_a_token_stands_at_the_character_that_holds_its_first_byte(pieces):
    offsets = TextOffsets(5)
    for index, piece in enumerate(pieces):
        offset = offsets.add(piece)
        assert not piece or offset == 5 + len((b"".join(pieces[:index]) + piece[:1]).decode(errors="replace")) - 1


@given(st.recursive(st.integers() | KEYS, lambda each: st.lists(each) | st.dictionaries(KEYS, each), max_leaves=6))
def test_json_in_pieces_is_the_same_json(value):
    def lazy(value):
        if isinstance(value, dict):
            return {key: lazy(item) for key, item in value.items()}
        return map(lazy, value) if isinstance(value, list) else value

    assert "".join(json_pieces(lazy(value))) == json.dumps(value)


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key"])
def test_a_prefix_is_shared_only_between_requests_of_one_scope(server, field):
    def cached(**fields):
        _, reply = server.post({"prompt": [len(field), *range(100, 139)], "max_tokens": 1, **fields})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(**{field: name}) for name in ("a", "b", None, "a", "b", None)] == [0, 0, 0, 39, 39, 39]
    assert cached(**{field: "a"}, cache_prompt=False) == 0
    assert cached(**{"user" if field != "user" else "prompt_cache_key": "a"}) == 0


LONG_CHAT = [{"role": role, "content": "word " * 100} for _ in range(9) for role in ("user", "assistant")] + MESSAGES


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": LONG_CHAT}),
        ("chat/completions", {"messages": LONG_CHAT, "stream": True}),
        ("chat/completions", {"messages": [{"role": "user", "content": "word " * 2000}], "truncate": True}),
        ("completions", {"prompt": ["a", "word " * 2000]}),
        ("completions", {"prompt": [5] * 2000}),
        ("embeddings", {"input": ["a", "word " * 2000]}),
        ("embeddings", {"input": [[5], [5] * 2000], "own_token_ids": True}),
    ],
)
def test_what_does_not_fit_in_the_context_is_refused(server, path, body):
    status, reply = server.post(body, f"/v1/{path}")
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_old_messages_are_dropped_on_request(server, demo):
    expected = demo.chat(LONG_CHAT, truncate=True, max_tokens=3, temperature=0)
    request = {"messages": LONG_CHAT, "truncate": True, "max_tokens": 3, "temperature": 0, "n": 2}
    choices = server.post(request, "/v1/chat/completions")[1]["choices"]
    found = [(choice["message"]["content"], choice["dropped_messages"]) for choice in choices]
    assert found == [(expected.text, expected.dropped_messages)] * 2
    assert server.post({"prompt": "a", "truncate": True})[1]["error"]["param"] == "truncate"


def test_the_files_sampling_defaults_and_eos_apply(tmp_path, demo):
    keys = {"general.sampling.temp": 0.0, "tokenizer.ggml.add_eos_token": True}
    with serving("-t", "1", "-m", rewritten(DEMO, tmp_path / "model.gguf", keys)) as server:
        for given_options in ({}, {"temperature": 1.5, "seed": 1}):
            expected = demo.generate("Water", max_tokens=12, **{"temperature": 0} | given_options)
            _, reply = server.post({"prompt": "Water", "max_tokens": 12, **given_options})
            assert reply["choices"][0]["text"] == expected.text
        (item,) = server.client.embeddings.create(model="any", input="Water").data
        assert np.array_equal([item.embedding], demo.embed([[*demo.tokenize("Water"), demo.loaded.tokenizer.eos_id]]))


BAD_REQUESTS = [
    ({"messages": MESSAGES, "tools": [{"type": "function"}]}, "tools"),
    ({"messages": MESSAGES, "temperature": "hot"}, "temperature"),
    ({"messages": MESSAGES, "logit_bias": {"99999": 1}}, "logit_bias"),
    ({"messages": MESSAGES, "n": 10**9}, "n "),
    ({"messages": MESSAGES, "response_format": {"type": "json_object", "schema": {"type": 7}}}, "schema"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text parts"),
    ({"messages": [{"role": "user", "content": "word " * 2000}]}, "context"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
    ({"messages": MESSAGES, "n": 128, "logprobs": True, "top_logprobs": 21}, "alternatives"),
    ({"messages": MESSAGES, "cache_prompt": "no"}, "cache_prompt"),
    ({"messages": MESSAGES, "truncate": 1}, "truncate"),
    ({"messages": MESSAGES, "prompt_cache_key": ["a"]}, "prompt_cache_key"),
    ({"messages": []}, "messages"),
    ({}, "messages"),
    (b"{", "JSON"),
    (b"[" * 100_000, "JSON"),
]


@pytest.mark.parametrize(("body", "cause"), BAD_REQUESTS, ids=[cause for _, cause in BAD_REQUESTS])
def test_bad_requests_get_a_400_that_names_the_cause(server, body, cause):
    status, reply = server.post(body, "/v1/chat/completions")
    assert status == 400 and cause in reply["error"]["message"]


def test_foreign_hosts_and_origins_are_refused(server):
    request = {"prompt": "a", "max_tokens": 1}
    for headers in ({"Host": "evil.example"}, {"Origin": "http://localhost.evil.example"}, {"Origin": "null"}):
        assert server.post(request, headers=headers)[0] == 403
    assert server.post(request, headers={"Origin": "http://localhost:3000"})[0] == 200
    assert "Not Found: POST /v2/nothing" in server.post(request, "/v2/nothing")[1]["error"]["message"]


def test_keys_limits_dropped_clients_and_stopping():
    key = {"Authorization": "Bearer secret"}
    with serving("--api-key", "secret", "-np", "1", "-c", "200000") as server:
        assert server.post(ENDLESS)[0] == server.post(ENDLESS, headers={"Authorization": "Bearer x"})[0] == 401
        queued = [server.send(ENDLESS | {"stream": True}, headers=key) for _ in range(1 + MAX_WAITING)]
        responses = [connection.getresponse() for connection in queued]
        assert server.post(ENDLESS, headers=key)[0] == 429
        for opened in (*responses, *queued):
            opened.close()
        server.client.models.list()
        server.send(ENDLESS, headers=key).close()
        patient = server.client.with_options(max_retries=5)
        assert patient.completions.create(model="any", prompt="a", max_tokens=1).usage.prompt_tokens == 2
        if os.name != "nt":
            running = server.send(ENDLESS | {"stream": True}, headers=key).getresponse()
            running.readline()
            server.process.terminate()
            assert b'"error"' in running.read().splitlines()[-2]
            server.process.wait(60)


def test_a_thousand_mixed_requests(server, demo):
    requests = [{"prompt": f"Topic {n} is" * (1 + n), "seed": n, "max_tokens": 12} for n in range(20)]
    expected = [demo.generate(**request).text for request in requests]

    def one(seed):
        rng = random.Random(seed)
        kind, index = rng.random(), rng.randrange(len(requests))
        if kind < 0.15:
            assert server.post(rng.choice(BAD_REQUESTS)[0], "/v1/chat/completions")[0] == 400
        elif kind < 0.2:
            assert server.post(b"", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
        elif kind < 0.25:
            server.send(b'{"prompt', headers={"Content-Length": "100"}).close()
        elif kind < 0.35:
            with contextlib.closing(server.send(ENDLESS | {"stream": True})) as connection:
                connection.getresponse().readline()
        elif kind < 0.5:
            chunks = server.client.completions.create(model="any", stream=True, **requests[index])
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected[index]
        else:
            assert server.post(requests[index])[1]["choices"][0]["text"] == expected[index]

    memory = []
    with ThreadPoolExecutor(16) as executor:
        for seeds in (range(300), range(300, 1300)):
            list(executor.map(one, seeds))
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
    assert memory[1] - memory[0] < 40 << 20
