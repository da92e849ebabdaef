"""The endpoints."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from ggufio import GGUFError
from ternary.engine.loaded import LoadedModel
from ternary.engine.results import Result, TokenLogprob
from ternary.errors import TernaryError
from ternary.llm import LLM
from ternary.server import tokens
from ternary.server.chat_page import PAGE_FILES, page_file
from ternary.server.completions import Completion, parse_completion
from ternary.server.embedding import Embedding, embed, embedding_reply, parse_embedding
from ternary.server.errors import ApiError, Json, as_api_error
from ternary.server.fields import Fields
from ternary.server.logprobs import score_prompt
from ternary.server.queues import Endpoint, Queue, Uploads
from ternary.server.replies import Reply, usage
from ternary.server.responses import ResponseJob, ResponseReply, parse_response
from ternary.server.running import Running
from ternary.server.sending import send_events, send_json
from ternary.server.settings import Settings
from ternary.server.sharing import Sharing
from ternary.server.workers import Workers

_LARGE_BODY_BYTES = 64 << 10


class Service:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._settings, self._model, self._engine = settings, llm.loaded, llm.loaded.engine()
        self._models = dict.fromkeys(settings.aliases or [llm.path.stem], self._model)
        self._name = self._embedder_name = next(iter(self._models))
        self._embedder = self._model
        if second := settings.embedding_model:
            taken = second.path.stem in self._models
            self._embedder_name, self._embedder = second.path.stem + "-embedding" * taken, second.loaded
            self._models[self._embedder_name] = self._embedder
        self._started = int(time.time())
        self._parsers, self._writers = Workers(4), Workers(1)
        uploads, completions, embeddings, tokenizing = Uploads(), Queue(self._model.slots), Queue(1), Queue(1)
        self._sharing = Sharing(self._engine, lambda: completions.taken > 0)
        questions = {"/health": self._health, "/models": self._list_models, "/models/{name:path}": self._one_model}
        work = {
            "/completions": Endpoint(partial(self._complete, False), uploads, completions),
            "/chat/completions": Endpoint(partial(self._complete, True), uploads, completions),
            "/responses": Endpoint(self._respond, uploads, completions),
            "/embeddings": Endpoint(self._embed, uploads, embeddings),
            "/tokenize": Endpoint(partial(self._convert, tokens.tokenize), uploads, tokenizing),
            "/detokenize": Endpoint(partial(self._convert, tokens.detokenize), uploads, tokenizing),
        }
        routes = [Route(path, page_file) for path in PAGE_FILES]
        for prefix in ("/v1", ""):
            routes += [Route(prefix + path, answer) for path, answer in questions.items()]
            routes += [Route(prefix + path, endpoint, methods=["POST"]) for path, endpoint in work.items()]
        handlers = dict.fromkeys((ApiError, TernaryError, HTTPException, Exception), _explain)
        self.app = Starlette(routes=routes, exception_handlers=handlers)

    def _check_health(self) -> None:
        for model in {self._model, self._embedder}:
            if not model.engine().healthy:
                raise ApiError(503, "the model's engine has stopped")
            try:
                model.file.check_unchanged()
            except GGUFError as error:
                raise ApiError(503, "the model's file was changed, so the server has to be started again") from error

    async def _health(self, request: Request) -> Response:
        self._check_health()
        return Json({"status": "ok"})

    async def _list_models(self, request: Request) -> Response:
        return Json({"object": "list", "data": list(map(self._card, self._models))})

    async def _one_model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self._models:
            raise ApiError(404, f"there is no such model here, only {', '.join(map(repr, self._models))}", "model")
        return Json(self._card(name))

    def _card(self, name: str) -> Fields:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "ternary"}

    def _find_model(self, name: str | None) -> LoadedModel:
        return self._models.get(name or "", self._model)

    async def _parse(self, steps: Iterator[None], body: bytes) -> None:
        self._check_health()
        await self._parsers.collect(steps, _is_large(body))

    async def _complete(self, chat: bool, body: bytes, send: Send) -> str:
        job = Completion(chat)
        await self._parse(parse_completion(body, job, self._model, self._settings), body)
        return await self._generate(job, Reply(self._model, self._name, job, await self._score_prompts(job)), send)

    async def _respond(self, body: bytes, send: Send) -> str:
        job = ResponseJob()
        await self._parse(parse_response(body, job, self._model, self._settings), body)
        return await self._generate(job, ResponseReply(self._name, job), send)

    async def _score_prompts(self, job: Completion) -> list[list[TokenLogprob]]:
        if not job.echo or job.options.logprobs is None:
            return []
        prompts = [generation.prompt for generation in job.generations[:: job.choices_per_prompt]]
        work = partial(score_prompt, job.options.logprobs)
        return await self._sharing.map(self._engine, work, prompts, sum(map(len, prompts)))

    async def _generate(self, job: Completion, reply: Reply | ResponseReply, send: Send) -> str:
        with Running(self._engine, job.generations, job.stream) as running:
            if not job.stream:
                await send_json(send, reply.whole(await running.results()), self._writers)
            elif error := await send_events(send, reply.stream(running), reply.failure):
                return f"the stream ended with the error {error.status}"
            return _outcome(job, await running.results())

    async def _embed(self, body: bytes, send: Send) -> str:
        job = Embedding()
        await self._parse(parse_embedding(body, job, self._embedder), body)
        found = await embed(job, self._sharing, self._embedder.engine(), self._settings.pooling)
        await send_json(send, embedding_reply(job, found, self._embedder_name), self._writers)
        return f"{job.tokens} tokens in"

    async def _convert(
        self, convert: Callable[[bytes, tokens.FindModel], Iterator[Fields]], body: bytes, send: Send
    ) -> None:
        self._check_health()
        (reply,) = await self._parsers.collect(convert(body, self._find_model), _is_large(body))
        await send_json(send, reply, self._writers)


def _is_large(body: bytes) -> bool:
    return len(body) > _LARGE_BODY_BYTES


def _outcome(job: Completion, results: list[Result]) -> str:
    counts, reasons = usage(job, results), sorted({result.finish_reason for result in results})
    read = f"{counts['prompt_tokens']} tokens in ({counts['prompt_tokens_details']['cached_tokens']} cached)"
    return f"{read}, {counts['completion_tokens']} out, {'/'.join(reasons)}"


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        endpoints = "chat/completions, responses, completions, embeddings, tokenize and detokenize"
        cause = f"{error.detail}: {request.method} {request.url.path}"
        error = ApiError(error.status_code, f"{cause}; under /v1, GET models, or POST to {endpoints}")
    return as_api_error(error).response()
