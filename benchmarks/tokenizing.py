"""CPU seconds to load a vocabulary whose metadata has been read, and to tokenize a megabyte.

python -m benchmarks.tokenizing TEXT VOCABULARY.gguf...
"""

import argparse
import random
import string
import time
from pathlib import Path

from benchmarks.cases import summary
from benchmarks.engines import PROMPT
from ggufio import GGUFFile
from ternary.tokenizer import Tokenizer

_ROUNDS, _MEGABYTE = 5, 1_000_000


def seconds(path: Path, text: str) -> float:
    with GGUFFile(path) as file:
        started = time.process_time()
        Tokenizer(file.metadata).encode(text)
        return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("vocabularies", type=Path, nargs="+")
    arguments = parser.parse_args()
    texts = {
        "A short prompt of whole words": PROMPT,
        "One with a word that needs merges": f"{PROMPT} zigzagged",
        "1 MB of the text": arguments.text.read_text("utf-8")[:_MEGABYTE],
        "1 MB of random letters with no space": "".join(random.Random(0).choices(string.ascii_lowercase, k=_MEGABYTE)),
    }
    for name, text in texts.items():
        figures = (summary([seconds(path, text) for _ in range(_ROUNDS)]) for path in arguments.vocabularies)
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
