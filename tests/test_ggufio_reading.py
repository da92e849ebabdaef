"""Reading stored bytes, with each system's calls, and from files that change while they are open."""

import contextlib
import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import DEMO, ROOT, TINY_BITNET
from model_files import random_matrix
from model_files import tensor as new_tensor

from ggufio import GGUFError, GGUFFile
from ggufio.writer import write_gguf


@pytest.fixture(params=[(), ("preadv",), ("preadv", "pread")], ids=["Linux", "old macOS", "Windows"])
def each_system(request, monkeypatch):
    for name in request.param:
        monkeypatch.delattr(os, name, raising=False)


def test_threads_read_the_stored_bytes(each_system, monkeypatch):
    monkeypatch.setattr("ggufio.source._LARGEST_READ", 1000)
    content = TINY_BITNET.read_bytes()
    with GGUFFile(TINY_BITNET) as file, ThreadPoolExecutor(4) as pool:
        tensors = list(file.tensors.values())
        for tensor, data in zip(tensors, pool.map(lambda t: t.read(0, t.nbytes), tensors), strict=True):
            assert data.tobytes() == content[tensor.offset :][: tensor.nbytes]


def test_read_into_makes_no_second_copy(each_system):
    with GGUFFile(DEMO) as file:
        tensor = file.tensors["token_embd.weight"]
        out = np.empty((4095, 1024), np.uint8)
        tracemalloc.start()
        tensor.read_into(out, 1024)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.array_equal(out.ravel(), tensor.data[1024:]) and peak < out.size / 2


def test_reads_stay_within_the_tensor_and_the_array():
    with GGUFFile(DEMO) as file:
        tensor = file.tensors["token_embd.weight"]
        for offset in (-1, tensor.nbytes - 7):
            with pytest.raises(GGUFError, match="so no bytes"):
                tensor.read_into(np.empty(8, np.uint8), offset)
        for out in (np.empty(8, np.float32), np.empty((8, 8), np.uint8)[:, :4], np.frombuffer(bytes(8), np.uint8)):
            with pytest.raises(GGUFError, match="writable, contiguous uint8"):
                tensor.read_into(out)


SHRINKING = """
import os, sys
import numpy as np
import ggufio.header, ggufio.source
from ggufio import GGUFError, GGUFFile

path, moment = sys.argv[1:]
ggufio.source._LARGEST_READ = 4096
if moment == "opening":
    find_bounds = ggufio.header.find_bounds
    ggufio.header.find_bounds = lambda *arguments: os.truncate(path, 10) or find_bounds(*arguments)
    attempts = [lambda: GGUFFile(path)]
else:
    file = GGUFFile(path)
    os.truncate(path, 10)
    assert len(list(file.metadata["tokenizer.ggml.tokens"])) == 4096
    tensor = file.tensors["token_embd.weight"]
    attempts = [
        tensor.floats,
        file.tensors["blk.0.ffn_up.weight"].codes,
        lambda: tensor.read(0, tensor.nbytes).sum(),
        lambda: tensor.read_into(np.empty(tensor.nbytes, np.uint8)),
        lambda: tensor.data.sum(),
    ]
for attempt in attempts:
    try:
        attempt()
    except GGUFError as error:
        print(error)
"""


@pytest.mark.parametrize(("moment", "errors"), [("opening", 1), ("open", 5)])
def test_a_file_that_shrinks_gives_errors_and_no_signal(moment, errors, tmp_path):
    path = shutil.copyfile(DEMO, tmp_path / "model.gguf")
    output = subprocess.check_output([sys.executable, "-c", SHRINKING, path, moment], cwd=ROOT, text=True)
    assert output.splitlines() == [f"{path} was truncated while it was open"] * errors


def test_only_a_view_in_use_keeps_the_file_mapped(each_system, tmp_path):
    """Windows can neither overwrite nor delete a mapped file."""

    def is_mapped():
        if os.name != "nt":
            return str(path) in maps.read_text()
        with contextlib.suppress(OSError), path.open("r+b") as handle:
            handle.truncate(path.stat().st_size - 1)
            handle.seek(0, os.SEEK_END)
            return not handle.write(b"\0")
        return True

    maps = Path("/proc/self/maps")
    if os.name != "nt" and not maps.exists():
        pytest.skip("needs Linux or Windows")
    path = shutil.copyfile(DEMO, tmp_path / "model.gguf")
    with GGUFFile(path) as file:
        tensor = file.tensors["token_embd.weight"]
        copy = tensor.read(0, 64)
        assert not is_mapped()
        view = tensor.data
    assert is_mapped() and np.array_equal(view[:64], copy)
    del view
    assert not is_mapped()


@pytest.mark.parametrize("type_name", ["F16", "I2_S", "Q1_0", "PTQ1_0", "Q8_0"])
def test_take_gives_the_rows_in_the_order_asked(tmp_path, type_name):
    values = random_matrix(np.random.default_rng(0), (9, 256), type_name)
    write_gguf(tmp_path / "table.gguf", {}, [new_tensor("table", values, type_name)])
    with GGUFFile(tmp_path / "table.gguf") as file:
        table = file.tensors["table"]
        assert np.array_equal(table.take([8, 0, 3, 3]), table.floats()[[8, 0, 3, 3]])
        with pytest.raises(GGUFError, match="9 rows"):
            table.take([9])
