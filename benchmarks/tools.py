"""What offering tools costs in generation speed, against plain generation from the same prompt tokens.

python -m benchmarks.tools MODEL.gguf
"""

import argparse
import math
import statistics
from typing import Any

from ternary import LLM

_QUESTION = [{"role": "user", "content": "Write a long story about a lighthouse."}]
_PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}},
    "required": ["text"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-n", "--tokens", type=int, default=128)
    parser.add_argument("--tools", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chat-template", help="for a file that has none, such as chatml")
    arguments = parser.parse_args()
    llm = LLM(arguments.model, arguments.threads, chat_template=arguments.chat_template)
    functions = [{"name": f"save_{number}", "parameters": _PARAMETERS} for number in range(arguments.tools)]
    tools = [{"type": "function", "function": function} for function in functions]
    # Neither side may end early, and the first case may not begin a call.
    endless = dict.fromkeys(llm.loaded.tokenizer.stop_ids, -math.inf)
    tag = llm.loaded.chat_template.token_of("<tool_call>")
    cases: dict[str, tuple[dict[str, Any], dict[int, float]]] = {
        "on offer": ({}, endless | ({} if tag is None else {tag: -math.inf})),
        "inside a call": ({"tool_choice": "save_0", "enable_thinking": False}, endless),
    }

    print("| Tools | Tokens | Plain, tokens/s | With tools | Ratio |\n|---|---|---|---|---|")
    for name, (choice, bias) in cases.items():
        speeds = []
        for seed in range(arguments.rounds):
            options = {"max_tokens": arguments.tokens, "seed": seed, "draft": False, "logit_bias": bias}
            reply = llm.chat(_QUESTION, tools=tools, **choice, **options)
            plain = llm.generate(reply.prompt_tokens, **options | {"max_tokens": len(reply.tokens)})
            speeds.append((len(reply.tokens), plain.timings.tokens_per_second, reply.timings.tokens_per_second))
        tokens, without, offered = map(statistics.median, zip(*speeds, strict=True))
        ratio = statistics.median(with_tools / plain for _, plain, with_tools in speeds)
        print(f"| {name} | {tokens:.0f} | {without:.1f} | {offered:.1f} | **{ratio:.3f}** |", flush=True)


if __name__ == "__main__":
    main()
