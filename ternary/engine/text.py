"""From token bytes to text that is safe to show: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Iterator, Sequence


class TextFilter:
    """Control tokens add no text. Only a stop string that spells one whole can see it."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._longest = stops, max(map(len, stops), default=0)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # might be the start of a stop string
        self._controls: list[tuple[int, str]] = []  # where in the held text each one came, and its spelling
        self.stopped = False

    def push(self, piece: bytes, control: str = "") -> str:
        """Takes a token's bytes, or a control token's spelling."""
        text = self._held + self._decoder.decode(piece)
        if not self._stops:
            return text
        if control and any(control in stop for stop in self._stops):
            self._controls = [*self._controls[-self._longest :], (len(text), control)]
        views = list(self._views(text))
        found = [places[start] for view, places, stops in views for stop in stops if (start := view.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = min(places[unfinished_stop(view, stops)] for view, places, stops in views)
        self._held = text[safe:]
        self._controls = [(place - safe, spelling) for place, spelling in self._controls if place >= safe]
        return text[:safe]

    def flush(self) -> str:
        """What was held back. Half a character is dropped."""
        held, self._held = self._held, ""
        return held

    def _views(self, text: str) -> Iterator[tuple[str, Sequence[int], Sequence[str]]]:
        """Ways to read the text: the reading, where in the text each of its positions is, and the stops to look for."""
        yield text, range(len(text) + 1), self._stops
        if self._controls:
            spelled, places = text, list(range(len(text) + 1))
            for place, spelling in reversed(self._controls):
                spelled = spelled[:place] + spelling + spelled[place:]
                places[place:place] = [place] * len(spelling)
            spellings = {spelling for _, spelling in self._controls}
            yield spelled, places, [stop for stop in self._stops if any(map(stop.__contains__, spellings))]


def unfinished_stop(text: str, stops: Sequence[str]) -> int:
    """Where the longest end of the text starts that a stop string begins with."""
    for start in range(len(text)):
        end = text[start:]
        if any(stop.startswith(end) for stop in stops):
            return start
    return len(text)
