"""Embedding requests and their replies."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ternary.engine.loaded import LoadedModel
from ternary.engine.thread import Engine
from ternary.evaluation import vectors
from ternary.model.graph import BATCH_TOKENS
from ternary.server.errors import ApiError
from ternary.server.fields import Fields, read_fields, refuse_the_rest, take, take_texts, token_ids
from ternary.server.queues import MAX_BODY_BYTES
from ternary.server.sharing import Sharing

MAX_INPUTS = 2048


@dataclass
class Embedding:
    as_base64: bool = False
    inputs: list[np.ndarray] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.inputs))


def parse_embedding(body: bytes, job: Embedding, model: LoadedModel) -> Iterator[None]:
    """Fills `job` in steps, between which it can be dropped."""
    fields = read_fields(body)
    texts, encoding = take_texts(fields, "input", MAX_INPUTS), take(fields, "encoding_format", str, "float")
    prefix = take(fields, "prefix", str, "")
    _check_inputs(texts, prefix, take(fields, "own_token_ids", bool, False))
    if encoding not in ("float", "base64"):
        raise ApiError(400, "encoding_format must be float or base64", "encoding_format")
    if take(fields, "dimensions", int, model.config.width) != model.config.width:
        raise ApiError(400, f"dimensions can only be the model's own, {model.config.width}", "dimensions")
    refuse_the_rest(fields)
    job.as_base64 = encoding == "base64"
    for index, text in enumerate(texts):
        if index:
            yield
        if not (ids := token_ids(model, prefix + text if prefix else text, model.embedding_ids)):
            raise ApiError(400, f"input {index} is empty, so it has no vector", "input")
        job.inputs.append(np.array(ids, np.int32))  # compact, as it may wait long


def _check_inputs(texts: list[object], prefix: str, own_token_ids: bool) -> None:
    if not all(isinstance(text, str | list) for text in texts):
        raise ApiError(400, "each input must be a string or an array of token ids", "input")
    has_ids = any(isinstance(text, list) for text in texts)
    if has_ids and not own_token_ids:
        raise ApiError(
            400,
            "input holds token ids, and another tokenizer's would give wrong vectors. Send text: in LangChain, set "
            "OpenAIEmbeddings(check_embedding_ctx_length=False). If they are this model's, add own_token_ids: true",
            "input",
        )
    if has_ids and prefix:
        raise ApiError(400, "a prefix goes only before text, not before token ids", "prefix")
    if len(prefix) * len(texts) > MAX_BODY_BYTES:
        raise ApiError(
            400, f"the prefix, once for each input, is over the limit of {MAX_BODY_BYTES} characters", "prefix"
        )


async def embed(job: Embedding, sharing: Sharing, engine: Engine, pooling: vectors.Pooling | None) -> list[np.ndarray]:
    def work(engine: Engine, piece: list[np.ndarray]) -> np.ndarray:
        return vectors.embed(engine, [ids.tolist() for ids in piece], pooling, normalize=True)

    return [vector for found in await sharing.map(engine, work, _pieces(job.inputs), job.tokens) for vector in found]


def _pieces(inputs: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Runs of inputs that fit in one pass, or a longer input alone."""
    start = tokens = 0
    for index, ids in enumerate(inputs):
        if tokens and tokens + len(ids) > BATCH_TOKENS:
            yield inputs[start:index]
            start, tokens = index, 0
        tokens += len(ids)
    yield inputs[start:]


def embedding_reply(job: Embedding, found: list[np.ndarray], name: str) -> Fields:
    def item(index: int, vector: np.ndarray) -> Fields:
        value = base64.b64encode(vector.astype("<f4").tobytes()).decode() if job.as_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": value}

    data = (item(index, vector) for index, vector in enumerate(found))
    usage = {"prompt_tokens": job.tokens, "total_tokens": job.tokens}
    return {"object": "list", "data": data, "model": name, "usage": usage}
