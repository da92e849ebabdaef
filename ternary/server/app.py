"""The endpoints."""

import time
from collections.abc import AsyncIterator
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from ggufio import GGUFError
from ternary.errors import TernaryError
from ternary.llm import LLM
from ternary.server.chat_page import PAGE_FILES, page_file
from ternary.server.embedding import Embedder, embedding_reply
from ternary.server.errors import ApiError, Json, as_api_error
from ternary.server.parsing import Completion, Embedding, Fields, parse_completion, parse_embedding
from ternary.server.queues import Endpoint, Queue, Uploads
from ternary.server.replies import Reply
from ternary.server.running import Running
from ternary.server.sending import send_events, send_json
from ternary.server.workers import Workers

_LARGE_BODY_BYTES = 64 << 10


class Service:
    def __init__(self, llm: LLM, defaults: Fields) -> None:
        """`defaults` are generation options for the requests that do not give them."""
        self._llm, self._model, self._engine, self._defaults = llm, llm.loaded, llm.loaded.engine(), defaults
        self._name = llm.path.stem
        self._card = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "ternary"}
        self._parsers, self._writers = Workers(4), Workers(1)
        uploads, completions, embeddings = Uploads(), Queue(self._model.slots), Queue(1)
        self._embedder = Embedder(self._engine, lambda: completions.taken > 0)
        work = {
            "/v1/completions": Endpoint(partial(self._complete, False), uploads, completions),
            "/v1/chat/completions": Endpoint(partial(self._complete, True), uploads, completions),
            "/v1/embeddings": Endpoint(self._embed, uploads, embeddings),
        }
        self.app = Starlette(
            routes=[
                *(Route(path, page_file) for path in PAGE_FILES),
                Route("/health", self._health),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._one_model),
                *(Route(path, endpoint, methods=["POST"]) for path, endpoint in work.items()),
            ],
            exception_handlers=dict.fromkeys((ApiError, TernaryError, HTTPException, Exception), _explain),
        )

    def _check_health(self) -> None:
        if not self._engine.healthy:
            raise ApiError(503, "the model's engine has stopped")
        try:
            self._model.file.check_unchanged()
        except GGUFError as error:
            raise ApiError(503, "the model's file was changed, so the server has to be started again") from error

    async def _health(self, request: Request) -> Response:
        self._check_health()
        return Json({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        return Json({"object": "list", "data": [self._card]})

    async def _one_model(self, request: Request) -> Response:
        if request.path_params["name"] != self._name:
            raise ApiError(404, f"the only model here is {self._name!r}", "model")
        return Json(self._card)

    async def _complete(self, chat: bool, body: bytes, send: Send) -> None:
        self._check_health()
        job = Completion(chat)
        await self._parsers.collect(parse_completion(body, job, self._model, self._defaults), _is_large(body))
        reply = Reply(self._model, self._name, job)
        with Running(self._engine, job.generations, job.stream) as running:
            if job.stream:
                await send_events(send, _chunks(job, reply, running))
            else:
                await send_json(send, reply.whole(await running.results()), self._writers)

    async def _embed(self, body: bytes, send: Send) -> None:
        self._check_health()
        job = Embedding()
        await self._parsers.collect(parse_embedding(body, job, self._model), _is_large(body))
        found = await self._embedder.embed(job.inputs)
        await send_json(send, embedding_reply(job, found, self._name), self._writers)


def _is_large(body: bytes) -> bool:
    return len(body) > _LARGE_BODY_BYTES


async def _chunks(job: Completion, reply: Reply, running: Running) -> AsyncIterator[object]:
    for index in range(len(job.generations) * job.chat):
        yield reply.opening(index)
    async for index, event in running.events():
        yield reply.chunk(index, event)
    if job.stream_usage:
        yield reply.usage_chunk(await running.results())


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.url.path}; the API is under /v1"
        )
    return as_api_error(error).response()
