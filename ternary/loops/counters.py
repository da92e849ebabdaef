"""Numbers that go up or down in even steps, and whether the prompt gives them somewhere to go."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from functools import cached_property

MOST_PER_ROW = 8  # numbers from one value of a counter to the next
MOST_STEPS = 10_000  # a number further off is not what the counter is making for
# Dates are in many prompts and chat templates, and seldom say how many rows are wanted.
YEARS, MOST_STEPS_TO_YEAR = frozenset(range(1900, 2100)) - {2000}, 1000
MOST_ROUNDS = 12  # of a counter that starts again, as days do in each month
UNASKED_ROWS, FEWEST_ASKED = 1000, 10

NUMBER = re.compile(rb"\d{1,18}")
GROUPED_NUMBER = re.compile(rb"\b\d{1,3}(?:[,. ]\d{3}){1,5}\b")
# The most that a word may stand for: "hundred" may be part of "nine hundred".
NUMBER_WORDS = {b"hundred": 1000, b"thousand": 10_000, "百".encode(): 1000, "千".encode(): 10_000}
DAYS, DAYS_OF_A_YEAR = re.compile(rb"\bda(?:y|ily|te)"), 366


class Counters:
    """Follows the numbers of a text. `prompt` gives its prompt in lower case, and is called only if there is need."""

    def __init__(self, prompt: Callable[[], bytes]) -> None:
        self._prompt = prompt
        self._numbers = deque[int](maxlen=3 * MOST_PER_ROW)  # newest first
        self._count = 0
        self._latest: deque[tuple[int, int, int] | None] = deque(maxlen=MOST_PER_ROW)  # value, step, rows so far

    def is_recent(self, number: int) -> bool:
        return number in self._numbers

    def push(self, number: int) -> bool:
        """Takes the next number, and says whether it is at least a counter's third step."""
        numbers, counter = self._numbers, None
        self._count += 1
        for lag in range(1, len(numbers) // 3 + 1):
            last, second = numbers[lag - 1], numbers[2 * lag - 1]
            if (step := number - last) and step == last - second == second - numbers[3 * lag - 1]:
                counter = number, step, self._count // lag
                break
        numbers.appendleft(number)
        self._latest.append(counter)
        return counter is not None

    def is_heading_somewhere(self) -> bool:
        """Whether a counter, or the number of its rows, is still below a number that the prompt names."""
        return any(self._is_short(*counter) for counter in self._latest if counter)

    def has_overrun(self) -> bool:
        """Whether a counter has more rows than a number that the prompt names, or than anyone leaves unsaid."""
        least = next((number for number in self._named if number >= FEWEST_ASKED), UNASKED_ROWS)
        return any(rows > min(least, UNASKED_ROWS) for _, _, rows in filter(None, self._latest))

    def _is_short(self, value: int, step: int, rows: int) -> bool:
        for position, stride in ((value, abs(step)), (rows, 1)):
            first = bisect_left(self._targets, max(position + 1, rows // MOST_ROUNDS))
            for target in self._targets[first : first + len(YEARS) + 1]:
                if target - position <= stride * (MOST_STEPS_TO_YEAR if target in YEARS else MOST_STEPS):
                    return True
        return False

    @cached_property
    def _named(self) -> list[int]:
        text = self._prompt()
        numbers = set(map(int, NUMBER.findall(text)))
        numbers.update(int(b"".join(NUMBER.findall(groups))) for groups in GROUPED_NUMBER.findall(text))
        numbers.update(number for word, number in NUMBER_WORDS.items() if word in text)
        if b"year" in text and DAYS.search(text):
            numbers.add(DAYS_OF_A_YEAR)
        return sorted(numbers)

    @cached_property
    def _targets(self) -> list[int]:
        """An answer may also have a row for each of the prompt's lines."""
        return sorted({*self._named, self._prompt().count(b"\n") + 1})
