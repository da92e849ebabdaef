"""The container: metadata, split files, tile sizes, colliding ids, writing, and files that are damaged."""

import os
import random
import re
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from conftest import TINY_BITNET
from hypothesis import given
from hypothesis import strategies as st

from ggufio import TYPES, GGUFError, GGUFFile, TensorType, Tiles, ValueType
from ggufio.writer import NewTensor, write_gguf

FUZZ_ROUNDS = int(os.environ.get("GGUFIO_FUZZ_ROUNDS", "600"))


def text(data):
    return struct.pack("<Q", len(data)) + data


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def entry(name, shape, type_id, offset):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)


def container(keys=(), entries=(), data_bytes=0):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(entries), len(keys)) + b"".join([*keys, *entries])
    return header + bytes(-len(header) % 32 + data_bytes)


def opened(path, content, **options):
    path.write_bytes(content)
    return GGUFFile(path, **options)


def zeros(name, shape, kind):
    return NewTensor(name, shape, kind, [np.zeros(kind.nbytes(*shape), np.uint8)])


def test_metadata_and_tensors_match_the_gguf_package(shared):
    path = shared / "models" / "tiny-llama-tq2_0.gguf"
    ours, theirs = GGUFFile(path), gguf.GGUFReader(path)
    for name, value in ours.metadata.items():
        assert (value if np.isscalar(value) else list(value)) == theirs.fields[name].contents()
        assert list(ours.value_types[name]) == theirs.fields[name].types
    expected = [(t.name, tuple(t.shape[::-1]), t.tensor_type.name, t.data_offset, t.n_bytes) for t in theirs.tensors]
    assert [(t.name, t.shape, t.type.name, t.offset, t.nbytes) for t in ours.tensors.values()] == expected


def test_strings_that_look_like_length_prefixes(tmp_path):
    awkward = st.sampled_from([b"", b"\0", b"\1" + bytes(7), b"a\2" + bytes(9), b"x" * 255, b"x" * 256, b"\xff"])

    @given(st.lists(st.tuples(awkward | st.binary(max_size=12), st.sampled_from([1, 2, 1100, 15_000])), max_size=5))
    def check(runs):
        strings = [string for string, count in runs for _ in range(count)]
        array = struct.pack("<IQ", 8, len(strings)) + b"".join(map(text, strings))
        with opened(tmp_path / "a.gguf", container([key(b"a", 9, array), key(b"after", 0, b"\7")])) as file:
            found = file.metadata["a"]
        assert found.to_bytes() == strings and file.metadata["after"] == 7
        assert found[-2:] == [string.decode(errors="replace") for string in strings[-2:]]

    check()


def test_written_metadata_reads_back_and_copies_with_its_types(tmp_path):
    metadata = {"general.architecture": "x", "yes": True, "count": 3, "low": -3, "ratio": 0.5, "small": np.int8(-4)}
    arrays = {"words": ["é", ""], "numbers": np.array([1, 2], np.uint16), "nested": [[1], [2, 3]]}
    first, second = tmp_path / "mö del.gguf", tmp_path / "copy.gguf"
    write_gguf(first, metadata | arrays, [])
    file = GGUFFile(first)
    assert {name: file.metadata[name] for name in metadata} == metadata
    assert list(file.metadata["words"]) == ["é", ""] and file.metadata["nested"][1].tolist() == [2, 3]
    assert file.value_types["numbers"] == (ValueType.ARRAY, ValueType.UINT16)
    write_gguf(second, file.metadata, [], value_types=file.value_types)
    assert first.read_bytes() == second.read_bytes()


def test_an_unfinished_file_has_no_name_for_a_kill_to_leave_behind(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
    except AttributeError, OSError:
        pytest.skip("needs a Linux file system with nameless files")

    def pieces():
        yield np.ones(8, np.float32)
        assert not list(tmp_path.iterdir())

    write_gguf(tmp_path / "a.gguf", {}, [NewTensor("w", (8,), TYPES["F32"], pieces())])
    assert GGUFFile(tmp_path / "a.gguf").tensors["w"].floats().sum() == 8


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_failed_write_leaves_what_was_there(has_nameless_files, tmp_path, monkeypatch):
    if not has_nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)

    def interrupted():
        yield np.zeros(4, np.float32)
        raise KeyboardInterrupt

    path = tmp_path / "model.gguf"
    path.write_bytes(b"precious")
    with pytest.raises(GGUFError, match="already exists"):
        write_gguf(path, {}, [])
    with pytest.raises(GGUFError, match="not Unicode"):
        write_gguf(path, {"half a pair": "\ud800"}, [], overwrite=True)
    with pytest.raises(KeyboardInterrupt):
        write_gguf(path, {}, [NewTensor("w", (8,), TYPES["F32"], interrupted())], overwrite=True)
    with pytest.raises(GGUFError, match="4 bytes instead of 32"):
        write_gguf(path, {}, [NewTensor("w", (8,), TYPES["F32"], [np.zeros(1, np.float32)])], overwrite=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"precious"
    write_gguf(path, {"new": 1}, [], overwrite=True)
    assert list(tmp_path.iterdir()) == [path] and GGUFFile(path).metadata["new"] == 1


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        (TYPES["TL2"], None),
        (replace(TYPES["TL2"], id=42), None),
        (TYPES["Q2_0"], None),
        (TYPES["Q2_0_G128"], None),
        (TensorType("MXFP4", 39, 32, 17), "MXFP4 is not supported"),
        (TYPES["STQ1_0"], None),
        (replace(TYPES["STQ1_0"], id=43), None),
        (TensorType("F8_E4M3", 43, 1, 1), "F8_E4M3 is not supported"),
        (TensorType("IQ4_XS", 23, 256, 136), "IQ4_XS is not supported"),
        (TYPES["PQ2_0"], None),
        (TYPES["PTQ1_0"], None),
        (TensorType("type 42", 42, 1, 1), "do not fit type id 42"),
        (TensorType("type 999", 999, 1, 1), "type id 999 is unknown"),
    ],
)
def test_ids_are_settled_by_byte_span(kind, problem, is_last, tmp_path):
    tensors = [zeros("w", (1536, 1536), kind), zeros("other", (1, 8), TYPES["F32"])]
    write_gguf(tmp_path / "a.gguf", {}, tensors[::-1] if is_last else tensors)
    tensor = GGUFFile(tmp_path / "a.gguf").tensors["w"]
    assert (tensor.type.name, tensor.nbytes) == (kind.name, kind.nbytes(1536, 1536))
    if problem:
        with pytest.raises(GGUFError, match=problem) as caught:
            tensor.floats()
        assert str(caught.value) == tensor.problem
    else:
        assert tensor.problem is None and tensor.codes(0, 1).codes.shape == (1, 1536)


def test_an_id_with_two_readings_that_fit_is_refused(tmp_path):
    write_gguf(tmp_path / "a.gguf", {}, [zeros("w", (1, 128), TYPES["Q2_0"])])
    assert "ambiguous: Q2_0 and Q2_0_G128" in GGUFFile(tmp_path / "a.gguf").tensors["w"].problem


@pytest.mark.parametrize("spare", [1, 33, 4000, 1 << 20])
@pytest.mark.parametrize("name", ["I2_S", "TL1", "TL2", "Q1_0", "Q2_0", "Q2_0_G128", "PQ2_0", "PTQ1_0", "TQ2_0"])
def test_spare_bytes_after_the_last_tensor(name, spare, tmp_path):
    path = tmp_path / "a.gguf"
    write_gguf(path, {}, [zeros(tensor, (1536, 1536), TYPES[name]) for tensor in ("first", "last")])
    last = opened(path, path.read_bytes() + b"\xff" * spare).tensors["last"]
    assert (last.type.name, last.nbytes, last.problem) == (name, TYPES[name].nbytes(1536, 1536), None)
    assert not last.floats(1535).any()


def test_spare_bytes_never_pass_one_type_off_as_another(tmp_path):
    def last(names, spare):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        write_gguf(path, {}, [zeros(f"w{i}", (512, 512), TYPES[name]) for i, name in enumerate(names)])
        os.truncate(path, path.stat().st_size + spare)
        tensor = GGUFFile(path).tensors[f"w{len(names) - 1}"]
        return tensor.problem or tensor.type.name

    assert last(["I2_S"], 4096) == "I2_S"
    assert "do not fit type id 36" in last(["I2_S"], 512 * 512 * 5 // 16)  # IQ4_NL_4_4 once had this id
    assert "ambiguous: Q2_0 and Q2_0_G128" in last(["Q2_0_G128"] * 2, 4096)
    assert last(["Q2_0", "Q2_0_G128", "Q2_0"], 0) == "Q2_0"
    with pytest.raises(GGUFError, match="truncated"):
        last(["Q2_0"] * 2, -1000)


def test_a_tensor_too_small_to_tell_has_the_type_of_the_others(tmp_path):
    write_gguf(tmp_path / "a.gguf", {}, [zeros(f"w{rows}", (rows, 128), TYPES["Q2_0"]) for rows in (1, 512, 2)])
    assert [tensor.type.name for tensor in GGUFFile(tmp_path / "a.gguf").tensors.values()] == ["Q2_0"] * 3


@pytest.mark.parametrize("comment", [b" # BM", b" ; BM", b";BM", b"\t// 50% of 128", b" # gr\xf6\xdfer"])
def test_comments_in_a_kernel_configuration(comment, tmp_path):
    lines = [b"", b"[Kernels_0]", b"m = 64", b"k = 1536", b"bm = 64", b"bk = 96", b"bmm = 32"]
    (tmp_path / "kernel_config.ini").write_bytes(b"".join(line + comment + b"\n" for line in lines))
    write_gguf(tmp_path / "a.gguf", {}, [zeros("w", (64, 1536), TYPES["TL2"])])
    assert GGUFFile(tmp_path / "a.gguf").tensors["w"].tiles == Tiles(64, 96, 32)


def test_where_tile_sizes_come_from(tmp_path):
    def config(name, rows, tile_columns):
        lines = ["\ufeff[Kernels_0]", f"m = {rows}", "k = 1536", "bm = 64", f"bk = {tile_columns}", "bmm = 32"]
        (tmp_path / name).write_bytes("\r\n".join(lines).encode())
        return tmp_path / name

    def tiles(**options):
        return [t.tiles or t.problem for t in GGUFFile(tmp_path / "a.gguf", **options).tensors.values()]

    write_gguf(tmp_path / "a.gguf", {}, [zeros(f"w{rows}", (rows, 1536), TYPES["TL2"]) for rows in (1536, 64)])
    assert tiles()[0] == Tiles(128, 192) and "kernel_config.ini" in tiles()[1] and "--kernel-config" in tiles()[1]
    config("kernel_config.ini", 1536, 96)
    assert tiles()[0] == Tiles(64, 96)
    first, second = tiles(kernel_config=config("named.ini", 64, 192))
    assert "no tile sizes for a 1536 x 1536" in first and second == Tiles(64, 192)
    assert "do not fit" in tiles(kernel_config=config("tl1.ini", 64, 128))[1]
    assert "cannot read" in tiles(kernel_config=config("bad.ini", 64, "many"))[1]
    assert "no such file" in tiles(kernel_config=tmp_path / "absent.ini")[1]


@pytest.fixture
def parts(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=2)
    for number in range(5):
        writer.add_tensor(f"t{number}", np.full(8, number, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(tmp_path.iterdir())


def test_split_files_open_from_any_part(parts):
    assert len(parts) == 3
    for part in parts:
        with GGUFFile(part) as file:
            assert file.paths == parts and file.metadata["general.architecture"] == "llama"
            assert [tensor.floats()[0] for tensor in file.tensors.values()] == [0, 1, 2, 3, 4]


def test_split_files_with_a_wrong_missing_or_renamed_part(parts):
    parts[2].replace(parts[1])
    with pytest.raises(GGUFError, match="is not part 2 of 3"):
        GGUFFile(parts[0])
    parts[1].unlink()
    with pytest.raises(GGUFError, match="part 2 of 3 is missing"):
        GGUFFile(parts[0])
    with pytest.raises(GGUFError, match="is one of 3 parts"):
        GGUFFile(parts[0].rename(parts[0].with_name("renamed.gguf")))


HUGE = 1 << 60
BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "HTML page": b"\xef\xbb\xbf\n<!DOCTYPE html><html>404</html>",
    "safetensors": struct.pack("<Q", 8) + b'{"a": 1}',
    "not a GGUF file": b"PK\3\4 and so on",
    "version 1": b"GGUF" + struct.pack("<IQQ", 1, 0, 0),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "claims .* tensors": b"GGUF" + struct.pack("<IQQ", 3, HUGE, 0),
    "claims .* keys": b"GGUF" + struct.pack("<IQQ", 3, 0, HUGE),
    "claims .* strings": container([key(b"a", 9, struct.pack("<IQ", 8, HUGE))]),
    "claims .* arrays": container([key(b"a", 9, struct.pack("<IQ", 9, HUGE))]),
    "string runs past": container([key(b"string", 8, struct.pack("<Q", HUGE))]),
    "item runs past": container([key(b"item", 9, struct.pack("<IQQ", 8, 1, 2**64 - 1))]),
    "numbers runs past": container([key(b"numbers", 9, struct.pack("<IQ", 6, HUGE))]),
    "nests arrays": container([key(b"a", 9, struct.pack("<IQ", 9, 1) * 5000)]),
    "unknown value type": container([key(b"a", 13, b"")]),
    r"key a\\nb appears twice": container([key(b"a\nb", 0, b"\0")] * 2),
    "power of two": container([key(b"general.alignment", 4, bytes(4))]),
    "split.count is not an integer": container([key(b"split.count", 8, text(b"2"))]),
    "claims 5 dimensions": container([], [entry(b"w", (1,) * 5, 0, 0)], 32),
    "impossible shape": container([], [entry(b"w", (HUGE, HUGE), 0, 0)], 32),
    "w runs past": container([], [entry(b"w", (1 << 32, 1 << 32), 0, 0)], 32),
    "starts past the end": container([], [entry(b"w", (8,), 0, HUGE)], 32),
    "not a multiple of 32": container([], [entry(b"w", (8,), 0, 4)], 64),
    "a overlaps b": container([], [entry(b"a", (16,), 0, 0), entry(b"b", (8,), 0, 32)], 96),
    "c overlaps d": container([], [entry(b"c", (8,), 999, 0), entry(b"d", (8,), 999, 0)], 96),
    "tensor w appears twice": container([], [entry(b"w", (8,), 0, 0), entry(b"w", (8,), 0, 32)], 64),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files_are_refused_in_one_line(cause, tmp_path):
    with pytest.raises(GGUFError) as caught:
        opened(tmp_path / "bad.gguf", BAD_FILES[cause])
    assert re.search(cause, str(caught.value).partition("bad.gguf")[2]) and "\n" not in str(caught.value)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(GGUFError, match="is a folder"):
        GGUFFile(tmp_path)
    with pytest.raises(GGUFError, match="no such file"):
        GGUFFile(tmp_path / "absent.gguf")


@pytest.fixture
def small_file(tmp_path):
    """A tensor of every type, whose codes are all 0."""
    metadata = {"general.architecture": "llama", "words": ["one", "", "three"], "numbers": np.arange(3), "n": [[1]]}
    tensors = [zeros(name, (32, 256), kind) for name, kind in TYPES.items() if kind.levels]
    write_gguf(tmp_path / "small.gguf", metadata, tensors)
    (tmp_path / "kernel_config.ini").write_text("[Kernels_0]\nm=32\nk=256\nbm=32\nbk=96\nbmm=32\n")
    return tmp_path / "small.gguf"


def test_truncation_anywhere(small_file):
    size = small_file.stat().st_size
    for length in [size - 1, *range(size - 31, 1300, -997), *range(1300, 0, -1)]:
        os.truncate(small_file, length)
        with pytest.raises(GGUFError, match=r"small\.gguf.* truncated"):
            GGUFFile(small_file)


@pytest.mark.parametrize("source", ["every type", "model"])
def test_mutated_files_are_read_or_refused_in_one_line(source, small_file):
    if source == "model":
        small_file.write_bytes(TINY_BITNET.read_bytes())
    original, rng = small_file.read_bytes(), random.Random(0)
    with GGUFFile(small_file) as file:
        header_end = min(tensor.offset for tensor in file.tensors.values())
    extremes = [struct.pack("<Q", number) for number in (0, 1, 9, 39, 42, 2**31, 2**32, 2**63, 2**64 - 1)]
    zones = [(0, min(900, header_end)), (max(0, header_end - 2800), header_end), (0, len(original) - 8)]
    outcomes = set()
    for _ in range(FUZZ_ROUNDS):
        positions = [rng.randrange(*rng.choice(zones)) for _ in range(rng.choice([1, 1, 3]))]
        with small_file.open("r+b") as handle:
            for position in positions:
                handle.seek(position)
                handle.write(rng.choice([rng.randbytes(1), rng.choice(extremes)[: rng.choice([1, 4, 8])]]))
        try:
            with GGUFFile(small_file) as file:
                for tensor in file.tensors.values():
                    assert len(tensor.data) == tensor.nbytes
                    assert tensor.problem or tensor.floats(0, 1).size == tensor.shape[-1]
            outcomes.add("read")
        except GGUFError as error:
            assert len(str(error).splitlines()) == 1
            outcomes.add("refused")
        with small_file.open("r+b") as handle:
            for position in positions:
                handle.seek(position)
                handle.write(original[position : position + 8])
    assert outcomes == {"read", "refused"}
