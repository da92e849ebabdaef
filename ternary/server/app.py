"""The endpoints."""

import asyncio
import base64
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ternary.engine.results import Event, Paused, Progress, Result
from ternary.errors import ClosedError, ModelError, TernaryError
from ternary.llm import LLM
from ternary.server.errors import ApiError, Json
from ternary.server.guard import read_json
from ternary.server.parsing import Completion, parse_completion, parse_embedding
from ternary.server.replies import Reply, usage

Events = AsyncGenerator[tuple[int, Progress | Result], None]
_EMBED_PIECE = 64  # inputs between checks that the client is still there


class Service:
    def __init__(self, llm: LLM, draft: bool) -> None:
        self._llm, self._model, self._draft = llm, llm.loaded, draft
        self._card = {"id": llm.path.stem, "object": "model", "created": int(time.time()), "owned_by": "ternary"}
        self.app = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._one_model),
                Route("/v1/completions", partial(self._complete, False), methods=["POST"]),
                Route("/v1/chat/completions", partial(self._complete, True), methods=["POST"]),
                Route("/v1/embeddings", self._embed, methods=["POST"]),
            ],
            exception_handlers=dict.fromkeys((ApiError, TernaryError, HTTPException, Exception), _explain),
        )

    async def _health(self, request: Request) -> Response:
        return Json({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        return Json({"object": "list", "data": [self._card]})

    async def _one_model(self, request: Request) -> Response:
        if request.path_params["name"] != self._card["id"]:
            raise ApiError(404, f"the only model here is {self._card['id']!r}", "model")
        return Json(self._card)

    async def _complete(self, chat: bool, request: Request) -> Response:
        job = await run_in_threadpool(parse_completion, await read_json(request), self._model, chat, self._draft)
        reply, events = Reply(self._model, self._llm.path.stem, chat, job.stream), self._generate(job, request)
        if job.stream:
            chunks = _server_sent(job, reply, events, chat)
            return StreamingResponse(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        finished = {index: event async for index, event in events if isinstance(event, Result)}
        results = [finished[index] for index in range(len(finished))]
        choices = [reply.choice(index, result) for index, result in enumerate(results)]
        return Json(reply.wrap(choices, usage=usage(results, job.choices_per_prompt)))

    async def _generate(self, job: Completion, request: Request) -> Events:
        """Each choice's events as they come. However this ends, the slots are freed."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event]]()

        def deliver(index: int, event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(events.put_nowait, (index, event))

        async def watch_client() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            events.put_nowait((0, ApiError(499, "the client went away")))

        for index, generation in enumerate(job.generations):
            generation.listener, generation.reports_progress = partial(deliver, index), job.stream
        watcher, unfinished = asyncio.create_task(watch_client()), len(job.generations)
        try:
            self._model.engine().start(*job.generations)
            while unfinished:
                index, event = await events.get()
                if isinstance(event, BaseException):
                    raise event
                assert not isinstance(event, Paused)  # only Python streams pause
                unfinished -= isinstance(event, Result)
                yield index, event
        finally:
            watcher.cancel()
            for generation in job.generations:
                generation.cancel()

    async def _embed(self, request: Request) -> Response:
        inputs, as_base64 = await run_in_threadpool(parse_embedding, await read_json(request), self._model)
        data: list[dict[str, object]] = []
        while len(data) < len(inputs) and not await request.is_disconnected():
            for vector in await run_in_threadpool(self._llm.embed, inputs[len(data) :][:_EMBED_PIECE]):
                value = base64.b64encode(vector.astype("<f4")).decode() if as_base64 else vector.tolist()
                data.append({"object": "embedding", "index": len(data), "embedding": value})
        tokens = sum(map(len, inputs))
        totals = {"prompt_tokens": tokens, "total_tokens": tokens}
        return Json({"object": "list", "data": data, "model": self._card["id"], "usage": totals})


async def _server_sent(job: Completion, reply: Reply, events: Events, chat: bool) -> AsyncIterator[str]:
    def frame(value: object) -> str:
        return f"data: {json.dumps(value)}\n\n"

    finished: dict[int, Result] = {}
    try:
        async with contextlib.aclosing(events):
            for index in range(len(job.generations) * chat):
                yield frame(reply.wrap([reply.opening(index)]))
            async for index, event in events:
                if isinstance(event, Result):
                    finished[index] = event
                yield frame(reply.wrap([reply.choice(index, event)]))
    except (ApiError, TernaryError) as error:
        yield frame(_as_api_error(error).body)
        return
    if job.stream_usage:
        yield frame(reply.wrap([], usage=usage([finished[i] for i in sorted(finished)], job.choices_per_prompt)))
    yield "data: [DONE]\n\n"


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TernaryError):
        return ApiError(
            503 if isinstance(error, ClosedError) else 500 if isinstance(error, ModelError) else 400, str(error)
        )
    return ApiError(500, "the server failed; its log has the cause")


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.url.path}; the API is under /v1"
        )
    return _as_api_error(error).response()
