"""From generation events to OpenAI's response objects. Long arrays are iterators, made as they are sent."""

import codecs
import dataclasses
import time
import uuid
from collections.abc import Iterator
from typing import Any

from ternary.engine.loaded import LoadedModel
from ternary.engine.results import Progress, Result, TokenLogprob
from ternary.server.parsing import Completion

Object = dict[str, Any]
_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length", "loop": "length"}


class Reply:
    """One request's response, whole or in chunks."""

    def __init__(self, model: LoadedModel, name: str, job: Completion) -> None:
        chat, stream = job.chat, job.stream
        self._model, self._job, self._chat, self._stream = model, job, chat, stream
        self._offsets = list(map(TextOffsets, job.text_starts))
        self._spellings: dict[int, bytes] = {}
        self._envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": ("chat.completion.chunk" if stream else "chat.completion") if chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }

    def whole(self, results: list[Result]) -> Object:
        choices = (self._choice(index, result) for index, result in enumerate(results))
        return {**self._envelope, "choices": choices, "usage": self._usage(results), **_extras(results)}

    def opening(self, index: int) -> Object:
        delta = {"role": "assistant", "content": ""}
        return {
            **self._envelope,
            "choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}],
        }

    def chunk(self, index: int, event: Progress | Result) -> Object:
        extras = _extras([event]) if isinstance(event, Result) else {}
        return {**self._envelope, "choices": [self._choice(index, event)], **extras}

    def usage_chunk(self, results: list[Result]) -> Object:
        return {**self._envelope, "choices": [], "usage": self._usage(results), "timings": _timings(results[0])}

    def _choice(self, index: int, event: Progress | Result) -> Object:
        repeats = self._stream and isinstance(event, Result)  # its text has already been sent
        text, logprobs = ("", None) if repeats else (event.text, event.logprobs)
        choice: Object = {"index": index, "logprobs": None, "finish_reason": None}
        if not self._chat:
            choice["text"] = text
        elif self._stream:
            choice["delta"] = {"content": text} if text else {}
        else:
            choice["message"] = {"role": "assistant", "content": text}
        if logprobs or (logprobs is not None and not self._stream):
            choice["logprobs"] = self._chat_logprobs(logprobs) if self._chat else self._text_logprobs(index, logprobs)
        if isinstance(event, Result):
            cut_short = self._job.has_schema and event.finish_reason == "stop"  # "stop" would promise whole JSON
            choice["finish_reason"] = "length" if cut_short else _FINISH_REASONS[event.finish_reason]
            choice |= _first_loop([event])
            if event.dropped_messages:
                choice["dropped_messages"] = event.dropped_messages
        return choice

    def _chat_logprobs(self, entries: list[TokenLogprob]) -> Object:
        def described(token: int, logprob: float) -> Object:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        return {
            "content": (
                {**described(entry.token, entry.logprob), "top_logprobs": [described(*pair) for pair in entry.top]}
                for entry in entries
            )
        }

    def _text_logprobs(self, index: int, entries: list[TokenLogprob]) -> Object:
        def offsets() -> Iterator[int]:
            tokenizer = self._model.tokenizer
            for entry in entries:
                yield self._offsets[index].add(tokenizer.piece(entry.token) if entry.token < len(tokenizer) else b"")

        return {
            "tokens": (self._name(entry.token) for entry in entries),
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": map(self._alternatives, entries),
            "text_offset": offsets(),
        }

    def _alternatives(self, entry: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the sampled one. Of two with one name, the sampled or else the likelier stands."""
        named: dict[str, float] = {}
        for token, logprob in entry.top:
            named.setdefault(self._name(token), logprob)
        return named | {self._name(entry.token): entry.logprob}

    def _bytes(self, token: int) -> bytes:
        if token not in self._spellings:
            tokenizer = self._model.tokenizer
            self._spellings[token] = tokenizer.spelling(token) if token < len(tokenizer) else b""
        return self._spellings[token]

    def _name(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")

    def _usage(self, results: list[Result]) -> Object:
        prompts = results[:: self._job.choices_per_prompt]
        prompt, completion = sum(len(r.prompt_tokens) for r in prompts), sum(len(r.tokens) for r in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
        }


class TextOffsets:
    """Where each token stands in the prompt followed by the reply: at the character that holds its first byte."""

    def __init__(self, start: int) -> None:
        self._characters, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, piece: bytes) -> int:
        self._characters += len(self._decoder.decode(piece[:1]))
        unfinished, _ = self._decoder.getstate()
        offset = self._characters - 1 if piece and not unfinished else self._characters
        self._characters += len(self._decoder.decode(piece[1:]))
        return offset


def _extras(results: list[Result]) -> Object:
    return {"timings": _timings(results[0]), **_first_loop(results)}


def _timings(result: Result) -> Object:
    """With llama-server's names."""
    return {
        "cache_n": result.cached_tokens,
        "prompt_n": len(result.prompt_tokens) - result.cached_tokens,
        "prompt_per_second": result.timings.prompt_tokens_per_second,
        "predicted_n": len(result.tokens),
        "predicted_per_second": result.timings.tokens_per_second,
    }


def _first_loop(results: list[Result]) -> Object:
    return next(({"loop": dataclasses.asdict(result.loop)} for result in results if result.loop), {})
