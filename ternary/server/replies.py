"""From generation events to OpenAI's response objects."""

import dataclasses
import time
import uuid
from typing import Any

from ternary.engine.loaded import LoadedModel
from ternary.engine.results import Progress, Result, TokenLogprob

Object = dict[str, Any]
_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length", "loop": "length"}


class Reply:
    """One request's response, whole or in chunks."""

    def __init__(self, model: LoadedModel, name: str, chat: bool, stream: bool) -> None:
        self._model, self._chat, self._stream = model, chat, stream
        self._offsets: dict[int, int] = {}  # for each choice, the characters that its log-probabilities have covered
        self._envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": ("chat.completion.chunk" if stream else "chat.completion") if chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }

    def wrap(self, choices: list[Object], **more: Any) -> Object:
        """`loop` stands in each choice, and at the top for the first choice that has one."""
        loop = next((choice["loop"] for choice in choices if choice.get("loop")), None)
        return {**self._envelope, "choices": choices, **more, **({"loop": loop} if loop else {})}

    def opening(self, index: int) -> Object:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def choice(self, index: int, event: Progress | Result) -> Object:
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
            choice["finish_reason"] = _FINISH_REASONS[event.finish_reason]
            if event.loop:
                choice["loop"] = dataclasses.asdict(event.loop)
            if event.dropped_messages:
                choice["dropped_messages"] = event.dropped_messages
        return choice

    def _chat_logprobs(self, entries: list[TokenLogprob]) -> Object:
        def described(token: int, logprob: float) -> Object:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        return {
            "content": [
                {**described(entry.token, entry.logprob), "top_logprobs": [described(*pair) for pair in entry.top]}
                for entry in entries
            ]
        }

    def _text_logprobs(self, index: int, entries: list[TokenLogprob]) -> Object:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets.get(index, 0))
            # A character counts at its first byte.
            self._offsets[index] = offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in self._bytes(entry.token))
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._name(token): logprob for token, logprob in entry.top} for entry in entries],
            "text_offset": offsets,
        }

    def _bytes(self, token: int) -> bytes:
        tokenizer = self._model.tokenizer
        return tokenizer.spelling(token) if token < len(tokenizer) else b""

    def _name(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")


def usage(results: list[Result], choices_per_prompt: int) -> Object:
    prompts = results[::choices_per_prompt]
    prompt, completion = sum(len(r.prompt_tokens) for r in prompts), sum(len(r.tokens) for r in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
    }
