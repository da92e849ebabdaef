"""The server, on loopback, through the real `openai` client."""

import contextlib
import http.client
import json
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from conftest import DEMO, ROOT

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")

from ternary.server.guard import MAX_BODY_BYTES, MAX_WAITING  # noqa: E402

MESSAGES = [{"role": "user", "content": "List three facts about water."}]
ENDLESS = {"prompt": "Water", "ignore_eos": True, "on_loop": "off"}


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret", max_retries=0)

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
    command = [sys.executable, "-m", "ternary", "serve", "-m", DEMO, "--port", "0", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(match[1] for line in process.stderr if (match := re.search(r"serving .*?:(\d+)", line)))
            yield Server(process, int(port))
            process.terminate()
            assert "Traceback" not in process.stderr.read()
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


def test_a_loop_ends_as_length(server):
    _, reply = server.post({"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True})
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["choices"][0]["loop"]["period"] > 0


BAD_REQUESTS = [
    ({"messages": MESSAGES, "tools": [{"type": "function"}]}, "tools"),
    ({"messages": MESSAGES, "temperature": "hot"}, "temperature"),
    ({"messages": MESSAGES, "logit_bias": {"99999": 1}}, "logit_bias"),
    ({"messages": MESSAGES, "n": 10**9}, "n "),
    ({"messages": MESSAGES, "response_format": {"type": "json_object", "schema": {"type": 7}}}, "schema"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text parts"),
    ({"messages": [{"role": "user", "content": "word " * 2000}]}, "context"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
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
