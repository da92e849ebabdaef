"""Print the tokens a second of one call of the Python API. Any version of ternary can run this file.

python api_rate.py MODEL.gguf THREADS PROMPT_TOKENS NEW_TOKENS SEQUENCES [OPTIONS_AS_A_DICT]
"""

import ast
import random
import sys

from ternary import LLM

# Drafts are off, as in `ternary bench`: random weights can repeat themselves, which would flatter them.
OPTIONS = {"ignore_eos": True, "on_loop": "warn", "draft": False, "seed": 1}
_WARM_UP_TOKENS = 40  # enough to need the kernels for many tokens


def main() -> None:
    threads, prompt, generated, sequences = map(int, sys.argv[2:6])
    rng, options = random.Random(0), OPTIONS | ast.literal_eval(sys.argv[6] if sys.argv[6:] else "{}")
    with LLM(sys.argv[1], threads) as llm:

        def run(length: int, new_tokens: int) -> list:
            prompts = [rng.choices(range(llm.n_vocab), k=length) for _ in range(sequences)]
            return [result.timings for result in llm.generate(prompts, max_tokens=new_tokens + 1, **options)]

        run(min(prompt, _WARM_UP_TOKENS) or 1, 2)
        timings = run(prompt or 1, generated)
    print(sum(each.tokens_per_second if generated else each.prompt_tokens_per_second for each in timings))


if __name__ == "__main__":
    main()
