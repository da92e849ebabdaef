"""Requests whose right answers are repetitive, with those answers. The templates are model-written."""

import json
import random
from collections.abc import Callable, Iterator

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


def repetitive(split: str, count: int) -> list[tuple[str, str]]:
    """Distinct requests and their answers, from each template in turn."""
    found: dict[str, str] = {}
    for request, answer in _drawn():
        if len(found) == count:
            break
        if split_of(request) == split:
            found[request] = answer
    return list(found.items())


def _drawn() -> Iterator[tuple[str, str]]:
    rng = random.Random(0)
    for _ in range(1000):
        for template in TEMPLATES.values():
            yield template(rng.randint(15, 45), rng.choice(CHORES), rng.choice(SENTENCES), rng.choice(NAMES))
