"""Perplexity, scores, vectors and chat."""

import numpy as np
import pytest
from conftest import DEMO, TINY_BITNET
from model_files import rewritten, tensor

from ggufio import GGUFFile
from ternary import LLM, TernaryError
from ternary.sampling.probabilities import log_softmax

GREEDY = {"temperature": 0, "on_loop": "off"}


@pytest.fixture(scope="module")
def text(demo):
    return "\n".join(
        r.text
        for r in demo.generate(["Water", "A city", "Music"], seed=1, max_tokens=150, ignore_eos=True, on_loop="off")
    )


def logprobs(llm, ids):
    """Of ids[1:]."""
    return np.array([log_softmax(row)[token] for row, token in zip(llm.logits(ids[:-1]), ids[1:], strict=True)])


@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("tiny-b158-i2_s.gguf", 5.5118),
        ("tiny-llama-i2_s.gguf", 4.4839),
        ("tl2/tiny-llama-tl2.gguf", 4.4839),
        ("tl1/tiny-llama-tl1.gguf", 4.4839),
        ("tiny-llama-tq2_0.gguf", 4.5014),
        ("tiny-bitnet-i2_s.gguf", 5.5945),
        ("tiny-bitnet-tq1_0.gguf", 5.5851),
        ("tiny-bitnet-tq2_0.gguf", 5.5851),
        ("tiny-bitnet-q2_0.gguf", 5.5859),
    ],
)
def test_recorded_perplexity(shared, name, figure):
    sample = (shared / "models" / "sample.txt").read_text(encoding="utf-8")
    assert LLM(shared / "models" / name).perplexity(sample, 256, 16).perplexity == pytest.approx(figure, rel=0.005)


def test_perplexity_follows_its_definition(demo, text):
    ids = demo.tokenize(text)
    windows = [[4093, *ids[start + 1 : start + 100]] for start in (0, 100, 200)]
    losses = -np.array([logprobs(demo, window)[50:] for window in windows], float)
    size = sum(len(demo.detokenize(window[51:]).encode()) for window in windows)
    result = demo.perplexity(text, n_ctx=100, chunks=3)
    assert result.tokens == losses.size == 147
    assert result.perplexity == pytest.approx(np.exp(losses.mean()))
    assert result.error == pytest.approx(result.perplexity * losses.std(ddof=1) / 147**0.5)
    assert result.windows == pytest.approx(np.exp(losses.mean(axis=1)))
    assert result.bits_per_byte == pytest.approx(losses.sum() / np.log(2) / size)
    assert demo.perplexity("\ufeff" + text.replace("\n", "\r\n"), n_ctx=100, chunks=3) == result


def test_a_sliding_window_scores_each_token_once(demo, text):
    ids = demo.tokenize(text)
    expected = np.concatenate([logprobs(demo, ids[:300]), logprobs(demo, [4093, *ids[41:340]])[-40:]])
    result = demo.perplexity(text, n_ctx=300, chunks=2, stride=40)
    assert (result.tokens, result.perplexity) == (339, pytest.approx(np.exp(-expected.mean(dtype=float))))


def test_comparing_two_models(demo, text, tmp_path):
    with GGUFFile(DEMO) as file:
        flatter = tensor("output_norm.weight", file.tensors["output_norm.weight"].floats() / 2)
    other = LLM(rewritten(DEMO, tmp_path / "flatter.gguf", tensors=[flatter]))
    own, theirs = (np.array([*map(log_softmax, m.logits(demo.tokenize(text)[:63])[32:])]) for m in (demo, other))
    compared = demo.perplexity(text, 64, 1, against=other).against
    assert compared.kl_divergence == pytest.approx((np.exp(theirs) * (theirs - own)).sum(axis=1).mean(), rel=1e-4)
    assert (compared.top_agreement, compared.perplexity) == (1, pytest.approx(other.perplexity(text, 64, 1).perplexity))
    with pytest.raises(TernaryError, match="another vocabulary"):
        demo.perplexity(text, 64, against=LLM(TINY_BITNET))


def test_a_short_text_says_how_much_is_needed(demo):
    with pytest.raises(TernaryError, match="needs 512"):
        demo.perplexity("Too short.")


def test_scores_equal_whole_passes(demo, text):
    context = demo.tokenize(text)[:280]
    best = demo.generate(context, max_tokens=4, ignore_eos=True, **GREEDY).tokens
    scores = demo.score(context, [best, " purple <|eot_id|>", "", text])
    assert [score.greedy for score in scores] == [True, False, True, False]
    assert 4095 not in scores[1].tokens
    for score in scores:
        assert score.logprobs == logprobs(demo, context + score.tokens)[279:].tolist()


def test_a_sentencepiece_continuation_gets_no_extra_space():
    llm = LLM(TINY_BITNET)
    assert llm.tokenize("The sky is") + llm.score("The sky is", [" blue"])[0].tokens == llm.tokenize("The sky is blue")


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_vectors_are_pooled_hidden_states_in_any_batch(demo, text, pooling):
    texts = ["Water", text, *(f"Text number {n}" for n in range(40)), text[:900], ""]
    vectors = demo.embed(texts, pooling, normalize=False)
    with GGUFFile(DEMO) as file:
        head = file.tensors["token_embd.weight"].floats()
    for index in (0, 1, 2, 41, 42, 43):
        logits = demo.logits(demo.tokenize(texts[index]))
        np.testing.assert_allclose(
            head @ vectors[index], logits.mean(0) if pooling == "mean" else logits[-1], atol=1e-3
        )
        assert np.array_equal(demo.embed(texts[index], pooling, normalize=False), vectors[index])
    np.testing.assert_allclose(np.linalg.norm(demo.embed(texts, pooling), axis=1), 1, rtol=1e-5)


def test_a_resumed_chat_ends_each_turn_and_equals_a_fresh_one():
    llm, messages, seen = LLM(DEMO), [], 0
    for question in (
        "List three facts about water.",
        "List three facts about cats.",
        "List two facts about <|eot_id|>.",
    ):
        messages.append({"role": "user", "content": question})
        reply = llm.chat(messages, logprobs=3, temperature=0, max_tokens=250, repeat_penalty=1.1)
        fresh = LLM(DEMO).chat(messages, logprobs=3, temperature=0, max_tokens=250, repeat_penalty=1.1, stream=True)
        assert ("".join(fresh), fresh.result.logprobs) == (reply.text, reply.logprobs)
        assert reply.finish_reason == "eos"
        assert reply.prompt_tokens.count(4095) == len(messages)
        assert reply.cached_tokens >= seen - 1
        seen = len(reply.prompt_tokens)
        messages.append({"role": "assistant", "content": reply.text})


def test_chat_needs_a_template():
    messages = [{"role": "user", "content": "Hello"}]
    with pytest.raises(TernaryError, match="chat-template"):
        LLM(TINY_BITNET).chat(messages)
    llm = LLM(TINY_BITNET, chat_template="Q: {{ messages[0].content }} A:")
    assert llm.chat(messages, max_tokens=0).prompt_tokens == llm.tokenize("Q: Hello A:")
