"""Bad and unsupported files, the caches, and counting CPUs."""

import os
import random
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
from conftest import DEMO, ROOT, TINY_BITNET
from model_files import random_model, rewritten, tensor

from ggufio import GGUFFile
from ternary import LLM, TernaryError
from ternary.cli.inspection import describe
from ternary.kernels import isa, loader
from ternary.model.weights import loading
from ternary.system import cpus, disk_cache

REFUSALS = {
    "qwen3next": {"metadata": {"general.architecture": "qwen3next"}},
    "prism.hadamard": {"metadata": {"prism.hadamard.size": 64}},
    "longrope": {"metadata": {"bitnet.rope.scaling.type": "longrope"}},
    "pooling_type": {"metadata": {"bitnet.pooling_type": 4}},
    "sliding_window": {"metadata": {"bitnet.attention.sliding_window": 16}},
    "head_count_kv": {"metadata": {"bitnet.attention.head_count_kv": 3}},
    "block_count": {"metadata": {"bitnet.block_count": 2**31}},
    "blk.4": {"metadata": {"bitnet.block_count": 5}},
    "metadata implies": {"metadata": {"bitnet.feed_forward_length": 1024}},
    "embedding_length": {"without": ["bitnet.embedding_length"]},
    "attn_q.bias": {"tensors": [tensor("blk.0.attn_q.bias", np.zeros(256))]},
    "ffn_sub_norm": {"without": ["blk.1.ffn_sub_norm.weight"]},
    "non-finite": {"tensors": [tensor("output_norm.weight", np.full(256, np.inf))]},
    "only 100 rows": {
        "tensors": [tensor("token_embd.weight", np.zeros((100, 256)))],
        "without": ["bitnet.vocab_size"],
    },
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_would_give_wrong_text_is_refused_by_name(tmp_path, cause):
    path = rewritten(TINY_BITNET, tmp_path / "model.gguf", **REFUSALS[cause])
    with pytest.raises(TernaryError, match=cause) as refusal:
        LLM(path)
    with GGUFFile(path) as file:
        report = describe(file)
    assert (report["can_run"], report["problem"]) == (False, str(refusal.value))


def test_missing_and_truncated_files(tmp_path):
    with pytest.raises(TernaryError, match=r"absent\.gguf"):
        LLM(tmp_path / "absent.gguf")
    (tmp_path / "cut.gguf").write_bytes(TINY_BITNET.read_bytes()[:-1000])
    with pytest.raises(TernaryError, match="truncated"):
        LLM(tmp_path / "cut.gguf")


@pytest.mark.parametrize("screened", [False, True])
def test_non_finite_logits_are_an_error_and_spare_later_calls(tmp_path, request, screened):
    if screened:
        request.getfixturevalue("screen_small_heads")
    with GGUFFile(TINY_BITNET) as file:
        head = file.tensors["token_embd.weight"].floats()
    embedding = head.copy()
    embedding[7, 3] = np.nan
    changed = [tensor("token_embd.weight", embedding, "F16"), tensor("output.weight", head, "F16")]
    llm = LLM(rewritten(TINY_BITNET, tmp_path / "model.gguf", tensors=changed))
    for call in (llm.generate, llm.logits, lambda ids: llm.embed([ids])):
        with pytest.raises(TernaryError, match="non-finite"):
            call([1, 7, 9])
    greedy = {"max_tokens": 5, "temperature": 0}
    assert llm.generate([1, 9], **greedy).tokens == LLM(TINY_BITNET).generate([1, 9], **greedy).tokens


def test_mutated_files_run_or_are_refused(tmp_path):
    rng, original, path = random.Random(0), TINY_BITNET.read_bytes(), tmp_path / "mutant.gguf"
    with GGUFFile(TINY_BITNET) as file:
        header = min(t.offset for t in file.tensors.values())
    regions, refused = [(0, 900), (header - 3200, header), (0, header), (header, len(original))], 0
    rounds = int(os.environ.get("TERNARY_FUZZ_ROUNDS", 120))
    for _ in range(rounds):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(*rng.choice(regions))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            with LLM(path, n_threads=1) as llm:
                assert len(llm.generate("Once upon a time", max_tokens=2).tokens) <= 2
        except TernaryError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 0 < refused < rounds


@pytest.fixture
def weight_cache(tmp_path, monkeypatch, screen_small_heads):
    """Caches even small models, in a folder of its own, and counts how often weights are repacked."""
    monkeypatch.setenv("TERNARY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "CACHE_FROM_BYTES", 0)
    monkeypatch.setattr(loading, "_SETTLED_SECONDS", 0)
    repacks, repack = [], loading._repack
    monkeypatch.setattr(loading, "_repack", lambda *arguments: repacks.append(1) or repack(*arguments))
    return repacks


def outputs(path):
    with LLM(path) as llm:
        return llm.logits([1, 5, 9]).tobytes(), llm.generate([1, 5], max_tokens=4, seed=0).tokens


def test_cached_weights_are_reused_but_never_when_damaged(weight_cache):
    expected = outputs(TINY_BITNET)
    assert (outputs(TINY_BITNET), len(weight_cache)) == (expected, 1)
    (entry,) = disk_cache.folder("weights").iterdir()
    whole = entry.read_bytes()
    flipped = whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]
    for count, damaged in enumerate([whole[: len(whole) // 2], b"", flipped, whole[:-50] + bytes(50)], 2):
        entry.write_bytes(damaged)
        assert (outputs(TINY_BITNET), len(weight_cache)) == (expected, count)


def test_a_changed_model_is_repacked_even_with_its_old_time_stamp(weight_cache, tmp_path):
    path = shutil.copy(TINY_BITNET, tmp_path / "model.gguf")
    before, stat = outputs(path), os.stat(path)
    with GGUFFile(path) as file:
        offset = file.tensors["blk.0.ffn_down.weight"].offset
    with open(path, "r+b") as file:
        file.seek(offset + (0 if os.name == "nt" else 1000))
        file.write(bytes(20000))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert outputs(path) != before


def test_the_weight_cache_keeps_to_its_limit(weight_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TERNARY_CACHE_GB", "0.003")
    for index in range(4):
        outputs(shutil.copy(TINY_BITNET, tmp_path / f"{index}.gguf"))
    outputs(DEMO)  # larger than the limit
    assert 0 < sum(entry.stat().st_size for entry in disk_cache.folder("weights").iterdir()) <= 3e6


def test_an_unusable_cache_folder_changes_nothing(weight_cache, tmp_path, monkeypatch):
    expected = outputs(TINY_BITNET)
    (tmp_path / "a file").touch()
    monkeypatch.setenv("TERNARY_CACHE_DIR", str(tmp_path / "a file"))
    assert outputs(TINY_BITNET) == expected


def test_a_damaged_kernel_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TERNARY_CACHE_DIR", str(tmp_path))
    loader._object_code("normalize", isa.choose(), {})
    (entry,) = disk_cache.folder("kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert len(loader._object_code("normalize", isa.choose(), {})) > 100
    assert entry.stat().st_size > 100


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, [1.5]),
        (
            "3:cpu,cpuacct:/x\n2:memory:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [4],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas(tmp_path, membership, files, quotas):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpus.container_quotas(tmp_path / "membership", tmp_path) == quotas


def test_threads_never_exceed_the_quota(monkeypatch):
    monkeypatch.setattr(cpus, "container_quotas", lambda: [0.5])
    assert [cpus.thread_count(wanted) for wanted in (None, 18, -1)] == [1, 1, 1]
    with pytest.raises(TernaryError, match="threads"):
        LLM(DEMO, n_threads=-3)


@pytest.mark.parametrize("source", [DEMO, TINY_BITNET])
def test_a_download_that_stopped_halfway_is_refused(tmp_path, source):
    data = source.read_bytes()
    (tmp_path / "half.gguf").write_bytes(data[: len(data) * 3 // 4].ljust(len(data), b"\0"))
    with pytest.raises(TernaryError, match="unfinished download"):
        LLM(tmp_path / "half.gguf")


def test_a_file_overwritten_while_loaded_gives_an_error_and_no_text(tmp_path):
    path = shutil.copy2(TINY_BITNET, tmp_path / "model.gguf")
    llm = LLM(path)
    with open(path, "r+b") as file:
        file.write(bytes(10**6))
    with pytest.raises(TernaryError, match="was changed"):
        llm.generate("Water")


def test_a_non_finite_pass_leaves_nothing_in_the_padding(tmp_path):
    source = random_model(tmp_path / "source.gguf", width=96, ffn=96, heads=2, types=["Q8_0", "F16"])
    embedding = np.random.default_rng(0).normal(size=(301, 96))
    changed = [tensor("output.weight", embedding)]
    embedding[7, 5] = np.inf
    llm = LLM(rewritten(source, tmp_path / "model.gguf", tensors=[*changed, tensor("token_embd.weight", embedding)]))
    before = llm.logits([1, 2, 3])
    with pytest.raises(TernaryError, match="non-finite"):
        llm.logits([7])
    assert np.array_equal(llm.logits([1, 2, 3]), before)


SHRINKS_DURING_A_PASS = """
import os, sys
from ternary import LLM, TernaryError
from ternary.model.weights import loading

loading.SCREEN_FROM_BYTES = int(sys.argv[2])
llm = LLM(sys.argv[1])
pool = llm.loaded.engine().pool
run = pool.run
pool.run = lambda steps: (os.truncate(sys.argv[1], 0), run(steps))
try:
    llm.generate([1, 2], max_tokens=3, top_k=1)
except TernaryError as error:
    print(error)
"""


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody shrink a mapped file")
@pytest.mark.parametrize("screen_from", [0, 10**9], ids=["screened head", "whole head"])
def test_a_file_that_shrinks_during_a_pass_gives_an_error_and_no_crash(tmp_path, screen_from):
    path = random_model(tmp_path / "model.gguf", types=["F16"])
    command = [sys.executable, "-c", SHRINKS_DURING_A_PASS, path, str(screen_from)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=300)
    assert (done.returncode, "was changed while it was open" in done.stdout) == (0, True), done.stderr


def test_without_pread_a_screened_head_is_mapped_only_until_the_model_is_closed(screen_small_heads, monkeypatch):
    """As on Windows, where a mapped file cannot be replaced."""
    expected = outputs(TINY_BITNET)
    for name in ("pread", "preadv"):
        monkeypatch.delattr(os, name, raising=False)
    assert outputs(TINY_BITNET) == expected
    with LLM(TINY_BITNET) as llm:
        weights = llm.loaded.weights  # as a kept traceback would hold them
        mapping = weakref.ref(weights.file.tensors["token_embd.weight"].data.base.obj)
        assert mapping() is not None
    assert mapping() is None
