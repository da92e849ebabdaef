"""Where later prompts are likely to part from this one. A recurrent state keeps checkpoints there."""

from collections.abc import Collection, Sequence

_LEAST_SAVING = 8  # tokens; fewer are read again about as fast as a state is copied
_LONGEST_OPENING = 32  # of a reply, in a chat template
_STEPS_BACK = (32, 256, 2048)


def choose_marks(prompt: Sequence[int], start: int, shared: int, turn_ends: Collection[int]) -> list[int]:
    """Lengths past `start`, likeliest first. An earlier prompt had the first `shared` tokens too."""
    turns = [index + 1 for index, token in enumerate(prompt[:-1]) if token in turn_ends]
    # The next turn may spell this reply's opening differently, as it does when a template drops the reasoning.
    last = turns[-1] if turns and len(prompt) - turns[-1] <= _LONGEST_OPENING else len(prompt) - 1
    # Then the system prompt's end, a prefix that has proved common, and the place of an edited question.
    wanted = [(length, _LEAST_SAVING) for length in (last, *turns[:1], shared, *turns[-2:-1])]
    # A new question may also follow the same document, with nothing to show where that ends.
    wanted += [(last - back, back) for back in _STEPS_BACK]
    marks: list[int] = []
    for length, saving in wanted:
        if length - max([start, *(mark for mark in marks if mark <= length)]) >= saving:
            marks.append(length)
    return marks
