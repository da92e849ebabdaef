"""What the caller is given. A chosen token is held first, since it may yet be taken back as part of a loop."""

from collections import deque
from dataclasses import replace

from ternary.engine.results import CallDelta, Progress, TokenLogprob, ToolCall


class Delivery:
    """The result and the reports all come from the released tokens, so they always agree."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self._held = deque[tuple[int, TokenLogprob | None, list[Progress]]]()
        self._texts, self._thoughts = list[str](), list[str]()
        self._calls: list[list[CallDelta]] = []
        self._reported_logprobs = 0

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def reasoning(self) -> str:
        return "".join(self._thoughts)

    @property
    def calls(self) -> list[ToolCall]:
        return [
            ToolCall(deltas[0].id or "", deltas[0].name or "", "".join(delta.arguments for delta in deltas))
            for deltas in self._calls
        ]

    def hold(self, token: int, logprob: TokenLogprob | None, parts: list[Progress]) -> None:
        """`parts` is what the token adds to the reply."""
        self._held.append((token, logprob, parts))

    def release(self, length: int | None) -> list[Progress]:
        """Give out held tokens until there are `length` in all, or with None until none is held."""
        reports: list[Progress] = []
        while self._held and (length is None or len(self.tokens) < length):
            token, logprob, parts = self._held.popleft()
            self.tokens.append(token)
            if logprob:
                self.logprobs.append(logprob)
            reports += map(self._report, parts)
        return reports

    def drop_held(self) -> None:
        self._held.clear()

    def flush(self, parts: list[Progress]) -> list[Progress]:
        """The last reports, if anything is left for them."""
        if not parts and len(self.logprobs) > self._reported_logprobs:
            parts = [Progress("", [])]
        return list(map(self._report, parts))

    def _report(self, part: Progress) -> Progress:
        if part.call:
            if part.call.index == len(self._calls):
                self._calls.append([])
            self._calls[-1].append(part.call)
        elif part.reasoning:
            self._thoughts.append(part.reasoning)
        else:
            self._texts.append(part.text)
        logprobs, self._reported_logprobs = self.logprobs[self._reported_logprobs :], len(self.logprobs)
        return replace(part, logprobs=logprobs) if logprobs else part
