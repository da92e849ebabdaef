"""Tokenizers and chat templates against Hugging Face's, where those are installed."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
from conftest import DEMO, ROOT, TINY_BITNET

import ggufio
from ternary.chat_template import ChatTemplate
from ternary.tokenizer import Tokenizer
from ternary.tokenizer.pre_tokenizers import PRE_TOKENIZERS

tokenizers = pytest.importorskip("tokenizers", reason="needs Hugging Face tokenizers")
steps = tokenizers.pre_tokenizers

CONVERSATION = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": "\n Is 1 < 2 in <b>HTML</b>? 你好"},
    {"role": "assistant", "content": ""},
    {"role": "user", "content": "Why?\n\n"},
]


def varied_texts(count=300):
    rng = random.Random(0)
    # Characters that are older than any library's Unicode tables.
    characters = [c for c in map(chr, range(0x3100)) if unicodedata.ucd_3_2_0.category(c) != "Cn"]
    common = [*" \n\t\r'.,$`|0159²٣ſ\x1c\x85\xa0\u2028🦙", "  ", "'s", "'LL", "the", " water", "2024", "你好"]
    texts = ["".join(rng.choice(rng.choice([common, common, characters])) for _ in range(40)) for _ in range(count)]
    return [*texts, (ROOT / "README.md").read_text("utf-8"), (ROOT / "ternary" / "llm.py").read_text("utf-8")]


def reference_steps(pre):
    gpt2 = steps.ByteLevel(add_prefix_space=False)
    if pre in ("llama-bpe", "qwen2"):
        digits = r"\p{N}{1,3}" if pre == "llama-bpe" else r"\p{N}"
        pattern = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        pattern += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        split = steps.Split(tokenizers.Regex(pattern), "isolated")
        return [split, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    if pre == "hunyuan-dense":
        words = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        words += r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        splits = [
            steps.Split(tokenizers.Regex(each), "isolated") for each in (r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", words)
        ]
        return [*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    if pre.startswith("falcon"):
        return [steps.Punctuation("contiguous"), gpt2, steps.Split(tokenizers.Regex("[0-9]"), "isolated")]
    return [steps.Digits(individual_digits=True), gpt2] if pre == "smollm" else [gpt2]


def assert_same_ids(ours, theirs):
    theirs.encode_special_tokens = True
    for text in varied_texts():
        assert ours.encode(text, add_bos=False) == theirs.encode(text, add_special_tokens=False).ids, ascii(text)


def assert_same_chat(metadata, folder, source=None):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer = Tokenizer(metadata)
    template = ChatTemplate(metadata, tokenizer, source)
    for messages in (CONVERSATION, CONVERSATION[1:2]):
        for prompt in (True, False):
            expected = theirs.apply_chat_template(
                messages, chat_template=source, add_generation_prompt=prompt, return_dict=False
            )
            assert template.encode(messages, add_generation_prompt=prompt) == tokenizer.with_bos(expected)


@pytest.mark.parametrize(
    "pre", ["llama-bpe", "qwen2", "gpt-2", "olmo", "smollm", "falcon3", "falcon_e", "hunyuan-dense"]
)
def test_each_pre_tokenizer(pre):
    metadata = {**ggufio.GGUFFile(DEMO).metadata, "tokenizer.ggml.pre": pre}
    ids = {token: index for index, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=pre == "llama-bpe"))
    theirs.pre_tokenizer = steps.Sequence(reference_steps(pre))
    assert_same_ids(Tokenizer(metadata), theirs)


def test_hunyuan_cuts_the_same_words():
    """A small vocabulary has too few merges to show every cut."""
    theirs = steps.Sequence(reference_steps("hunyuan-dense")[:-1])
    for text in varied_texts():
        assert list(PRE_TOKENIZERS["hunyuan-dense"].split(text)) == [word for word, _ in theirs.pre_tokenize_str(text)]


def test_demo_model(shared):
    folder, metadata = shared / "models" / "checkpoints" / "tiny-b158", ggufio.GGUFFile(DEMO).metadata
    assert_same_ids(Tokenizer(metadata), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
    assert_same_chat(metadata, folder)


@pytest.mark.parametrize("start", ["", " ", "{{ bos_token }}"])
def test_sentencepiece_chat(shared, start):
    source = start + "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    assert_same_chat(ggufio.GGUFFile(TINY_BITNET).metadata, shared / "models" / "checkpoints" / "tiny-bitnet", source)


def test_smollm2():
    hub = pytest.importorskip("huggingface_hub")
    path = hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    if not isinstance(path, str):
        pytest.skip("needs SmolLM2-135M-Instruct in the Hugging Face cache")
    folder = Path(path).parent
    saved = json.loads(Path(path).read_bytes())
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    control = {token["content"] for token in saved["added_tokens"]}
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in control else 1 for token in tokens],
        "tokenizer.ggml.merges": saved["model"]["merges"],
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"],
    }
    assert_same_ids(Tokenizer(metadata), tokenizers.Tokenizer.from_file(path))
    assert_same_chat(metadata, folder)
