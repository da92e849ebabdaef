"""What drafts gain on tasks that quote or edit their prompt, and what they cost on free writing.

python -m benchmarks.drafts CHAT_MODEL.gguf
"""

import argparse
import inspect
import statistics
import textwrap

from ternary import LLM

_PASSAGE = (
    "The harbour town woke slowly on winter mornings. Fishermen carried their nets down to the quay while the baker "
    "lit her ovens, and the ferry, late as always, sounded its horn beyond the breakwater. By nine the market square "
    "was full of stalls selling mussels, wool and lamp oil. Nobody remembered a year in which the clock on the customs "
    "house had told the right time, and nobody had ever asked for it to be mended."
)
_RECORDS = "\n".join(
    f'{{"name": "{name}", "city": "{city}", "active": true}}'
    for name, city in [
        ("kettle", "Oslo"),
        ("lantern", "Lima"),
        ("saddle", "Pune"),
        ("compass", "Graz"),
        ("anvil", "Nara"),
    ]
)
TASKS = {
    "quote or edit": [
        f"Repeat this text exactly:\n\n{_PASSAGE}",
        f"Correct the spelling in this text, and change nothing else:\n\n{_PASSAGE.replace('their', 'thier')}",
        f"Rewrite this text with summer in place of winter:\n\n{_PASSAGE}",
        f"Rename this function to wrap_lines:\n\n```python\n{inspect.getsource(textwrap.wrap)}```",
        f"Copy these records, with active set to false:\n\n{_RECORDS}",
    ],
    "free writing": [
        "Write a short story about a lighthouse.",
        "Explain why the sky is blue.",
        "Give me advice for a first job interview.",
        "Describe a walk through a forest in autumn.",
        "What were the main causes of the industrial revolution?",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    llm = LLM(arguments.model)

    def gain(task: str, temperature: float) -> float:
        options = {"max_tokens": 200, "seed": 1, "temperature": temperature}
        ratios = []
        for _ in range(arguments.rounds):
            plain, drafted = (llm.chat([{"role": "user", "content": task}], draft=d, **options) for d in (False, True))
            assert plain.tokens == drafted.tokens
            ratios.append(drafted.timings.tokens_per_second / plain.timings.tokens_per_second)
        return statistics.median(ratios)

    print("| Tasks | Temperature | Geometric mean | Each task |\n|---|---|---|---|")
    for kind, tasks in TASKS.items():
        for temperature in (0, 0.8):
            gains = [gain(task, temperature) for task in tasks]
            each = ", ".join(f"{value:.2f}" for value in gains)
            print(f"| {kind} | {temperature} | **{statistics.geometric_mean(gains):.2f}** | {each} |", flush=True)


if __name__ == "__main__":
    main()
