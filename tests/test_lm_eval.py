"""The lm-evaluation-harness adapter. Recorded values are from its transformers back end (lm-eval 0.4.13, float32)."""

import numpy as np
import pytest
from conftest import DEMO, TINY_BITNET
from model_files import rewritten

from ternary import TernaryError

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from ternary.lm_eval import TernaryLM  # noqa: E402

QUESTION = "User: List three facts about water.<|eot_id|>Assistant:"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def written(model, prompt, **settings):
    return model.generate_until(requests((prompt, {"max_gen_toks": 12, **settings})))[0]


@pytest.fixture(scope="module")
def model():
    return TernaryLM.create_from_arg_string(f"pretrained={DEMO},max_length=256,n_threads=1", {"batch_size": 1})


def test_a_tasks_control_tokens_are_read_as_transformers_reads_them(model):
    pairs = [
        (QUESTION, " Water"),
        ("Fish live in the water.", "<|eot_id|>"),
        ("<|begin_of_text|>Fish live in the", " water"),
    ]
    totals = [total for total, _ in model.loglikelihood(requests(*pairs))]
    assert totals == pytest.approx([-7.911, -5.187, -2.641], abs=0.1)
    assert written(model, QUESTION + " ", num_beams=1) == "1. Water is a vital component of the Earth's environment"
    (rolled,) = model.loglikelihood_rolling(requests(("Water is wet.<|eot_id|>",)))
    assert rolled == model.llm.score([4093], [[*model.llm.tokenize("Water is wet.", add_bos=False), 4095]])[0].total


def test_sentencepiece_spaces_are_as_in_transformers():
    model = TernaryLM(str(TINY_BITNET), n_threads=1)
    assert model.tok_encode("<s>Fish") == [1, 2019, 1049]
    assert model.tok_encode("Fish") == [1, 446, 1049]
    continued = model.llm.generate("Fish live in the", max_tokens=12, temperature=0, on_loop="off").text
    assert " " + written(model, "Fish live in the") == continued


def test_chat_templates(model):
    rendered = "System: Be brief.<|eot_id|>User: Hi<|eot_id|>Assistant: "
    assert model.apply_chat_template(CHAT) == rendered
    assert model.tok_encode(rendered) == model.llm.chat(CHAT, max_tokens=0).prompt_tokens
    started = [*CHAT, {"role": "assistant", "content": "Well, "}]
    assert model.apply_chat_template(started, add_generation_prompt=False) == rendered + "Well,"
    other = TernaryLM(str(DEMO), n_threads=1, chat_template="{% for m in messages %}{{ m.content }}|{% endfor %}")
    assert other.apply_chat_template(started, add_generation_prompt=False) == "Be brief.|Hi|Well, "
    assert other.tokenizer_name != model.tokenizer_name
    with pytest.raises(TernaryError, match="tool_use"):
        model.chat_template("tool_use")


def test_the_harness_applies_the_chat_template(model):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"text": "List three facts about water.", "answer": "1. Water"}])
    task = {
        "task": "facts",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=rows),
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [" is"], "num_beams": 1, "do_sample": False, "max_gen_toks": 12},
    }
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(
        model, tasks=[task], task_manager=manager, apply_chat_template=True, bootstrap_iters=0
    )
    assert found["results"]["facts"]["exact_match,none"] == 1


def test_the_repetition_penalty_covers_the_whole_text_also_from_the_file(model, tmp_path):
    expected = " ocean, a group of fish that lives on land and sea"
    assert written(model, "Fish live in the", repetition_penalty=1.3) == expected != written(model, "Fish live in the")
    path = rewritten(DEMO, tmp_path / "model.gguf", {"general.sampling.penalty_repeat": 1.3})
    assert written(TernaryLM(str(path), n_threads=1), "Fish live in the") == expected


def test_the_temperature_comes_before_top_p(model):
    ids = model.tok_encode("Fish live in the")
    logits = model.llm.logits(ids)[-1]
    best = np.argsort(-logits)[:50]
    weights = np.exp((logits[best] - logits.max()) / 5)
    nucleus = best[: np.searchsorted(weights.cumsum() / weights.sum(), 0.1) + 1]
    settings = {"do_sample": True, "temperature": 5.0, "top_p": 0.1, "max_gen_toks": 1}
    drawn = {written(model, "Fish live in the", seed=seed, **settings) for seed in range(40)}
    assert drawn == {model.llm.detokenize([token]) for token in nucleus} and len(drawn) > 2


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 4}, {"num_return_sequences": 2}, {"min_new_tokens": 3}, {"max_length": 9}, {"max_gen_toks": 256}],
)
def test_generation_arguments_that_cannot_be_honoured_are_named(model, settings):
    with pytest.raises(TernaryError, match=next(iter(settings))):
        written(model, "Water", **settings)


def test_model_arguments_that_cannot_be_honoured_are_named(model):
    for arguments, cause in [
        ({}, "pretrained=FILE"),
        ({"model": "a", "pretrained": "b"}, "once"),
        ({"pretrained": str(DEMO), "dtype": "float16"}, "dtype"),
        ({"model": model.llm, "max_length": 64}, "already loaded"),
    ]:
        with pytest.raises(TernaryError, match=cause):
            TernaryLM(**arguments)
