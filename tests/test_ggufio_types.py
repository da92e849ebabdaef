"""Decoders and encoders, against the `gguf` package, plain descriptions of the layouts, and the peers' files."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
from conftest import DEMO, ROOT, TINY_BITNET
from hypothesis import given
from hypothesis import strategies as st

import ggufio.tensor
from ggufio import TYPES, Codes, GGUFError, GGUFFile, Tiles
from ggufio.encode import encode
from ggufio.writer import NewTensor, write_gguf

IN_GGUF_PACKAGE = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL TQ1_0 TQ2_0 BF16 F16 F32".split()  # noqa: SIM905
ENCODED = ["I2_S", "TL1", "TL2", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "Q2_0_G128", "PQ2_0", "PTQ1_0", "Q4_0", "Q8_0"]
TILES = {"TL1": Tiles(64, 128, 32), "TL2": Tiles(64, 96)}


def stored(folder, type_name, shape, data, tiles=None, **options):
    """A tensor with these bytes, in a new file."""
    path = folder / f"{len(list(folder.iterdir()))}.gguf"
    write_gguf(path, {}, [NewTensor("w", shape, TYPES[type_name], [data])])
    if tiles:
        sizes = zip(["m", "k", "bm", "bk", "bmm"], [*shape, *tiles], strict=True)
        (folder / "kernel_config.ini").write_text("[Kernels_0]\n" + "".join(f"{k} = {v}\n" for k, v in sizes))
    return GGUFFile(path, **options).tensors["w"]


def random_codes(type_name, shape, seed=0):
    kind, rng = TYPES[type_name], np.random.default_rng(seed)
    codes = rng.integers(0, kind.levels, shape, np.uint8)
    if not kind.group:
        return Codes(codes, np.full((shape[0], 1), 0.3, np.float32))
    scales = rng.normal(size=(shape[0], shape[1] // kind.group)).astype(np.float16).astype(np.float32)
    return Codes(codes, 2 * scales, -scales) if kind.has_mins else Codes(codes, scales)


def assert_same(found, expected, rows=slice(None)):
    assert found.codes.flags.c_contiguous and found.codes.dtype == np.uint8 and found.scales.dtype == np.float32
    for ours, theirs in zip(found, expected, strict=True):
        assert ours is None if theirs is None else np.array_equal(ours, theirs[rows])


@pytest.mark.parametrize("name", IN_GGUF_PACKAGE)
def test_decoder_agrees_exactly_with_the_gguf_package(name, tmp_path, monkeypatch):
    monkeypatch.setattr(ggufio.tensor, "_PIECE", 4096)
    kind, theirs = TYPES[name], gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(1).integers(0, 256, (40_000 * 2 // kind.block, kind.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, theirs)).all(axis=1)
    data = blocks[finite][: 37 * 768 // kind.block].reshape(37, -1)
    tensor = stored(tmp_path, name, (37, 768), data)
    expected = gguf.dequantize(data, theirs)
    assert tensor.floats().dtype == np.float32
    assert np.array_equal(tensor.floats(), expected)
    assert np.array_equal(tensor.floats(5, 6), expected[5:6])
    assert np.array_equal(tensor.data, data.ravel()) and not tensor.data.flags.writeable
    if kind.levels:
        codes = tensor.codes()
        assert codes.codes.max() < kind.levels and codes.scales.shape == (37, 768 // kind.group)
        assert (codes.mins is not None) == kind.has_mins


@pytest.mark.parametrize("name", ENCODED)
def test_any_range_of_rows_decodes_to_what_was_encoded(name, tmp_path, monkeypatch):
    monkeypatch.setattr(ggufio.tensor, "_PIECE", 8192)
    shape = (192, 100) if name == "I2_S" else (192, 512)
    expected = random_codes(name, shape)
    tensor = stored(tmp_path, name, shape, encode(expected, name, TILES.get(name)), TILES.get(name))
    assert (tensor.type.name, tensor.tiles) == (name, TILES.get(name))

    @given(st.integers(0, 191), st.integers(0, 250))
    def check(start, count):
        assert_same(tensor.codes(start, start + count), expected, slice(start, start + count))
        assert tensor.floats(start, start + count).shape == (min(count, 192 - start), shape[1])

    check()


@pytest.mark.parametrize(("shape", "tiles"), [((320, 8640), Tiles(160, 96)), ((128, 1536), Tiles(128, 192))])
def test_tl2_without_remaining_columns(shape, tiles, tmp_path):
    expected = random_codes("TL2", shape)
    assert_same(stored(tmp_path, "TL2", shape, encode(expected, "TL2", tiles), tiles).codes(), expected)


@pytest.mark.parametrize(("layout", "run"), [("x86", 128), ("arm", 64)])
def test_i2_s_layout(layout, run, tmp_path):
    expected = random_codes("I2_S", (32, 100))
    data = np.zeros(800 + 32, np.uint8)
    for index, code in enumerate(expected.codes.ravel()):
        field, byte = divmod(index % run, run // 4)
        data[index // run * (run // 4) + byte] |= code << (6 - 2 * field)
    data[800:804] = expected.scales[0].view(np.uint8)
    assert np.array_equal(encode(expected, "I2_S", i2s_layout=layout), data)
    assert_same(stored(tmp_path, "I2_S", (32, 100), data, i2s_layout=layout).codes(), expected)


def test_stq1_0_layout(tmp_path):
    blocks = np.random.default_rng(3).integers(0, 256, (6, 42), np.uint8)
    blocks[:, 40:] = np.linspace(-1, 2, 6, dtype="<f2")[:, None].view(np.uint8)
    expected = np.zeros((6, 256), np.float32)
    for block, weights in zip(blocks, expected, strict=True):
        for group in range(64):
            code, flip = block[group // 2] >> group % 2 * 4 & 15, block[32 + group // 8] >> group % 8 & 1
            trits = [1, -1 if code & 1 else 1, -1 if code & 2 else 1]
            trits.insert(code >> 2, 0)
            weights[group // 16 * 64 + group % 16 :: 16][:4] = (
                np.array(trits) * block[40:].view("<f2") * (-1 if flip else 1)
            )
    tensor = stored(tmp_path, "STQ1_0", (3, 512), blocks)
    assert np.array_equal(tensor.floats(), expected.reshape(3, 512))
    assert np.array_equal(encode(tensor.codes(), "STQ1_0"), blocks.ravel())
    with pytest.raises(GGUFError, match="one zero in each group"):
        encode(random_codes("STQ1_0", (3, 512)), "STQ1_0")


@pytest.mark.parametrize(("name", "bits"), [("Q1_0", 1), ("Q2_0", 2), ("Q2_0_G128", 2), ("PQ2_0", 2)])
def test_scale_then_codes_from_the_low_bits_up(name, bits, tmp_path):
    kind, rng = TYPES[name], np.random.default_rng(2)
    codes, scales = rng.integers(0, 2**bits, (64, kind.block)), rng.normal(size=(64, 1)).astype("<f2")
    numbers = [sum(int(code) << bits * i for i, code in enumerate(block)) for block in codes]
    data = b"".join(
        s.tobytes() + n.to_bytes(kind.block_bytes - 2, "little") for s, n in zip(scales, numbers, strict=True)
    )
    tensor = stored(tmp_path, name, (32, 2 * kind.block), np.frombuffer(data, np.uint8))
    assert np.array_equal(tensor.floats().reshape(64, -1), (2 * codes - 1 if bits == 1 else codes - 1) * scales)


def test_a_published_ptq1_0_block(tmp_path):
    """The first of Ternary Bonsai 2 2B's embedding."""
    data = np.frombuffer(bytes.fromhex("06974d48d8856ba5e165499d58b3d30a601625dedd982f05f4cbf524"), np.uint8)
    tensor = stored(tmp_path, "PTQ1_0", (1, 128), data)
    assert tensor.floats()[0, :8] == pytest.approx(0.0193634 * np.array([-1, 0, -1, -1, 1, 0, 0, 0]), abs=1e-7)
    assert np.bincount(tensor.codes().codes[0]).tolist() == [42, 42, 44]
    assert np.array_equal(encode(tensor.codes(), "PTQ1_0"), data)


def test_ptq1_0_layout_with_every_byte_in_every_place(tmp_path):
    blocks = np.zeros((256, 28), np.uint8)
    blocks[:, :26] = (np.arange(256)[:, None] + 37 * np.arange(26)) % 256
    expected = np.empty((256, 128), np.uint8)
    for first_byte, run, digits, first_weight in [(0, 16, 5, 0), (16, 8, 5, 80), (24, 2, 4, 120)]:
        for n, m in np.ndindex(digits, run):
            expected[:, first_weight + run * n + m] = (blocks[:, first_byte + m].astype(int) * 3**n % 256 * 3) >> 8
    assert np.array_equal(stored(tmp_path, "PTQ1_0", (128, 256), blocks).codes().codes, expected.reshape(128, 256))


@pytest.mark.parametrize("name", ["PQ2_0", "PTQ1_0"])
def test_bonsai_2s_packings_hold_the_same_weights(name, shared):
    reference, other = (GGUFFile(shared / "models" / f"tiny-bonsai2-{kind.lower()}.gguf") for kind in ("Q2_0", name))
    packed = [tensor for tensor in other.tensors.values() if tensor.type.name == name]
    assert len(packed) >= 20
    for tensor in packed:
        assert np.array_equal(tensor.floats(), reference.tensors[tensor.name].floats())
        assert np.array_equal(encode(tensor.codes(), name), tensor.data)


def bn_bytes(name, codes, scales):
    """ik_llama.cpp's layouts, a byte at a time."""

    def fields(values):
        return sum(value << 2 * i for i, value in enumerate(values))

    def fraction(values):
        return -(-256 * sum(value * 3**i for i, value in enumerate(values)) // 243)

    rows, data = codes.tolist(), b""
    for number, row in enumerate(rows):
        if name == "IQ2_BN_R4":
            if number % 4 == 0:
                data += scales[number : number + 4].astype("<f4").tobytes()
                for start in range(0, len(row), 16):
                    data += bytes(fields(r[start + i : start + 16 : 4]) for r in rows[number:][:4] for i in range(4))
            continue
        data += scales[number].astype("<f2" if name == "IQ1_BN" else "<f4").tobytes()
        for block in (row[start : start + 64] for start in range(0, len(row), 64)):
            if name == "IQ2_BN":
                data += bytes(fields(block[i::16]) for i in range(16))
            else:
                data += bytes(fraction(block[a + b :][:5]) for a in (0, 16, 32, 48) for b in (0, 5, 10))
                data += bytes([fraction(block[15::16])])
    return np.frombuffer(data, np.uint8)


@pytest.mark.parametrize("name", ["IQ1_BN", "IQ2_BN", "IQ2_BN_R4"])
def test_bn_layouts_with_a_scale_for_each_row(name, tmp_path):
    expected = Codes(random_codes(name, (12, 192)).codes, np.arange(1, 13, dtype=np.float32)[:, None] / 8)
    tensor = stored(tmp_path, name, (12, 192), bn_bytes(name, expected.codes, expected.scales))
    assert_same(tensor.codes(), expected)
    assert_same(tensor.codes(3, 9), expected, slice(3, 9))


def ternary_pairs(reference, other):
    first, second = GGUFFile(reference), GGUFFile(other)
    pairs = [(tensor, second.tensors[name]) for name, tensor in first.tensors.items() if tensor.type.name == "I2_S"]
    assert len(pairs) >= 28
    return pairs


@pytest.mark.parametrize("name", ["iq1_bn", "iq2_bn", "iq2_bn_r4"])
def test_bn_files_written_by_ik_llama(name, tmp_path):
    tool = os.environ.get("TERNARY_TEST_IK_QUANTIZE")
    if not tool:
        pytest.skip("set TERNARY_TEST_IK_QUANTIZE to the path of ik_llama.cpp's llama-quantize")
    command = [tool, "--allow-requantize", "--token-embedding-type", "f16", DEMO, tmp_path / "bn.gguf", name, "1"]
    subprocess.run(command, check=True, capture_output=True)
    for ours, theirs in ternary_pairs(DEMO, tmp_path / "bn.gguf"):
        assert theirs.type.name == name.upper()
        assert np.array_equal(theirs.floats(), ours.floats())


@pytest.mark.parametrize(
    "name",
    ["tl1/tiny-llama-tl1", "tl2/tiny-llama-tl2", "tiny-llama-tq2_0"]
    + [f"tiny-bitnet-{kind}" for kind in ("tq1_0", "tq2_0", "q2_0")],
)
def test_the_peers_files_hold_the_same_weights_and_encode_to_the_same_bytes(name, shared):
    reference = shared / "models" / "tiny-llama-i2_s.gguf" if "llama" in name else TINY_BITNET
    for ours, theirs in ternary_pairs(reference, shared / "models" / f"{name}.gguf"):
        assert np.array_equal(theirs.codes().codes, ours.codes().codes)
        np.testing.assert_allclose(theirs.floats(), ours.floats(), rtol=2**-11)  # the scale may be a float16
        used = theirs.nbytes - (0 if theirs.type.group else 28)  # the rest of the scale's tail is padding
        assert np.array_equal(encode(theirs.codes(), theirs.type.name, theirs.tiles)[:used], theirs.data[:used])


def test_q1_0_holds_the_signs(shared):
    for ours, theirs in ternary_pairs(TINY_BITNET, shared / "models" / "tiny-bitnet-q1_0.gguf"):
        assert np.array_equal(theirs.floats() > 0, ours.floats() >= 0)


@pytest.mark.parametrize(
    ("name", "position", "damage", "cause"),
    [
        ("I2_S", 700, b"\x0c", "code"),
        ("TL1", 700, b"\x90", "code"),
        ("TL2", 700, b"\x0e", "code"),
        ("TL2", 6500, b"\x09", "code"),
        ("I2_S", -32, np.float32("nan").tobytes(), "non-finite scale"),
        ("TL2", -32, np.float32("inf").tobytes(), "non-finite scale"),
        ("TQ2_0", 64, np.float16("inf").tobytes(), "non-finite scale"),
        ("Q1_0", 18, np.float16("nan").tobytes(), "non-finite scale"),
    ],
)
def test_damaged_weights_are_refused(name, position, damage, cause, tmp_path):
    data = encode(random_codes(name, (64, 512)), name, TILES.get(name))
    data[position:][: len(damage)] = list(damage)
    with pytest.raises(GGUFError, match=f"tensor w .*{cause}"):
        stored(tmp_path, name, (64, 512), data, TILES.get(name)).floats()


def test_encoding_refuses_what_it_would_change():
    codes = random_codes("TQ2_0", (64, 256))
    for name, cause in [("I2_S", "codes from 0 to 2"), ("Q4_K", "cannot encode")]:
        with pytest.raises(GGUFError, match=cause):
            encode(codes, name)
    with pytest.raises(GGUFError, match="one finite scale"):
        encode(codes._replace(codes=codes.codes % 3), "I2_S")
    with pytest.raises(GGUFError, match="float16"):
        encode(codes._replace(scales=codes.scales * 1e9), "TQ2_0")


def test_rows_out_of_range_and_vectors():
    with GGUFFile(DEMO) as file:
        assert file.tensors["output_norm.weight"].floats().shape == (512,)
        embedding = file.tensors["token_embd.weight"]
        for start in (-1, 4096, 5000):
            with pytest.raises(GGUFError, match="has 4096 rows"):
                embedding.floats(start, start + 1)
        with pytest.raises(GGUFError, match="no codes"):
            embedding.codes()
    with pytest.raises(GGUFError, match="closed"):
        embedding.floats(0, 1)


def test_the_reader_imports_only_numpy():
    code = "import sys, ggufio; print({'gguf', 'numba', 'ternary'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"
