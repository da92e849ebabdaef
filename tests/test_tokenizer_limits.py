"""Huge texts, in a process of their own with a cap on its memory and time."""

import os
import subprocess
import sys

import pytest
from conftest import DEMO, ROOT, TINY_BITNET

SCRIPT = r"""
import base64, random, resource, sys
import psutil, pytest
from ggufio import GGUFFile
from ternary.chat_template import ChatTemplate
from ternary.errors import ContextError, TernaryError
from ternary.tokenizer import Tokenizer

metadata = GGUFFile(sys.argv[1]).metadata | {"tokenizer.ggml.normalizer.nfc": True}
tokenizer = Tokenizer(metadata)
template = ChatTemplate(metadata, tokenizer, "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
noise = random.Random(0).randbytes(3_000_000)
texts = [unit * (4_000_000 // len(unit.encode())) for unit in ("word ", " ", "你好", "<|eot_id|>")]
texts += [base64.b64encode(noise).decode(), noise.translate(bytes(97 + byte % 26 for byte in range(256))).decode()]
texts += ["a" + "\u0301\u0323" * 100_000]
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (250 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))

with pytest.raises(ContextError):
    tokenizer.encode(texts[0], limit=4096)
for text in texts:
    with pytest.raises(ContextError):
        template.encode([{"role": "user", "content": text}], limit=4096)
for count in (3000, 1_000_000):
    with pytest.raises(ContextError):
        template.encode([{"role": "user", "content": "Hi there"}] * count, limit=4096)
with pytest.raises(TernaryError, match="over 1,048,576 bytes"):
    tokenizer.encode("e" * 10_000_000)
if tokenizer.normalizer.space_prefix:
    assert len(tokenizer.encode("something " * 600_000)) > 600_000
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
@pytest.mark.parametrize("path", [DEMO, TINY_BITNET], ids=["bpe", "sentencepiece"])
def test_huge_texts_are_cheap_or_refused(path):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, "-c", SCRIPT, path], cwd=ROOT, env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
