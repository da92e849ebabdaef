"""A model for lm-evaluation-harness. Importing this module registers it under the name `ternary`."""

import hashlib
import inspect
import itertools
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from tqdm import tqdm

from ternary.engine.options import GenerationOptions
from ternary.errors import TernaryError
from ternary.llm import LLM
from ternary.sampling import MinP, Stage, Temperature, TopK, TopP, Typical
from ternary.sampling.checks import check_integer
from ternary.sampling.file_defaults import file_defaults

_MAX_GENERATED = 256  # the harness's own default
_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # the first one given counts
_TRANSFORMERS_DEFAULTS = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "repeat_last_n": -1}
# It applies the temperature first. Top-k does not mind, and lets the head be screened if it leads.
_TRANSFORMERS_ORDER = (TopK, Temperature, TopP, MinP, Typical)
_IDLE = {"num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "no_repeat_ngram_size": 0}
_HARMLESS = ("length_penalty", "early_stopping", "use_cache")  # the first two act only on beams
_CUT_HERE = "CONTINUE_FINAL_MESSAGE"


@register_model("ternary")
class TernaryLM(TemplateLM):
    """`model` or `pretrained` is an LLM, or a path to load with the other keywords.

    As in the harness's transformers back end, a task's text may spell control tokens, and loses its start if too long.
    """

    def __init__(self, model: LLM | str | None = None, *, pretrained: LLM | str | None = None, **options: Any) -> None:
        super().__init__()
        source = model or pretrained
        if not source or (model and pretrained):
            raise TernaryError("name the model once, as model=FILE or pretrained=FILE")
        for unused in ("batch_size", "max_batch_size", "device"):  # the harness passes them to every model
            options.pop(unused, None)
        if "max_length" in options and "n_ctx" not in options:
            options["n_ctx"] = options.pop("max_length")
        if isinstance(source, LLM) and options:
            raise TernaryError(f"the model argument {min(options)!r} cannot change a model that is already loaded")
        if unknown := options.keys() - inspect.signature(LLM).parameters.keys():
            raise TernaryError(f"the model argument {min(unknown)!r} is not supported")
        self.llm = source if isinstance(source, LLM) else LLM(source, **options)
        self._tokenizer = self.llm.loaded.tokenizer

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int | None:
        return self._tokenizer.eos_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        # Any text may be a rendered chat, and transformers tokenizes both alike.
        ids = self._tokenizer.encode_parts(self._tokenizer.split(string, special=True), None, in_chat=True)
        return ids if add_special_tokens is False else self._tokenizer.with_bos(ids)

    @property
    def tokenizer_name(self) -> str:
        """The harness caches rendered prompts under this name."""
        return f"{self.llm.path.stem}-{hashlib.sha256(self.chat_template().encode()).hexdigest()[:16]}"

    def chat_template(self, chat_template: bool | str = False) -> str:
        """For the harness's record of the run: the template as it renders a short conversation."""
        if isinstance(chat_template, str):
            raise TernaryError(f"a template cannot be chosen by name ({chat_template!r}): give chat_template=JINJA")
        return self.apply_chat_template([{"role": role, "content": role} for role in ("user", "assistant", "user")])

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open, to be continued."""
        if add_generation_prompt:
            return self.llm.loaded.chat_template.render(chat_history)
        *earlier, last = chat_history
        messages = [*earlier, {**last, "content": f"{last['content']}{_CUT_HERE} "}]
        marked = self.llm.loaded.chat_template.render(messages, add_generation_prompt=False)
        text, found, rest = marked.rpartition(_CUT_HERE)
        if not found:
            raise TernaryError("the chat template leaves out the last message, so it cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()  # as the template trimmed the mark's space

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
            options = self._generation_options(settings)
            room = self.llm.n_ctx - options["max_tokens"]
            while batch := list(itertools.islice(group, 4 * self.llm.loaded.slots)):
                prompts = [self.tok_encode(request.args[0])[-room:] or [self.prefix_token_id or 0] for request in batch]
                texts += [
                    self._text(result.tokens, options["stop"]) for result in self.llm.generate(prompts, **options)
                ]
        return texts

    def _text(self, tokens: list[int], stops: list[str]) -> str:
        """Decoded on its own, as transformers does: a SentencePiece reply loses its first space."""
        text = self.llm.detokenize(tokens)
        for stop in stops:
            text = text.partition(stop)[0]
        return text

    def _generation_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """With the meanings of the harness's transformers back end, so that figures compare."""
        settings = {name: value for name, value in given.items() if value is not None and name not in _HARMLESS}
        for name, idle in _IDLE.items():
            if settings.pop(name, idle) != idle:
                raise TernaryError(f"the generation argument {name} can only be {idle}")
        limits = [(name, settings.pop(name)) for name in _LIMITS if name in settings]
        name, limit = limits[0] if limits else ("max_gen_toks", _MAX_GENERATED)
        stops = [settings.pop(name, []) for name in ("until", "stop")]
        temperature = settings.pop("temperature", 0.0)
        if "repetition_penalty" in settings:
            settings["repeat_penalty"] = settings.pop("repetition_penalty")
        options = {
            "stop": [stop for each in stops for stop in ([each] if isinstance(each, str) else each) if stop],
            "max_tokens": check_integer(f"{name} (which must leave room for a prompt)", limit, 0, self.llm.n_ctx - 1),
            "temperature": temperature if settings.pop("do_sample", True) else 0,
            "on_loop": "off",
            **settings,
        }
        # The file's defaults are the checkpoint's generation_config.json, which transformers follows too.
        options = _TRANSFORMERS_DEFAULTS | file_defaults(self.llm.loaded.file.metadata, options) | options
        chain = GenerationOptions.from_keywords(options).chain(self._tokenizer.piece)
        return options | {"stages": sorted(chain, key=_place_in_transformers)} if options["temperature"] else options


def _place_in_transformers(stage: Stage) -> int:
    return _TRANSFORMERS_ORDER.index(type(stage)) if type(stage) in _TRANSFORMERS_ORDER else -1


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
