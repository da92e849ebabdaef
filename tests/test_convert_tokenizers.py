"""Converted tokenizers against the checkpoints' own, over seeded mixes of their settings.

transformers' ids are recorded as checksums. To record them again, run this file with Python where it is installed.
"""

import json
import random
import tempfile
import zlib
from functools import cache
from pathlib import Path

import pytest
from conftest import DATA, DEMO, TINY_BITNET
from sentencepiece import sentencepiece_model_pb2
from test_convert import BYTE_LEVEL, DIGITS, PRE_TOKENIZERS, assert_refused, checkpoint, converted, make_weights

from ggufio import GGUFFile
from ternary.chat_template import ChatTemplate
from ternary.convert.settings import Settings
from ternary.convert.vocabulary import tokenizer_metadata
from ternary.errors import TernaryError
from ternary.tokenizer import Tokenizer

RECORDED = DATA / "tokenizer_checksums.json"
SEEDS = range(120)
SIZE = 700
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
ADDED = ["<a>", "<a><b>", "a><b", "b>c", "<b>", "  ", "   ", "\n\n", "é!", "e\u0301?", " x", "the wat", "中文"]
WORDS = [
    *" \n\t\u3000\x1c.<>cxé中²ü1",
    " ",
    " ",
    "the",
    " water",
    "e\u0301",
    "\u0338",
    "2024",
    "'s",
    "!",
    "?",
    "你好",
    "नमस्ते",
]
SPLITS = [*PRE_TOKENIZERS.values(), [*PRE_TOKENIZERS["falcon3"][:2], DIGITS]]
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]}


@cache
def vocabulary(path):
    return dict(GGUFFile(path).metadata)


def byte_level():
    metadata = vocabulary(DEMO)
    tokens = [*list(metadata["tokenizer.ggml.tokens"])[:600], "Ã¼", "Ġwater"]  # no merges reach the last
    ids = {token: number for number, token in enumerate(dict.fromkeys([*tokens, "ater", "Ġw", "xx", "cc"]))}
    merges = [merge.split(" ") for merge in metadata["tokenizer.ggml.merges"]]
    merges = [pair for pair in [*merges, ["Ã", "¼"]] if {*pair, "".join(pair)} <= ids.keys()]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [BYTE_LEVEL]}
    return {"model": {"type": "BPE", "vocab": ids, "merges": merges}, "pre_tokenizer": pre_tokenizer}


def exported_sentence_piece():
    ids = {piece: number for number, piece in enumerate(list(vocabulary(TINY_BITNET)["tokenizer.ggml.tokens"])[:560])}
    for character in sorted({character for piece in list(ids)[259:] for character in piece}):
        ids.setdefault(character, len(ids))
    merges = [[p[:i], p[i:]] for p in list(ids)[259:] for i in range(1, len(p)) if p[:i] in ids and p[i:] in ids]
    model = {"type": "BPE", "vocab": ids, "merges": merges, "unk_token": "<unk>", "byte_fallback": True}
    return {"model": model | {"fuse_unk": True}}


def sentence_piece_model(ids, add_dummy_prefix):
    model = sentencepiece_model_pb2.ModelProto()
    for piece, number in ids.items():
        model.pieces.add(
            piece=piece, score=-number, type=2 if number == 0 else 3 if number < 3 else 6 if number < 259 else 1
        )
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.add_dummy_prefix, model.normalizer_spec.remove_extra_whitespaces = add_dummy_prefix, False
    return model.SerializeToString()


def post_processor(ids, *items):
    single = [{"Sequence" if item == "A" else "SpecialToken": {"id": item, "type_id": 0}} for item in items]
    special = {item: {"id": item, "ids": [ids[item]], "tokens": [item]} for item in items if item != "A"}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}


def added_token(number, content, **flags):
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"id": number, "content": content} | dict.fromkeys(names, False) | flags


def write_case(folder, seed):
    """Writes a tokenizer's files, and returns texts to try it on."""
    rng = random.Random(seed)

    def maybe(chance=0.5):
        return rng.random() < chance

    kind = rng.choice(["byte level", "byte level", "exported", "exported", "model"])
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    if kind == "byte level":
        definition = byte_level()
        definition["pre_tokenizer"]["pretokenizers"] = split = rng.choice(SPLITS)
        definition["model"]["ignore_merges"] = split == PRE_TOKENIZERS["llama-bpe"] and maybe()
        definition["normalizer"] = rng.choice([None, {"type": "NFC"}])
        options["tokenizer_class"] = "PreTrainedTokenizerFast"
    else:
        definition = exported_sentence_piece()
        scheme = rng.choice(["always", "first", "never", None])
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": maybe(0.2)}
        definition |= {"pre_tokenizer": metaspace} if scheme else {"normalizer": rng.choice([PREPEND, MARK_SPACES])}
        options |= {"unk_token": "<unk>", "tokenizer_class": rng.choice(["LlamaTokenizer", "PreTrainedTokenizerFast"])}
        options |= {key: maybe() for key in ("legacy", "add_prefix_space") if maybe(0.6)}

    ids = dict(definition["model"]["vocab"])
    extra = [text for text in ADDED if maybe(0.4)]
    added = []
    for text in ["<s>", "</s>", *extra]:
        flags = {"lstrip": maybe(0.3), "rstrip": maybe(0.3), "normalized": maybe(0.3), "single_word": maybe(0.004)}
        flags["lstrip"] &= not text.isspace()  # `tokenizers` panics if a token lies inside stripped white space
        is_special = text not in extra or (text[0] == "<" and maybe(0.3))
        added.append(added_token(ids.setdefault(text, len(ids)), text, special=is_special, **flags))
    wrapping = rng.choice([["A"], ["<s>", "A"], ["<s>", "A", "</s>"], ["A", "</s>"], ["A", "<s>"]])
    if kind == "model" or maybe():
        options["added_tokens_decoder"] = {t["id"]: {key: t[key] for key in t if key != "id"} for t in added}
    if kind == "model":
        (folder / "tokenizer.model").write_bytes(sentence_piece_model(definition["model"]["vocab"], maybe(0.7)))
        options |= {"add_bos_token": maybe(), "add_eos_token": maybe()}
    else:
        definition |= {"added_tokens": added, "post_processor": post_processor(ids, *wrapping)}
        (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    parts = [WORDS, WORDS, ADDED, [*extra, "<s>", "</s>"]]
    return ["".join(rng.choice(rng.choice(parts)) for _ in range(1 + number % 12)) for number in range(48)]


CHAT = [
    {"role": "user", "content": "the water "},
    {"role": " assistant", "content": " the"},
    {"role": "user", "content": ""},
]


def reference_ids(folder, texts):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [theirs.encode(text, add_special_tokens=False) for text in texts]
    return [*ids, theirs.encode("the"), theirs.apply_chat_template(CHAT, return_dict=False)]


def converted_ids(folder, texts):
    metadata = tokenizer_metadata(folder, Settings("config", {}), Settings("generation", {}), SIZE)
    ours = Tokenizer(metadata)
    ids = [ours.encode(text, add_bos=False, special=True) for text in texts]
    return [*ids, ours.encode("the", add_eos=True), ChatTemplate(metadata, ours).encode(CHAT)[ours.adds_bos :]]


def checksum(ids):
    return zlib.crc32(json.dumps(ids).encode())


def test_seeded_settings_give_the_recorded_ids_or_are_refused_by_name(tmp_path):
    refused = 0
    for seed, expected in zip(SEEDS, json.loads(RECORDED.read_text()), strict=True):
        (folder := tmp_path / str(seed)).mkdir()
        texts = write_case(folder, seed)
        try:
            assert checksum(converted_ids(folder, texts)) == expected, f"seed {seed}"
        except TernaryError as error:
            assert "single_word = true" in str(error) or "normalized = true" in str(error), f"seed {seed}"
            refused += 1
    assert refused < len(SEEDS) / 8


def convert_with(tmp_path, definition, **options):
    folder = checkpoint(tmp_path, make_weights(32, 32, SIZE), eos_token_id=None)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


@pytest.mark.parametrize("special", [False, True])
def test_falcon3(special, tmp_path):
    definition = byte_level()
    ids = definition["model"]["vocab"]
    definition["pre_tokenizer"]["pretokenizers"] = PRE_TOKENIZERS["falcon3"]
    definition["added_tokens"] = [added_token(ids[text], text, special=special) for text in "Ċĉ"]
    metadata = converted(convert_with(tmp_path, definition), "f16", tmp_path).metadata
    tokenizer = Tokenizer(metadata)
    assert metadata["tokenizer.ggml.pre"] == "falcon3" and not tokenizer.repairs
    assert tokenizer.encode("a\nb\t") == [ids[text] for text in "aĊbĉ"]
    assert tokenizer.decode(tokenizer.encode("Ċaw\n\tĉu")) == "Ċaw\n\tĉu"


def test_flags_and_an_appended_token_reach_the_file(tmp_path):
    definition = byte_level()
    ids = definition["model"]["vocab"] | {"<end>": 650, "<turn>": 651}
    definition["added_tokens"] = [added_token(650, "<end>", special=True), added_token(651, "<turn>", lstrip=True)]
    definition["post_processor"] = post_processor(ids, "A", "<end>")
    folder = convert_with(tmp_path, definition, eos_token="<turn>", chat_template="a{{ eos_token }}")
    metadata = converted(folder, "f16", tmp_path).metadata
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode("a \n<turn>", special=True, add_eos=True) == [ids["a"], 651, 650]
    assert tokenizer.stop_ids == {650, 651}
    assert ChatTemplate(metadata, tokenizer).encode(CHAT) == [ids["a"], 651]


def test_a_character_that_pads_is_still_printed(tmp_path):
    tokenizer = Tokenizer(converted(convert_with(tmp_path, byte_level(), pad_token="!"), "f16", tmp_path).metadata)
    assert tokenizer.decode(tokenizer.encode("Hi!")) == "Hi!"


def with_model(definition, **changes):
    return definition | {"model": definition["model"] | changes}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: with_model(byte_level(), dropout=0.1), "dropout"),
        (lambda: with_model(byte_level(), unk_token="a", vocab={"a": 0}, merges=[]), "unk_token"),
        (lambda: byte_level() | {"added_tokens": [added_token(650, "ab", single_word=True)]}, "single_word.*'ab'"),
        (lambda: byte_level() | {"added_tokens": [added_token(byte_level()["model"]["vocab"]["é"], "é")]}, "'é'"),
        (lambda: byte_level() | {"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        (lambda: byte_level() | {"post_processor": post_processor({"a": 0}, "a", "a", "A")}, "one token"),
        (lambda: byte_level() | {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, "add_prefix_space"),
        (lambda: byte_level() | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": SPLITS[1][::-1]}}, "pre-tok"),
        (lambda: with_model(exported_sentence_piece(), byte_fallback=False) | {"normalizer": PREPEND}, "byte_fallback"),
        (lambda: with_model(exported_sentence_piece(), merges=[]) | {"normalizer": PREPEND}, "has no merge for"),
    ],
)
def test_what_gguf_cannot_say_is_refused(make, cause, tmp_path):
    assert_refused(convert_with(tmp_path, make()), "f16", cause, tmp_path)


if __name__ == "__main__":
    checksums = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as name:
            checksums.append(checksum(reference_ids(name, write_case(Path(name), seed))))
    RECORDED.write_text(json.dumps(checksums) + "\n")
