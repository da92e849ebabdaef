"""From generation events to OpenAI's completion objects."""

import dataclasses
import time
import uuid
from collections.abc import AsyncIterator, Iterable

from ternary.engine.loaded import LoadedModel
from ternary.engine.results import CallDelta, Progress, Result, TokenLogprob
from ternary.server.completions import Completion
from ternary.server.errors import ApiError
from ternary.server.fields import Fields
from ternary.server.logprobs import Logprobs, TextOffsets, joined
from ternary.server.running import Running
from ternary.server.sending import event

_FINISH_REASONS = {
    **dict.fromkeys(("eos", "stop"), "stop"),
    **dict.fromkeys(("length", "context", "loop"), "length"),
    "tool_calls": "tool_calls",
}


class Reply:
    """One request's response, whole or in chunks. `prompt_scores` are those of each echoed prompt, if it asks."""

    def __init__(self, model: LoadedModel, name: str, job: Completion, prompt_scores: list[list[TokenLogprob]]) -> None:
        chat, stream = job.chat, job.stream
        self._job, self._prompt_scores, self._logprobs = job, prompt_scores, Logprobs(model)
        self._offsets = [TextOffsets(len(text)) for text in job.prompt_texts for _ in range(job.choices_per_prompt)]
        self._envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": ("chat.completion.chunk" if stream else "chat.completion") if chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }

    def whole(self, results: list[Result]) -> Fields:
        choices = (self._whole_choice(index, result) for index, result in enumerate(results))
        return {**self._envelope, "choices": choices, "usage": usage(self._job, results), **extras(results)}

    async def stream(self, running: Running) -> AsyncIterator[Iterable[str]]:
        job = self._job
        for index in range(len(job.generations) if job.chat or job.echo else 0):
            opening = {"delta": {"role": "assistant", "content": ""}} if job.chat else self._echo(index)
            yield event({**self._envelope, "choices": iter([_choice(index) | opening])}, large=job.echo)
        async for index, update in running.events():
            if isinstance(update, Result):
                nothing: Fields = {"delta": {}} if job.chat else {"text": ""}
                yield self._chunk(index, nothing | self._ending(update), extras([update]))
            else:
                yield self._chunk(index, self._progress(index, update))
        if job.stream_usage:
            results = await running.results()
            yield event(
                {**self._envelope, "choices": [], "usage": usage(job, results), "timings": _timings(results[0])}
            )
        yield ["data: [DONE]\n\n"]

    def failure(self, error: ApiError) -> Iterable[str]:
        return event(error.body)

    def _chunk(self, index: int, choice: Fields, more: Fields | None = None) -> Iterable[str]:
        return event({**self._envelope, "choices": [_choice(index) | choice], **(more or {})})

    def _whole_choice(self, index: int, result: Result) -> Fields:
        logprobs = None if result.logprobs is None else self._described(index, result.logprobs)
        choice: Fields
        if self._job.chat:
            choice = {"message": _message(result), "logprobs": logprobs}
        elif self._job.echo:
            echo = self._echo(index)
            choice = {"text": echo["text"] + result.text, "logprobs": logprobs and joined(echo["logprobs"], logprobs)}
        else:
            choice = {"text": result.text, "logprobs": logprobs}
        return _choice(index) | choice | self._ending(result)

    def _progress(self, index: int, progress: Progress) -> Fields:
        choice: Fields = {"delta": _delta(progress)} if self._job.chat else {"text": progress.text}
        return choice | {"logprobs": self._described(index, progress.logprobs) if progress.logprobs else None}

    def _echo(self, index: int) -> Fields:
        prompt = index // self._job.choices_per_prompt
        text, ids, scores = self._job.prompt_texts[prompt], self._job.generations[index].prompt, self._prompt_scores
        return {"text": text, "logprobs": self._logprobs.of_prompt(text, ids, scores[prompt]) if scores else None}

    def _described(self, index: int, entries: list[TokenLogprob]) -> Fields:
        if self._job.chat:
            return self._logprobs.of_chat(entries)
        return self._logprobs.of_text(entries, self._offsets[index])

    def _ending(self, result: Result) -> Fields:
        dropped = {"dropped_messages": result.dropped_messages} if result.dropped_messages else {}
        return {"finish_reason": finish_reason(self._job, result), **_first_loop([result]), **dropped}


def finish_reason(job: Completion, result: Result) -> str:
    cut_short = job.is_constrained and result.finish_reason == "stop"  # "stop" would promise a reply that fits
    return "length" if cut_short else _FINISH_REASONS[result.finish_reason]


def usage(job: Completion, results: list[Result]) -> Fields:
    prompts = results[:: job.choices_per_prompt]
    prompt, completion = sum(len(r.prompt_tokens) for r in prompts), sum(len(r.tokens) for r in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
        "completion_tokens_details": {"reasoning_tokens": sum(result.reasoning_tokens for result in results)},
    }


def extras(results: list[Result]) -> Fields:
    """The top-level fields that OpenAI lacks."""
    return {"timings": _timings(results[0]), **_first_loop(results)}


def _choice(index: int) -> Fields:
    return {"index": index, "logprobs": None, "finish_reason": None}


def _message(result: Result) -> Fields:
    """Of a message that was continued, only what is new, as in a stream."""
    message = dataclasses.replace(result, continued=None).message
    return message | ({"content": None} if result.tool_calls and not result.text else {})


def _delta(progress: Progress) -> Fields:
    calls = [_call_delta(progress.call)] if progress.call else []
    delta = {"content": progress.text, "reasoning_content": progress.reasoning, "tool_calls": calls}
    return {name: value for name, value in delta.items() if value}


def _call_delta(call: CallDelta) -> Fields:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _timings(result: Result) -> Fields:
    """With llama-server's names."""
    return {
        "cache_n": result.cached_tokens,
        "prompt_n": len(result.prompt_tokens) - result.cached_tokens,
        "prompt_per_second": result.timings.prompt_tokens_per_second,
        "predicted_n": len(result.tokens),
        "predicted_per_second": result.timings.tokens_per_second,
    }


def _first_loop(results: list[Result]) -> Fields:
    return next(({"loop": dataclasses.asdict(result.loop)} for result in results if result.loop), {})
