"""From token bytes to text that is safe to show: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence


class TextFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # might be the start of a stop string
        self.stopped = False

    def push(self, piece: bytes) -> str:
        text = self._held + self._decoder.decode(piece)
        found = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back. Half a character is dropped."""
        held, self._held = self._held, ""
        return held
