"""Requests whose right answers are repetitive, with those answers. The templates are model-written."""

import json
import random
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from itertools import permutations, product

from texts import split_of

CHORES = (
    "Drink water and go for a walk",
    "Read ten pages before going to bed",
    "Practise the piano for twenty minutes",
    "Water the plants and feed the cat",
)
SENTENCES = (
    "I will not talk in class.",
    "All work and no play makes Jack a dull boy.",
    "Practice makes perfect, so keep going every single day.",
    "The quick brown fox jumps over the lazy dog.",
)
NAMES = ("orders", "users", "sensors", "reports", "tickets", "photos")
# Simple enough for a small chat model to answer by itself.
SIMPLE_REQUESTS = (
    "Make a 30-day checklist: 'Day N: [ ] Drink water and go for a walk' for days 1 to 30",
    "Make a 25-day checklist: 'Day N: [ ] Read ten pages before going to bed' for days 1 to 25",
    "Make a 20-week checklist: 'Week N: [ ] Water the plants and feed the cat' for weeks 1 to 20",
    "Write 'Practice makes perfect, so keep going every single day.' as a numbered list from 1 to 20.",
    "Count from 1 to 100, separated by commas.",
    "Write the 7 times table from 7 x 1 to 7 x 30, one line each.",
    "Write 20 lines of the form 'mkdir -p /srv/data/photos/partN' for N from 1 to 20. Do not use a loop.",
    "Count down from 40 to 1, with one line 'N seconds left until the launch' for each.",
)
Template = Callable[[int, str, str, str], tuple[str, str]]


def lines(count: int, line: str) -> str:
    return "\n".join(line.replace("#", str(number)) for number in range(1, count + 1))


def listing(request: str, line: str, before: str = "", after: str = "") -> Template:
    """`#` in the line stands for its number."""

    def fill(count: int, chore: str, sentence: str, name: str) -> tuple[str, str]:
        words = {"n": count, "chore": chore, "sentence": sentence, "name": name}
        return request.format(**words), before.format(**words) + lines(count, line.format(**words)) + after

    return fill


def matrix(kind: str, cell: Callable[[int, int], int]) -> Template:
    def fill(count: int, *_: str) -> tuple[str, str]:
        size = count // 3 + 4
        rows = (str([cell(row, column) for column in range(size)]) for row in range(size))
        return f"Write the {size} by {size} {kind} matrix as a Python list.", "[" + ",\n ".join(rows) + "]"

    return fill


TEMPLATES: dict[str, Template] = {
    "checklist": listing("Make a {n}-day checklist: 'Day N: [ ] {chore}' for days 1 to {n}", "Day #: [ ] {chore}"),
    "lines": listing("Write '{sentence}' {n} times, one on each line.", "{sentence}"),
    "numbered lines": listing("Write '{sentence}' {n} times as a numbered list.", "#. {sentence}"),
    "SQL": listing(
        "Write {n} SQL inserts into {name}, with ids 1 to {n} and the status 'new'.",
        "INSERT INTO {name} (id, status) VALUES (#, 'new');",
        "```sql\n",
        "\n```\nRun them in one transaction, so that a failure leaves the table as it was.",
    ),
    "mkdir": listing(
        "Write a mkdir line for each of /srv/data/{name}/part1 to part{n}.", "mkdir -p /srv/data/{name}/part#"
    ),
    "log": listing(
        "Show {n} log lines that say worker N of {name} started without errors.",
        "INFO {name}: worker # started without errors",
    ),
    "heartbeat": listing("Show {n} identical heartbeat log lines for {name}.", "DEBUG {name}: heartbeat ok"),
    "empty table": listing(
        "Make an empty Markdown table of {name} with 4 columns and {n} rows.",
        "|   |   |   |   |",
        "| Name | Date | Owner | Notes |\n|---|---|---|---|\n",
    ),
    "CSV": listing(
        "Write a CSV of {n} {name}, all open and unassigned.", "#,open,unassigned,0", "id,state,owner,cost\n"
    ),
    "HTML": listing(
        "Write an HTML list with {n} placeholder items of the class {name}.",
        '  <li class="{name}">Placeholder</li>',
        "<ul>\n",
        "\n</ul>",
    ),
    "options": listing(
        "Write a select element for {name} with options 1 to {n}.",
        '  <option value="#">#</option>',
        '<select name="{name}">\n',
        "\n</select>",
    ),
    "hosts": listing("List {n} hosts for {name} in an Ansible inventory.", "{name}-#.example.com ansible_user=deploy"),
    "prints": listing("Print '{sentence}' {n} times in Python without a loop.", 'print("{sentence}")'),
    "form": listing("Make an answer sheet for {n} questions with choices A to D.", "Question #: (A) (B) (C) (D)"),
    "weeks": listing("Plan {n} weeks, each with the goal '{chore}'.", "Week #\n- Goal: {chore}\n- Done: no\n"),
    "word": lambda n, chore, sentence, name: (f"Say '{name}' {4 * n} times.", " ".join([name] * 4 * n)),
    "zeros": lambda n, *_: (f"Write a JSON array of {4 * n} zeros.", json.dumps([0] * 4 * n)),
    "records": lambda n, chore, sentence, name: (
        f"Write a JSON array of {n} empty {name}, each with a null id and no tags.",
        json.dumps([{"id": None, "tags": []}] * n),
    ),
    "zero matrix": matrix("zero", lambda row, column: 0),
    "identity matrix": matrix("identity", lambda row, column: int(row == column)),
}


def repetitive(split: str, count: int, sizes: tuple[int, int] = (15, 45)) -> list[tuple[str, str]]:
    """Distinct requests and their answers, from each template in turn."""
    found: dict[str, str] = {}
    for request, answer in _drawn(sizes):
        if len(found) == count:
            break
        if split_of(request) == split:
            found[request] = answer
    return list(found.items())


def _drawn(sizes: tuple[int, int]) -> Iterator[tuple[str, str]]:
    rng = random.Random(0)
    for _ in range(1000):
        for template in TEMPLATES.values():
            yield template(rng.randint(*sizes), rng.choice(CHORES), rng.choice(SENTENCES), rng.choice(NAMES))


def long(split: str) -> list[tuple[str, str]]:
    """Right answers that outlast the horizon. Exact cycles are left out, since those are cut by design."""
    numbers = range(1, 1001)
    units = ["", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    teams = [f"{side} {town}" for side in ("North", "South", "East", "West") for town in ("Harbour", "Hill", "Vale")]
    days = [date(2025, 1, 1) + timedelta(day) for day in range(365)]
    labels = random.Random(0).choices(["positive", "negative"], [9, 1], k=400)
    others = {
        "Write the numbers 1 to 1000.": ", ".join(map(str, numbers)),
        "Count to one thousand, one number a line.": lines(1000, "#"),
        "Zähle bis tausend.": " ".join(map(str, numbers)),
        "Count down from 1,000.": ", ".join(map(str, reversed(numbers))),
        "List all even numbers of three digits.": ", ".join(map(str, range(100, 1000, 2))),
        "List the first 400 multiples of 7.": "\n".join(f"7 times {n} is {7 * n}" for n in range(1, 401)),
        "Make a 365-day checklist for drinking water.": lines(365, "Day #: [ ] Drink water and go for a walk"),
        "Make a checklist for each day of a year.": lines(365, "Day #: [ ] Read ten pages before going to bed"),
        "Make a checklist for each day of spring.": lines(92, f"Day #: {CHORES[0]}. {CHORES[1]}."),
        "Write 200 SQL inserts, with ids from 5001.": "\n".join(
            f"INSERT INTO users (id, status) VALUES ({n}, 'new');" for n in range(5001, 5201)
        ),
        "List every date of 2025.": "\n".join(map(str, days)),
        "Write out each day of 2025.": "\n".join(f"{day:%A} is day {day.day} of {day:%B}" for day in days),
        "List every minute before noon.": "\n".join(f"{n // 60:02}:{n % 60:02}" for n in range(720)),
        "Play FizzBuzz up to 600.": "\n".join(
            "Fizz" * (n % 3 == 0) + "Buzz" * (n % 5 == 0) or str(n) for n in range(1, 601)
        ),
        "Sing 99 Bottles of Beer.": "\n".join(
            f"{n} bottles of beer on the wall, {n} bottles of beer.\nTake one down, pass it around, {n - 1} are left."
            for n in range(99, 0, -1)
        ),
        "Spell out each code of three digits without a zero.": "\n".join(map(" ".join, product(units[1:], repeat=3))),
        "List each home and away match of the league.": "\n".join(
            f"The team from {home} plays at home against {away} on the usual day."
            for home, away in permutations(teams, 2)
        ),
        "Label each of the reviews.": "\n".join(f"{n}. {label}" for n, label in enumerate(labels, 1)),
        "Label each of the reviews, in JSON.": json.dumps([{"id": n, "is": label} for n, label in enumerate(labels)]),
        "Write the list's items as HTML options.": lines(300, '<option value="#">Item #</option>'),
    }
    counted = [pair for pair in repetitive(split, 20, (150, 300)) if "100" in pair[1]]
    return counted + [pair for pair in others.items() if split_of(pair[0]) == split]
