import random
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from conftest import DEMO, TINY_BITNET
from hypothesis import given
from hypothesis import strategies as st

import ggufio
from ternary.errors import ContextError, TernaryError
from ternary.tokenizer import Tokenizer, has_tokenizer
from ternary.tokenizer.pre_tokenizers import PRE_TOKENIZERS

BPE = dict(ggufio.GGUFFile(DEMO).metadata)
SPM = dict(ggufio.GGUFFile(TINY_BITNET).metadata)
BOS, END_OF_TEXT, EOT = 4093, 4094, 4095
FRAGMENTS = [*" \n\t'.,1é你🦙", "  ", "\r\n", "'s", "the", " water", "<|eot_id|>", "<s>", "</s>", "<unk>", "<0x41>"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8", exclude_characters="▁"))).map(
    "".join
)


def changed(metadata, **keys):
    """A copy with some `tokenizer.ggml.*` keys replaced, or removed where the value is None."""
    merged = {**metadata, **{f"tokenizer.ggml.{key}": value for key, value in keys.items()}}
    return {key: value for key, value in merged.items() if value is not None}


def with_tokens(metadata, tokens, token_type):
    return changed(
        metadata,
        tokens=[*metadata["tokenizer.ggml.tokens"], *tokens],
        token_type=np.append(metadata["tokenizer.ggml.token_type"], [token_type] * len(tokens)),
        scores=np.append(metadata["tokenizer.ggml.scores"], [0.0] * len(tokens)),
    )


def small_bpe(tokens, merges, pre="gpt-2", **keys):
    return Tokenizer(changed({}, model="gpt2", pre=pre, tokens=tokens, merges=merges, **keys))


@pytest.fixture(scope="module", params=[BPE, SPM], ids=["bpe", "sentencepiece"])
def tokenizer(request):
    return Tokenizer(request.param)


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "gpt-2"])
def test_llama_cpp_vectors(shared, name):
    path = shared / "vocabs" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(ggufio.GGUFFile(path).metadata)
    cases = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(cases) == 46
    assert [tokenizer.encode(case, add_bos=False) for case in cases] == expected
    assert [tokenizer.decode(ids) for ids in expected] == cases
    assert tokenizer.adds_bos == (name != "gpt-2")


@given(text=texts)
def test_plain_text_round_trips_without_control_tokens(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert ids[0] == tokenizer.bos_id
    assert tokenizer.control_ids.isdisjoint(ids[1:])


@pytest.mark.parametrize("unit", [" ", "\n", "ab", "7", "你"])
def test_huge_words_round_trip(tokenizer, unit):
    text = unit * 50_000
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_control_tokens_are_parsed_only_on_request():
    tokenizer = Tokenizer(BPE)
    hi = tokenizer.encode("Hi", add_bos=False)
    assert tokenizer.encode("Hi<|eot_id|>Hi", special=True) == [BOS, *hi, EOT, *hi]
    assert tokenizer.encode("<|begin_of_text|>Hi", special=True) == [BOS, *hi]
    assert (tokenizer.piece(EOT), tokenizer.spelling(EOT)) == (b"", b"<|eot_id|>")
    assert tokenizer.decode(np.array([BOS, *hi, EOT])) == "Hi"
    assert Tokenizer(changed(BPE, add_bos_token=False)).encode("Hi") == hi


def test_eos_is_added_only_on_request_and_if_the_file_says_so():
    tokenizer = Tokenizer(changed(SPM, add_eos_token=True))
    plain = tokenizer.encode("the")
    assert plain == Tokenizer(SPM).encode("the") == Tokenizer(SPM).encode("the", add_eos=True)
    assert tokenizer.encode("the", add_eos=True) == [*plain, 2]
    assert tokenizer.encode("the</s>", add_eos=True, special=True) == [*plain, 2]
    assert Tokenizer(changed(SPM, add_eos_token=True, eos_token_id=1)).encode("", add_eos=True) == [1, 1]


@given(text=texts, copies=st.sampled_from([1, 1, 1, 900]), special=st.booleans())
def test_a_limit_refuses_just_what_exceeds_it(tokenizer, text, copies, special):
    ids = tokenizer.encode(text * copies, special=special)
    assert tokenizer.encode(text * copies, special=special, limit=len(ids)) == ids
    with pytest.raises(ContextError, match=r"context \(-c, n_ctx\)"):
        tokenizer.encode(text * copies, special=special, limit=len(ids) - 1)


def test_sentencepiece_dummy_space():
    tokenizer = Tokenizer(SPM)
    (the,) = tokenizer.encode("the", add_bos=False)
    assert tokenizer.piece(the) == b" the"
    assert tokenizer.encode("the</s>the", special=True) == [1, the, 2, the]
    assert tokenizer.encode("") == [1]
    without = Tokenizer(changed(SPM, add_space_prefix=False))
    assert without.encode(" the") == [1, the]
    assert without.decode([the]) == " the"


@pytest.mark.parametrize("metadata", [BPE, SPM], ids=["bpe", "sentencepiece"])
def test_user_defined_tokens_always_match_longest_first(metadata):
    tokenizer = Tokenizer(with_tokens(metadata, ["<é>", "<é> x"], 4))
    short, long = len(tokenizer) - 2, len(tokenizer) - 1
    assert tokenizer.encode("<é> x<é>", add_bos=False) == [long, short]
    for text in ("a<é>b", "<é>  b ", " <é>"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_stop_tokens():
    assert Tokenizer(SPM).stop_ids == {2}
    assert Tokenizer(changed(SPM, eot_token_id=300)).stop_ids == {2, 300}
    mistyped = Tokenizer(with_tokens(BPE, ["<|im_end|>"], 4))
    assert 4096 in mistyped.stop_ids & mistyped.control_ids
    assert 4096 not in mistyped.encode("<|im_end|>")
    assert 4096 not in Tokenizer(with_tokens(BPE, ["</s>"], 1)).stop_ids


def test_faults_of_the_official_file_are_repaired():
    tokenizer = Tokenizer(BPE)
    assert (tokenizer.eos_id, tokenizer.stop_ids) == (EOT, {END_OF_TEXT, EOT})
    assert len(tokenizer.repairs) == 2
    right = Tokenizer(changed(BPE, pre="llama-bpe", eos_token_id=EOT))
    assert right.repairs == Tokenizer(SPM).repairs == []
    assert tokenizer.encode("It'S 12345.\n\nYes") == right.encode("It'S 12345.\n\nYes")


def test_missing_pre_tokenizer_is_not_guessed():
    with pytest.raises(TernaryError, match=r"tokenizer\.ggml\.pre is missing"):
        Tokenizer({**BPE, "general.architecture": "llama"})


def test_llama3_vocabulary_is_recognised(shared):
    metadata = ggufio.GGUFFile(shared / "vocabs" / "ggml-vocab-llama-bpe.gguf").metadata
    tokenizer = Tokenizer(changed(metadata, pre=None))
    assert tokenizer.encode("Hello world") == [128000, 9906, 1917]
    assert (len(tokenizer.repairs), tokenizer.eos_id) == (1, 128001)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", ["It", "'S", " ", "123", "4", " (", "ok", ").\n"]),
        ("qwen2", ["It", "'S", " ", "1", "2", "3", "4", " (", "ok", ").\n"]),
        ("smaug-bpe", ["It", "'S", " ", "123", "4", " (", "ok", ").\n"]),
        ("qwen35", ["It", "'S", " ", "1", "2", "3", "4", " (", "ok", ").\n"]),
        ("gpt-2", ["It", "'", "S", " 1234", " (", "ok", ").", "\n"]),
        ("olmo", ["It", "'", "S", " 1234", " (", "ok", ").", "\n"]),
        ("smollm", ["It", "'", "S", " ", "1", "2", "3", "4", " (", "ok", ").", "\n"]),
        ("hunyuan-dense", ["It", "'S", " ", "123", "4", " (", "ok", ").\n"]),
        ("falcon3", ["It", "'", "S", " ", "1", "2", "3", "4", " ", "(", "ok", ").", "\n"]),
        ("falcon_e", ["It", "'", "S", " ", "1", "2", "3", "4", " ", "(", "ok", ").", "\n"]),
    ],
)
def test_pre_tokenizers(pre, words):
    assert list(PRE_TOKENIZERS[pre].split("It'S 1234 (ok).\n")) == words
    tokenizer = Tokenizer(changed(BPE, pre=pre, add_bos_token=None))
    assert tokenizer.adds_bos == (pre == "llama-bpe")


def test_only_llama3_takes_whole_words():
    tokens = ["a", "b", "c", "ab", "abc"]
    assert small_bpe(tokens, ["a b"], "llama-bpe").encode("abc") == [4]
    assert small_bpe(tokens, ["a b"], "smaug-bpe").encode("abc") == [3, 2]


def test_hunyuan_cuts_at_numbers_and_at_cjk_and_loses_nothing():
    """The words are those of Hugging Face `tokenizers`."""
    words = ["a", " ", "你好かな", "한글", ".com", " ", "202", "4", "年", "\0\x01", "\x02b", " ", " $+\n", "\u200d"]
    assert list(PRE_TOKENIZERS["hunyuan-dense"].split("".join(words))) == words


def test_user_defined_runs_of_space_marks_stand_for_spaces():
    """As Gemma's do, in Microsoft's embedding model. The longest wins, even over a word's own space."""
    plain = changed(SPM, add_space_prefix=False)
    assert "▁▁▁" not in plain["tokenizer.ggml.tokens"]
    tokenizer = Tokenizer(with_tokens(plain, ["▁▁▁", "▁▁▁▁▁"], 4))
    three, five, (a,) = len(tokenizer) - 2, len(tokenizer) - 1, tokenizer.encode("a", add_bos=False)
    text = "a" + " " * 8 + "a" + " " * 3 + "a"
    assert tokenizer.encode(text, add_bos=False) == [a, five, three, a, three, a]
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_qwen35_keeps_marks_with_their_letters():
    assert list(PRE_TOKENIZERS["qwen35"].split("कि !\u0301")) == ["कि", " !", "\u0301"]
    assert list(PRE_TOKENIZERS["qwen2"].split("कि !\u0301")) == ["क", "ि", " !\u0301"]


@given(parts=st.lists(st.tuples(st.sampled_from("ae \u0301\u0323\u0f73\u093f\u212a"), st.sampled_from([1, 20]))))
def test_nfc_is_applied_if_the_file_asks(parts):
    text = "".join(character * count for character, count in parts)
    tokenizer = Tokenizer(changed(BPE, **{"normalizer.nfc": True}))
    assert tokenizer.decode(tokenizer.encode(text)) == unicodedata.normalize("NFC", text)


def test_a_newline_typed_as_user_defined_is_still_a_newline():
    tokenizer = small_bpe(["a", "Ċ", "ĉ"], [], token_type=[1, 4, 4])
    assert tokenizer.decode(tokenizer.encode("a\n\ta")) == "a\n\ta" and len(tokenizer.repairs) == 1


def test_of_overlapping_tokens_the_leftmost_wins():
    assert small_bpe([*"abcd", "ab", "bcd"], [], token_type=[1, 1, 1, 1, 4, 4]).encode("abcd") == [4, 2, 3]


@pytest.mark.parametrize("byte_tokens", [True, False])
def test_sentencepiece_gives_the_same_ids_in_stretches(byte_tokens, monkeypatch):
    tokens = [token if byte_tokens else token.replace("<0x00>", "<none>") for token in SPM["tokenizer.ggml.tokens"]]
    tokenizer = Tokenizer(changed(SPM, tokens=tokens))
    text = "".join(random.Random(0).choices([*FRAGMENTS, "▁"], k=2000))
    whole = tokenizer.encode(text)
    monkeypatch.setattr("ternary.tokenizer.sentence_pieces._STRETCH", 3)
    assert tokenizer.encode(text) == whole


def test_merges_never_make_a_control_token():
    assert small_bpe(["a", "b", "ab"], ["a b"], token_type=[1, 1, 3]).encode("ab") == [0, 1]


@given(seed=st.integers(0, 10**6), word=st.text("abc", min_size=1, max_size=60))
def test_any_merge_order_matches_the_definition(seed, word):
    rng, tokens, merges = random.Random(seed), ["a", "b", "c"], []
    for _ in range(30):
        pair = (rng.choice(tokens[:10]), rng.choice(tokens[:10]))
        merges.append(pair)
        tokens = list(dict.fromkeys([*tokens, "".join(pair)]))
    rng.shuffle(tokens)
    rng.shuffle(merges)
    symbols = list(word)
    while found := [(merges.index(pair), at) for at, pair in enumerate(pairwise(symbols)) if pair in merges]:
        at = min(found)[1]
        symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
    assert small_bpe(tokens, [" ".join(pair) for pair in merges]).encode(word) == list(map(tokens.index, symbols))


def test_threads_share_a_tokenizer():
    lines = [f"Line {number} of unpronounceable text" * 20 for number in range(32)]
    for metadata in (BPE, SPM):
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(Tokenizer(metadata).encode, lines)) == list(map(Tokenizer(metadata).encode, lines))


@pytest.mark.parametrize("model", [None, "none", "no_vocab"])
def test_no_tokenizer(model):
    assert has_tokenizer(BPE)
    assert not has_tokenizer(changed(BPE, model=model))
    with pytest.raises(TernaryError, match="no tokenizer"):
        Tokenizer(changed(BPE, model=model))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (changed(BPE, model="bert"), "'bert'"),
        (changed(BPE, pre="tekken"), "'tekken'"),
        (changed(BPE, lstrip_token_ids=[4096]), "lstrip_token_ids is not"),
        (changed(BPE, **{"normalizer.lowercase": True}), "lowercase is not supported"),
        (changed(SPM, **{"metaspace.prepend_scheme": "last"}), "prepend_scheme is not"),
        (changed(BPE, merges=None), "merges is missing"),
        (changed(BPE, merges=["ab"]), "merges holds"),
        (changed(BPE, tokens=np.arange(4096)), "tokens is not an array of strings"),
        (changed(BPE, token_type=np.ones(5, np.int32)), "5 entries for 4096"),
        (changed(BPE, token_type=np.full(4096, 9)), "unknown token type"),
        (changed(BPE, bos_token_id=4096), "bos_token_id is 4096"),
        (changed(SPM, eos_token_id="2"), "eos_token_id is not an integer"),
        (changed(SPM, scores=np.full(2048, np.nan)), "not finite"),
    ],
)
def test_bad_metadata_is_refused_by_name(metadata, cause):
    with pytest.raises(TernaryError, match=cause):
        Tokenizer(metadata)


@pytest.mark.parametrize("metadata", [BPE, SPM], ids=["bpe", "sentencepiece"])
def test_any_value_in_any_key_works_or_is_refused(metadata, capfd):
    tokens = list(metadata["tokenizer.ggml.tokens"])
    values = [None, "", "x\n", -7, 2**63, 1.5, True, [], ["a"], [[1]], np.zeros(0), np.zeros((2, 2))]
    values += [np.full(len(tokens), fill) for fill in (1, 2, 3, 4, 5, 6, 1e300)]
    values += [[*tokens[:300], odd, *tokens[301:]] for odd in ("", "\0", "\ud800", "a" * 9000, "<unknown piece>", "e")]
    keys = ["model", "pre", "tokens", "token_type", "scores", "merges", "bos_token_id", "add_bos_token"]
    keys += ["rstrip_token_ids", "metaspace.prepend_scheme"]
    for key in keys:
        for value in values:
            try:
                tokenizer = Tokenizer(changed(metadata, **{key: value}))
                assert isinstance(tokenizer.decode(tokenizer.encode("Hi é</s> there", special=True)), str)
            except TernaryError as error:
                assert "\n" not in str(error)
    assert capfd.readouterr() == ("", "")


def test_bad_arguments(tokenizer):
    with pytest.raises(TernaryError, match=r"surrogate U\+D800"):
        tokenizer.encode("a\ud800")
    with pytest.raises(TernaryError, match="must be a string"):
        tokenizer.encode(b"a")
    for ids in ([-1], [len(tokenizer)], [1.0], ["1"], [None], 5):
        with pytest.raises(TernaryError, match="token id"):
            tokenizer.decode(ids)
