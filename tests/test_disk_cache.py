"""The cache folder: what trimming may delete, and saved images of weights."""

import hashlib
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ternary.model.weights import image as images
from ternary.system import disk_cache

HEX = "0123456789abcdef" * 2


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TERNARY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(images, "_KEEP_FREE", 0)


def random_image(size):
    image = images.Image(np.random.default_rng(size).integers(0, 256, size, np.uint8))
    image.add("all", size, note=1)
    return image


def restored(key):
    with ThreadPoolExecutor(2) as executor:
        return images.restore(key, executor, 2)


def aged(path, content=None):
    path.parent.mkdir(exist_ok=True)
    if content is not None:
        path.write_bytes(content)
    os.utime(path, (1e9, 1e9))
    return path


def users_files(folder, suffix):
    names = [f"{stem}{end}" for stem in ("mine", HEX, f"yolo-v3-{HEX}") for end in (suffix, ".partial")]
    empty = aged(folder / f"{HEX[::-1]}{suffix}", b"")
    return {empty, *(aged(folder / name, b"precious" * 20_000) for name in names)}


def test_trimming_weights_deletes_only_our_own(monkeypatch):
    monkeypatch.setenv("TERNARY_CACHE_GB", "0.00015")  # room for two
    folder = disk_cache.folder("weights")
    kept = users_files(folder, ".weights")
    images.save(random_image(1 << 16), "a" * 64)
    oldest = aged(folder / f"{'a' * 32}.weights")
    kept.add(aged(folder / "backup.weights", oldest.read_bytes()))
    for letter in "bc":
        images.save(random_image(1 << 16), letter * 64)
    assert set(folder.iterdir()) == kept | {folder / f"{letter * 32}.weights" for letter in "bc"}


def test_trimming_kernels_deletes_only_our_own():
    folder = disk_cache.folder("kernels")
    kept = users_files(folder, ".kernel")
    old, new = (folder / f"{name}-avx2-{HEX}.kernel" for name in ("old", "new"))
    for path in (old, new):
        disk_cache.store(path, [hashlib.sha256(b"code").digest(), b"code"])
    aged(old)
    disk_cache.trim(folder, ".kernel", 50)
    assert set(folder.iterdir()) == kept | {new}


def test_what_a_killed_writer_left_is_deleted_once_it_is_old(tmp_path):
    def pieces():
        yield b"half"
        unfinished.extend(tmp_path.iterdir())

    unfinished = []
    disk_cache.store(tmp_path / "entry", pieces())
    (path,) = unfinished
    path.write_bytes(b"half")
    disk_cache.trim(tmp_path, ".kernel", 0)
    assert path.exists()
    disk_cache.trim(aged(path).parent, ".kernel", 0)
    assert not path.exists()


@pytest.mark.parametrize("block", [8, 64, 4096, 1 << 20])
def test_an_image_with_two_blocks_swapped_is_not_restored(block):
    image = random_image(3 << 20)
    images.save(image, HEX)
    assert np.array_equal(restored(HEX)["all"], image.data) and restored(HEX).entries == image.entries
    (path,) = disk_cache.folder("weights").iterdir()
    content = path.read_bytes()
    path.write_bytes(content[block : 2 * block] + content[:block] + content[2 * block :])
    assert restored(HEX) is None


def test_saving_and_restoring_take_no_memory_beyond_the_image():
    image = random_image(24 << 20)
    tracemalloc.start()
    images.save(image, HEX)
    saving = tracemalloc.get_traced_memory()[1]
    assert restored(HEX).size == image.size
    restoring = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 1 << 20 and restoring < image.size + (3 << 20)  # 2 MiB of that only aligns it
