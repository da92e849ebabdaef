"""No client can hold up the others. The server runs in this process, on loopback, so that its passes can be seen."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import threading
import time

import numpy as np
import pytest
import uvicorn
from conftest import DEMO

from ternary import LLM, TernaryError
from ternary.server import Settings, completions, listen, logprobs, queues, running
from ternary.server.app import Service
from ternary.server.connection import Connection

ENDLESS = {"prompt": "Water", "ignore_eos": True, "on_loop": "off", "draft": False}
SMALL = ENDLESS | {"max_tokens": 4}
PATIENCE = 60  # seconds; a cap against hangs
WAITING = 6
IDS = {"own_token_ids": True}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    def __init__(self, llm, port, stack):
        self.llm, self.port, self.stack, self.tokens = llm, port, stack, 0
        model = llm.loaded.engine().model
        self._start, model.start = model.start, self._counted

    def _counted(self, feeds):
        self.tokens += sum(len(feed.tokens) for feed in feeds)
        return self._start(feeds)

    def send(self, body, path="/v1/completions", headers=None):
        """With a small buffer, so that a reply that is not read soon backs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        self.stack.callback(connection.close)
        connection.sock = socket.socket()
        connection.sock.settimeout(PATIENCE)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        connection.sock.connect(("127.0.0.1", self.port))
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("POST" if body else "GET", path, data, headers or {})
        return connection

    def answer(self, *arguments):
        with contextlib.closing(self.send(*arguments)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def health(self):
        return self.answer(None, "/health")[0]

    def settled(self, count=None):
        """A count (by default, of tokens computed) once it has stopped rising."""
        count, seen = count or (lambda: self.tokens), []

        def steady():
            self.llm.loaded.engine().call(int)
            seen.append(count())
            return len(seen) > 15 and seen[-15] == seen[-1]

        wait_until(steady)
        return seen[-1]


@pytest.fixture
def server(monkeypatch, request, tmp_path):
    monkeypatch.setattr(queues, "MAX_WAITING", WAITING)
    path = shutil.copy(DEMO, tmp_path) if getattr(request, "param", None) == "copy" else DEMO
    with LLM(path, 1, 200_000, n_parallel=2) as llm, listen("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        app = Service(llm, Settings()).app
        server = uvicorn.Server(uvicorn.Config(app, http=Connection, lifespan="off", ws="none", log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        with contextlib.ExitStack() as stack:
            stack.callback(thread.join, PATIENCE)
            stack.callback(setattr, server, "should_exit", True)
            yield Server(llm, listener.getsockname()[1], stack)


def test_many_endless_choices_leave_room_and_end_with_their_client(server):
    large = server.send(ENDLESS | {"n": 128})
    wait_until(lambda: server.tokens)
    assert server.answer(SMALL)[1]["usage"]["completion_tokens"] == 4
    large.close()
    assert server.settled() < 20_000


def test_a_full_queue_of_embeddings_leaves_room_and_ends_with_its_clients(server, monkeypatch):
    model, arrived = server.llm.loaded, []
    encode = model.embedding_ids
    monkeypatch.setattr(model, "embedding_ids", lambda text: arrived.append(text) or encode(text))
    queued = [server.send(IDS | {"input": [5] * 50_000}, "/v1/embeddings") for _ in range(1 + WAITING)]
    wait_until(lambda: len(arrived) == len(queued) and server.tokens)
    assert server.answer({"input": "a"}, "/v1/embeddings")[0] == 429
    assert server.answer(SMALL)[0] == 200
    queued.pop().close()
    wait_until(lambda: server.answer({"input": "a"}, "/v1/embeddings")[0] == 200)
    for connection in queued:
        connection.close()
    assert server.settled() < 25_000


def test_embeddings_in_pieces_are_the_same(server):
    inputs = [[7] * 300, *([token] * 90 for token in range(4)), [9]]
    _, reply = server.answer(IDS | {"input": inputs}, "/v1/embeddings")
    assert np.array_equal([item["embedding"] for item in reply["data"]], server.llm.embed(inputs))
    assert [item["index"] for item in reply["data"]] == list(range(6))


def test_sizes_are_checked_before_any_work(server):
    for path, body, cause in [
        ("embeddings", IDS | {"input": [[5]] * 100 + [[]]}, "input 100 is empty"),
        ("embeddings", IDS | {"input": [[5]] * 100 + [[5] * 200_001]}, "context"),
        ("completions", {"prompt": "a", "n": 128, "logprobs": 20}, f"limit of {completions.MAX_LOGPROBS}"),
    ]:
        status, reply = server.answer(body, f"/v1/{path}")
        assert status == 400 and cause in reply["error"]["message"]
    assert server.tokens == 0


def test_parsing_ends_with_its_client(server, monkeypatch):
    model, read = server.llm.loaded, []
    encode = model.embedding_ids
    monkeypatch.setattr(model, "embedding_ids", lambda text: read.append(text) or encode(text * 20))
    texts = [" ".join(map(str, range(start, start + 100))) for start in range(2048)]
    connection = server.send({"input": texts}, "/v1/embeddings")
    wait_until(lambda: read)
    connection.close()
    assert server.settled(read.__len__) < 1000
    assert server.tokens == 0


@pytest.mark.parametrize(("owner", "step"), [(completions, "read_fields"), (logprobs.Logprobs, "_name")])
def test_health_answers_while_a_request_is_parsed_or_its_reply_built(server, monkeypatch, owner, step):
    entered, may_go, original = threading.Event(), threading.Event(), getattr(owner, step)

    def held(*arguments):
        entered.set()
        assert may_go.wait(2 * PATIENCE)
        return original(*arguments)

    monkeypatch.setattr(owner, step, held)
    server.stack.callback(may_go.set)
    connection = server.send(SMALL | {"logprobs": 1})
    assert entered.wait(PATIENCE) and server.health() == 200
    may_go.set()
    assert connection.getresponse().status == 200


def test_a_reply_that_goes_in_parts_is_the_same(server, monkeypatch):
    request = SMALL | {"n": 3, "seed": 1, "logprobs": 20}
    _, whole = server.answer(request)
    monkeypatch.setattr("ternary.server.sending._PART_BYTES", 500)
    monkeypatch.setattr("ternary.server.workers._TURN_SECONDS", 0)
    response = server.send(request).getresponse()
    assert response.chunked and json.loads(response.read())["choices"] == whole["choices"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_UPLOADS", 3 * WAITING), ("MAX_UPLOAD_BYTES", 3000 * WAITING)])
def test_unfinished_uploads_keep_nobody_out(server, monkeypatch, limit, value):
    monkeypatch.setattr(queues, limit, value)
    uploads = []
    for _ in range(3 * WAITING):
        uploads.append(server.send(b" " * 1000, headers={"Content-Length": "2000"}))
        assert server.health() == 200  # which also keeps them in order
    assert server.answer(SMALL)[0] == 200
    assert uploads[0].getresponse().status == 408
    uploads[-1].send(json.dumps(SMALL).ljust(1000).encode())
    assert uploads[-1].getresponse().status == 200


def test_a_stream_that_is_not_read_pauses_and_goes_on_the_same(server, monkeypatch):
    monkeypatch.setattr(running, "MOST_UNSENT", 8)
    options = {"ignore_eos": True, "on_loop": "off", "max_tokens": 120}
    messages = [{"role": "user", "content": "Water?"}]
    request = {"messages": messages, "n": 3, "seed": 1, "stream": True, "logprobs": True, "top_logprobs": 20}
    response = server.send(request | options, "/v1/chat/completions").getresponse()
    wait_until(lambda: server.tokens)
    assert server.settled() < 240
    texts = [""] * 3
    for line in response:
        if line.startswith(b"data: {"):
            (choice,) = json.loads(line[6:])["choices"]
            texts[choice["index"]] += choice["delta"].get("content", "")
    assert texts == [server.llm.chat(messages, seed=seed, **options).text for seed in (1, 2, 3)]


def test_a_stream_that_stays_unread_is_ended(server, monkeypatch, caplog):
    monkeypatch.setattr(queues, "_UNREAD_SECONDS", 0.05)
    response = server.send(ENDLESS | {"stream": True, "logprobs": 20}).getresponse()
    wait_until(lambda: "without completing" in caplog.text)
    with pytest.raises(http.client.IncompleteRead):
        response.read()


@pytest.mark.parametrize(("error", "status"), [(TernaryError("no good"), 400), (ZeroDivisionError(), 500)])
def test_a_reply_that_fails_never_looks_like_a_success(server, monkeypatch, error, status):
    def fail(*arguments):
        raise error

    monkeypatch.setattr("ternary.engine.generation.Generation._finish", fail)
    assert server.answer(SMALL)[0] == status
    *chunks, last = server.send(SMALL | {"stream": True}).getresponse().read().strip().split(b"\n\n")
    assert {json.loads(chunk[6:])["choices"][0]["finish_reason"] for chunk in chunks} == {None}
    assert list(json.loads(last[6:])) == ["error"]


def test_health_fails_once_the_engine_has_stopped(server):
    assert server.health() == 200
    server.llm.loaded.engine().close()
    assert server.health() == server.answer(SMALL)[0] == server.answer(SMALL | {"stream": True})[0] == 503


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be overwritten")
@pytest.mark.parametrize("server", ["copy"], indirect=True)
def test_health_fails_once_the_model_is_overwritten(server):
    assert server.health() == 200
    server.llm.path.write_bytes(b"something else")
    assert server.health() == server.answer(SMALL)[0] == server.answer({"input": "a"}, "/v1/embeddings")[0] == 503


def test_a_connection_that_never_finishes_its_headers_is_closed(server, monkeypatch):
    monkeypatch.setattr("ternary.server.connection._HEADER_SECONDS", 0.5)
    uploading = server.send(b"{", headers={"Content-Length": "100"})
    used = server.send(None, "/health")
    assert used.getresponse().read()
    silent, partial = (socket.create_connection(("127.0.0.1", server.port), PATIENCE) for _ in range(2))
    with silent, partial:
        for connection in (partial, used.sock):
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: local")
        assert [connection.recv(100) for connection in (silent, partial, used.sock)] == [b""] * 3
    uploading.send(json.dumps(SMALL)[1:].ljust(99).encode())
    assert uploading.getresponse().status == 200


def test_scoring_an_echoed_prompt_leaves_room_and_ends_with_its_client(server):
    scoring = server.send({"prompt": [5] * 100_000, "echo": True, "logprobs": 0, "max_tokens": 0})
    wait_until(lambda: server.tokens)
    assert server.answer(SMALL)[0] == 200
    scoring.close()
    assert server.settled() < 25_000
