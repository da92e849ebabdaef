"""Reading stored bytes, with each system's calls, and from files that change while they are open."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import DEMO, TINY_BITNET

from ggufio import GGUFError, GGUFFile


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
