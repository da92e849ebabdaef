"""A model for lm-evaluation-harness. Importing this module registers it under the name `ternary`."""

import itertools
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from tqdm import tqdm

from ternary.errors import TernaryError
from ternary.llm import LLM

_MAX_GENERATED = 256  # the harness's own default


@register_model("ternary")
class TernaryLM(TemplateLM):
    """`model` is an LLM, or a path to load with the other keywords. Inputs that are too long lose their start."""

    def __init__(self, model: LLM | str, **options: Any) -> None:
        super().__init__()
        for unused in ("batch_size", "max_batch_size", "device"):  # the harness passes them to every model
            options.pop(unused, None)
        self.llm = model if isinstance(model, LLM) else LLM(model, **options)
        self._tokenizer = self.llm.loaded.tokenizer

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int | None:
        return self._tokenizer.eos_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.llm.tokenize(string, add_bos=add_special_tokens is not False)

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        def context(request: Any) -> list[int]:
            _, before, continuation = request
            if len(continuation) > self.llm.n_ctx:
                raise TernaryError(f"a continuation of {len(continuation)} tokens is longer than the context")
            return before[len(continuation) - self.llm.n_ctx - 1 :]

        results: list[tuple[float, bool]] = []
        # A question's choices come one after another, and share the work on their context.
        for before, group in itertools.groupby(tqdm(requests, disable=disable_tqdm), context):
            scores = self.llm.score(before, [continuation for *_, continuation in group])
            results += [(score.total, score.greedy) for score in scores]
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in tqdm(requests, disable=disable_tqdm):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self.llm.n_ctx, 1)
            pairs = map(utils.make_disjoint_window, windows)
            totals.append(sum(self.llm.score(before, [scored])[0].total for before, scored in pairs))
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        texts: list[str] = []
        for settings, group in itertools.groupby(tqdm(requests, disable=disable_tqdm), lambda request: request.args[1]):
            options = _generation_options(dict(settings))
            room = max(1, self.llm.n_ctx - options["max_tokens"])
            while batch := list(itertools.islice(group, 4 * self.llm.loaded.slots)):
                prompts = [self.tok_encode(request.args[0])[-room:] or [self.prefix_token_id or 0] for request in batch]
                texts += [result.text for result in self.llm.generate(prompts, **options)]
        return texts


def _generation_options(settings: dict[str, Any]) -> dict[str, Any]:
    """With the meanings of the harness's transformers back end, so that figures compare."""
    until = settings.pop("until", None) or []
    limits = [settings.pop(name) for name in ("max_gen_toks", "max_new_tokens", "max_tokens") if name in settings]
    temperature = settings.pop("temperature", 0.0)
    if "repetition_penalty" in settings:
        settings |= {"repeat_penalty": settings.pop("repetition_penalty"), "repeat_last_n": -1}
    return {
        "stop": [stop for stop in ([until] if isinstance(until, str) else until) if stop],
        "max_tokens": limits[0] if limits else _MAX_GENERATED,
        "temperature": temperature if settings.pop("do_sample", True) else 0,
        "top_k": 50,
        "top_p": 1.0,
        "min_p": 0.0,
        "on_loop": "off",
        **settings,
    }


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
