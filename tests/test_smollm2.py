"""A published model, end to end."""

import random

import pytest

from ternary import LLM
from ternary.convert import convert


@pytest.fixture(scope="module")
def smol(downloads, tmp_path_factory):
    path = tmp_path_factory.mktemp("smol") / "f16.gguf"
    convert(f"hf:{downloads}", path, "f16")
    with LLM(path, n_ctx=128) as llm:
        yield llm


def test_it_answers_and_ends_its_turn(smol):
    reply = smol.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0)
    assert "Paris" in reply.text and reply.finish_reason == "eos"


def test_recorded_perplexity(smol, shared):
    text = (shared / "models" / "sample.txt").read_text("utf-8")
    assert LLM(smol.path).perplexity(text, 256, 16).perplexity == pytest.approx(3.7893, rel=0.005)


def tasks(datasets):
    rng = random.Random(0)
    countries = "France Japan Egypt Peru Kenya Norway Canada Nepal Ghana Chile Cuba Iran Laos Fiji Mali Oman"
    capitals = (
        "Paris Tokyo Cairo Lima Nairobi Oslo Ottawa Kathmandu Accra Santiago Havana Tehran Vientiane Suva Bamako Muscat"
    )
    rows = []
    for country, capital in zip(countries.split(), capitals.split(), strict=True):
        for text in (f"Question: What is the capital of {country}?\nAnswer:", f"A city far from {country} is"):
            choices = sorted({capital, *rng.sample(capitals.split(), 3)})
            rows.append({"text": text, "choices": choices, "label": choices.index(capital), "answer": " " + capital})
    long = [{"text": " ".join(row["text"] + row["answer"] for row in rows[start::2])} for start in range(2)]

    def task(name, kind, data, **settings):
        dataset = datasets.DatasetDict(test=datasets.Dataset.from_list(data))
        return {
            "task": name,
            "custom_dataset": lambda **_: dataset,
            "test_split": "test",
            "output_type": kind,
        } | settings

    generation = {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False}
    return [
        task("choose", "multiple_choice", rows, doc_to_text="text", doc_to_choice="choices", doc_to_target="label"),
        task("write", "generate_until", rows, doc_to_text="text", doc_to_target="answer", generation_kwargs=generation),
        task("roll", "loglikelihood_rolling", long, doc_to_text="", doc_to_target="text"),
    ]


def test_the_harness_agrees_with_its_transformers_back_end(smol, downloads):
    lm_eval, datasets, _ = (pytest.importorskip(name) for name in ("lm_eval", "datasets", "accelerate"))
    from lm_eval.models.huggingface import HFLM

    from ternary.lm_eval import TernaryLM

    models = TernaryLM(smol), HFLM(downloads, dtype="float32", device="cpu", max_length=128)
    ours, theirs = (lm_eval.simple_evaluate(model, tasks=tasks(datasets), bootstrap_iters=0) for model in models)
    assert 0 < ours["results"]["choose"]["acc,none"] == theirs["results"]["choose"]["acc,none"] < 1
    assert [s["resps"] for s in ours["samples"]["write"]] == [s["resps"] for s in theirs["samples"]["write"]]
    rolled = [result["results"]["roll"]["bits_per_byte,none"] for result in (ours, theirs)]
    assert rolled[0] == pytest.approx(rolled[1], rel=1e-3)
