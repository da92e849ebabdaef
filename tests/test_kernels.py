"""Each kernel against plain NumPy, on every instruction set that this CPU runs."""

import contextlib
import re
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import hadamard

from ggufio import Codes
from ggufio.types import round_up
from ternary.kernels import isa as isas
from ternary.kernels import memory, records
from ternary.kernels.attention import AttentionKernels, AttentionRun, AttentionShape
from ternary.kernels.kv_layout import chunk_count
from ternary.kernels.layout import DenseMatrix, Layout, PackedMatrix, Rotation
from ternary.kernels.linear import Norm, Product, linear, rotate
from ternary.kernels.lines import LineLayout
from ternary.kernels.pool import Pool
from ternary.kernels.program import Call, Program
from ternary.kernels.records import WORK_BYTES, Combine
from ternary.kernels.rope import Rope

TERNARY = {"levels": 3, "zero": 1, "group": 0}
GROUPS_OF_128 = {"levels": 3, "zero": 1, "group": 128, "half_scales": True}
LAYOUTS = {
    "ternary": TERNARY,
    "ternary-2-bits": TERNARY | {"dense": False},
    "ternary-256": {"levels": 3, "zero": 1, "group": 256, "half_scales": True},
    "one-zero-in-four": {"levels": 3, "zero": 1, "group": 256, "half_scales": True, "one_zero_in_four": True},
    "ternary-128": GROUPS_OF_128,
    "ternary-128-fine": GROUPS_OF_128 | {"fine_input": True},
    "ternary-64": GROUPS_OF_128 | {"group": 64},
    "binary": GROUPS_OF_128 | {"binary": True},
    "binary-fine": GROUPS_OF_128 | {"binary": True, "fine_input": True},
    "1-bit": {"levels": 2, "zero": 0, "group": 128, "half_scales": True, "has_mins": True, "fine_input": True},
    "2-bit": {"levels": 4, "zero": 1, "group": 128, "half_scales": True},
    "4-bit-rows": {"levels": 16, "zero": 8, "group": 0},
    "5-bit": {"levels": 32, "zero": 0, "group": 32, "has_mins": True},
    "6-bit": {"levels": 64, "zero": 32, "group": 16},
    "8-bit": {"levels": 256, "zero": 128, "group": 32, "half_scales": True},
}


@pytest.fixture(scope="module", params=isas.available(), ids=lambda isa: f"{isa.name}-{len(isa.features)}")
def pool(request):
    pool = Pool(request.param, 3)
    yield pool
    pool.close()


def buffer(values):
    out = memory.rows(round_up(len(values), 32), values.shape[1])
    out[: len(values)] = values
    return out


def packed(layout, codes, scales, mins=None):
    rows, columns = codes.shape
    matrix = PackedMatrix(layout, rows, columns, memory.zeros(layout.size(rows, columns)), memory.rows(1, rows)[0])
    matrix.fill(0, Codes(codes, scales, mins))
    return matrix


def multiply(pool, matrix, x, norm=None, combine=Combine.STORE, before=None, threads=3):
    out = buffer(np.zeros((len(x), matrix.rows)) if before is None else before)
    program = Program(pool, len(x), always_many=len(x) > 20)
    program.threads = threads
    linear(program, buffer(x), [Product(matrix, out, combine)], norm)
    program.run(len(x))
    return out[: len(x)].copy()


def quantized(x, group):
    groups = x.reshape(len(x), -1, group or x.shape[1])
    factor = np.float32(127) / np.maximum(np.abs(groups).max(-1, keepdims=True), np.float32(1e-30 if group else 1e-5))
    return (np.rint(groups * factor).astype(np.float64) / factor).reshape(x.shape)


def rms_norm(x, weight):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-5) * weight


def assert_close(got, expected, tolerance=1e-5):
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1e-20))


@settings(max_examples=15)
@given(rows=st.integers(1, 1500), columns=st.integers(1, 900), tokens=st.sampled_from([1, 2, 3, 7, 33, 70, 141]))
def test_ternary_sums_are_exact_for_any_shape(pool, rows, columns, tokens):
    rng = np.random.default_rng(rows)
    codes = rng.integers(0, 3, (rows, columns), np.uint8)
    x = rng.integers(-127, 128, (tokens, columns)).astype(np.float32)
    x[:, 0] = 127
    matrix = packed(Layout(pool.isa, **TERNARY), codes, np.ones((rows, 1), np.float32))
    assert np.array_equal(multiply(pool, matrix, x), x @ (codes.T - np.float32(1)))


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_the_largest_sums_do_not_overflow(pool, tokens):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(0, 3, (70, 7000), np.uint8), rng.integers(-9, 10, (tokens, 7000)).astype(np.float32)
    codes[:2], x[:, 0], x[-1], x[-1, 3000:4000] = [[2], [0]], 127, 127, 40
    layouts = [Layout(pool.isa, **TERNARY, dense=dense) for dense in (True, False)]
    for layout in [*layouts, LineLayout(pool.isa, layouts[0].base3, by_column=True)]:
        matrix = packed(layout, codes, np.ones((70, 1), np.float32))
        assert np.array_equal(multiply(pool, matrix, x), x @ (codes.T - np.float32(1)))


@settings(max_examples=15)
@given(seed=st.integers(0, 99), agreement=st.sampled_from([0, 0.1, 0.3, 1]), sign=st.sampled_from([-1, 1]))
def test_sums_are_exact_whether_or_not_they_outgrow_16_bits(pool, seed, agreement, sign):
    """One row agrees so often with one token's signs. The other tiles of tokens never need more bits."""
    rng = np.random.default_rng(seed)
    codes, x = rng.integers(0, 3, (40, 4000), np.uint8), rng.integers(-127, 128, (50, 4000)).astype(np.float32)
    x[:, 0], row, agrees = 127, rng.integers(40), rng.random(4000) < agreement
    codes[row, agrees] = (1 + sign * np.sign(x[rng.integers(50)]))[agrees]
    matrix = packed(Layout(pool.isa, **TERNARY), codes, np.ones((40, 1), np.float32))
    assert np.array_equal(multiply(pool, matrix, x), x @ (codes.T - np.float32(1)))


def test_sums_around_a_zero_between_two_codes_are_rounded_down(pool):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(0, 4, (70, 2500), np.uint8), rng.integers(-127, 128, (5, 2500)).astype(np.float32)
    codes[0], x[0], x[:, 0] = 3, 127, 127
    matrix = packed(Layout(pool.isa, 4, 1.5, 0), codes, np.ones((70, 1), np.float32))
    assert np.array_equal(multiply(pool, matrix, x), np.floor(x @ (codes.T - 1.5)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_matches_reference_and_batch_equals_single(pool, name):
    layout, rng = Layout(pool.isa, **LAYOUTS[name]), np.random.default_rng(1)
    rows, columns = 77, 768 if layout.group else 8640
    codes = rng.integers(0, layout.levels, (rows, columns), np.uint8)
    codes[0], codes[1], codes[2] = 0, layout.levels - 1, layout.zero
    codes &= 2 if layout.binary else 255
    if layout.one_zero_in_four:
        zeros = rng.integers(0, 4, (rows, columns // 64, 1, 16)) == np.arange(4)[:, None]
        codes = np.where(zeros.reshape(codes.shape), np.uint8(1), codes & 2)
    group = layout.group or columns
    scales, mins = rng.normal(size=(2, rows, columns // group)).astype(np.float16).astype(np.float32)
    weights = (codes - np.float64(layout.zero)) * scales.repeat(group, 1) + layout.has_mins * mins.repeat(group, 1)
    matrix = packed(layout, codes, scales, mins if layout.has_mins else None)
    x = rng.normal(size=(67, columns)).astype(np.float32)
    x[0], x[1], x[2] = 1, -1, 0
    together = multiply(pool, matrix, x)
    for got, expected in zip(together, quantized(x, layout.segment) @ weights.T, strict=True):
        assert_close(got, expected)
    for start, stop in [(0, 1), (1, 2), (2, 4), (4, 7), (7, 12), (66, 67)]:
        assert np.array_equal(multiply(pool, matrix, x[start:stop]), together[start:stop])
    if name in ("ternary", "ternary-128"):  # many threads share the unpacking
        assert np.array_equal(multiply(pool, matrix, x, threads=8), together)


@pytest.mark.parametrize(("kind", "columns"), [("F32", 100), ("F16", 576), ("BF16", 37)])
def test_dense_matches_reference_and_batch_equals_single(pool, kind, columns):
    rng = np.random.default_rng(2)
    weights = rng.normal(size=(71, columns)).astype(np.float32)
    weights[0] *= 1e-6  # subnormal in float16
    stored = {"F32": weights, "F16": weights.astype(np.float16), "BF16": (weights.view("u4") >> 16).astype("u2")}[kind]
    exact = (stored.astype("u4") << 16).view("f4") if kind == "BF16" else stored
    matrix = DenseMatrix(kind, *weights.shape, stored)
    x, weight = rng.normal(size=(53, columns)).astype(np.float32), rng.normal(size=(1, columns))
    norm = Norm(buffer(weight)[0], 1e-5)
    together = multiply(pool, matrix, x, norm)
    for got, expected in zip(together.T, exact.astype(np.float64) @ rms_norm(x, weight).T, strict=True):
        assert_close(got, expected)
    assert np.array_equal(multiply(pool, matrix, x[5:6], norm), together[5:6])


@pytest.mark.parametrize(
    ("combine", "reference"),
    [
        (Combine.ADD, lambda old, new: old + new),
        (Combine.SILU_GATE, lambda old, new: old * 0.5 * (1 + np.tanh(old / 2)) * new),
        (Combine.RELU2_GATE, lambda old, new: np.maximum(old, 0) ** 2 * new),
    ],
)
def test_products_combine_with_the_output(pool, combine, reference):
    rng = np.random.default_rng(3)
    matrix = packed(Layout(pool.isa, **TERNARY), rng.integers(0, 3, (70, 90), np.uint8), np.ones((70, 1), "f4"))
    x, before = rng.normal(size=(3, 90)).astype("f4"), (rng.normal(size=(3, 70)) * [[1], [10], [1000]]).astype("f4")
    expected = reference(before.astype(np.float64), multiply(pool, matrix, x))
    np.testing.assert_allclose(multiply(pool, matrix, x, None, combine, before), expected, rtol=1e-5, atol=1e-5)


def feed_forward(pool, matrices, x, many=False):
    """The units and the output of a ReLU² layer, and the bytes that it read of matrices in lines."""
    (gate, up, down), program, before = matrices, Program(pool, len(x), many), pool.picked_bytes
    units, out = buffer(np.zeros((len(x), up.rows))), buffer(x)
    linear(program, buffer(x), [Product(gate, units), Product(up, units, Combine.RELU2_GATE)])
    linear(program, units, [Product(down, out, Combine.ADD)])
    program.run(len(x))
    return units[: len(x)], out[: len(x)], pool.picked_bytes - before


def tiled_and_in_lines(isa, width, units, rng):
    tiled = Layout(isa, **TERNARY)
    weights = [
        (rng.integers(0, 3, shape, np.uint8), rng.uniform(0.5, 1, (shape[0], 1)).astype("f4"))
        for shape in [(units, width), (units, width), (width, units)]
    ]
    in_lines = [tiled, *(LineLayout(isa, tiled.base3, by_column) for by_column in (False, True))]
    return [
        [packed(*pair) for pair in zip(own, *zip(*weights, strict=True), strict=True)]
        for own in ([tiled] * 3, in_lines)
    ]


@settings(max_examples=12)
@given(width=st.integers(1, 1400), units=st.integers(1, 5000), tokens=st.sampled_from([1, 1, 2, 5, 19]))
def test_skipping_zeros_keeps_every_bit(pool, width, units, tokens):
    rng = np.random.default_rng(width)
    (tiled, in_lines), x = tiled_and_in_lines(pool.isa, width, units, rng), rng.normal(size=(tokens, width))
    x[1:2] = 0  # which picks nothing
    expected = feed_forward(pool, tiled, x)
    for many in {False, tokens > 1}:
        got = feed_forward(pool, in_lines, x, many)
        assert np.array_equal(got[0], expected[0]) and got[1].tobytes() == expected[1].tobytes()


@pytest.mark.parametrize(("width", "units", "tokens"), [(300, 257, 5), (300, 257, 21), (650, 1030, 200), (64, 70, 256)])
@pytest.mark.parametrize("threads", [1, 18])
def test_skipping_columns_does_not_depend_on_what_the_scratch_memory_held(pool, threads, width, units, tokens):
    rng = np.random.default_rng(width)
    (*_, tiled), (*_, in_lines) = tiled_and_in_lines(pool.isa, width, units, rng)
    x = rng.normal(size=(tokens, units)) * (rng.random((tokens, units)) < rng.random((tokens, 1)))
    with contextlib.closing(Pool(pool.isa, threads)) as own:
        for thread in (own._leader, *own._workers):
            thread._memory[2 * records.CACHE_LINE + records.PRIVATE_BYTES :] = 0xFF
        assert np.array_equal(multiply(own, in_lines, x, threads=threads), multiply(pool, tiled, x))


@pytest.mark.parametrize("threads", [1, 18])
def test_only_the_lines_that_matter_are_read(pool, threads):
    rng = np.random.default_rng(5)
    (tiled, in_lines), x = tiled_and_in_lines(pool.isa, 2560, 4400, rng), rng.normal(size=(1, 2560))
    with contextlib.closing(Pool(pool.isa, threads)) as own:
        units, out, read = feed_forward(own, in_lines, x)
    lines = (multiply(pool, tiled[0], x) > 0).sum() + np.count_nonzero(quantized(units, 0))
    assert read == lines * in_lines[1].layout.line_bytes(2560) and 0.6 * 4400 < lines < 0.95 * 4400
    assert np.array_equal(out, feed_forward(pool, tiled, x)[1])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_quantizing_does_not_hide_non_finite_activations(pool, poison):
    matrix = packed(Layout(pool.isa, **TERNARY), np.zeros((8, 90), np.uint8), np.ones((8, 1), "f4"))
    x = np.ones((2, 90), np.float32)
    x[1, 40] = poison
    assert np.isfinite(multiply(pool, matrix, x)).all(axis=1).tolist() == [True, False]


def reference_attention(q, k, v, rope, norm):
    def turn(x):
        x = rms_norm(x, norm) if norm is not None else x.astype(np.float64)
        pairs = np.arange(len(rope.frequencies))
        first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + len(pairs))
        turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * np.outer(range(len(x)), rope.frequencies))[:, None]
        x[..., first], x[..., second] = turned.real, turned.imag
        return x

    group = q.shape[1] // k.shape[1]
    keys, values = (x.astype(np.float64).repeat(group, 1) for x in (turn(k), v))
    scores = np.einsum("qhd,khd->hqk", turn(q), keys) / np.sqrt(q.shape[2])
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * np.tri(len(q))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values).reshape(len(q), -1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "adjacent", "normed"),
    [(6, 2, 100, 50, False, True), (2, 2, 100, 20, True, False), (8, 1, 64, 32, True, False)],
)
def test_attention_matches_reference_however_it_is_cut(pool, heads, kv_heads, size, pairs, adjacent, normed):
    rng, tokens = np.random.default_rng(4), 300
    shape, rope = AttentionShape(heads, kv_heads, size), Rope(1e4 ** -(np.arange(pairs) / pairs), adjacent)
    q, k, v = (rng.normal(size=(tokens, count, size)).astype("f4") for count in (heads, kv_heads, kv_heads))
    weight = rng.normal(size=(1, size)).astype("f4") if normed else None
    norm = Norm(buffer(weight)[0], 1e-5) if normed else None
    attention, program = AttentionKernels(shape, rope, tokens, tokens, pool.threads), Program(pool, tokens)
    attention.record(program, 1, norm, norm)

    def attend(cuts):
        cache = np.full((chunk_count(tokens), 2 * shape.chunk_bytes), 0xFF, np.uint8)  # unwritten scales are NaN
        chunks, outputs = array("q", map(memory.address, cache)), []
        for start, stop in zip([0, *cuts], [*cuts, tokens], strict=True):
            for target, source in [(attention.q, q), (attention.k, k), (attention.v, v)]:
                target[: stop - start] = source[start:stop].reshape(stop - start, -1)
            attention.plan([AttentionRun(chunks, start, stop - start)])
            program.run(stop - start)
            outputs.append(attention.out[: stop - start].copy())
        return np.concatenate(outputs)

    at_once = attend([])
    assert_close(at_once, reference_attention(q, k, v, rope, weight), 3e-4)
    assert np.array_equal(attend(range(1, tokens)), at_once)
    assert np.array_equal(attend([5, 123, 131, 250, 261]), at_once)


# For each path: an instruction that it must use, and those of better paths, which it must not.
INSTRUCTIONS = {
    "avx512": (r"vpdpbusd.*zmm", r"\{vex\}"),
    "avxvnni": (r"\{vex\}\s+vpdpbusd", r"zmm|%k[0-7]|mm(1[6-9]|[23]\d)"),
    "avx2": (r"vpmaddubsw", r"zmm|%k[0-7]|mm(1[6-9]|[23]\d)|vpdpbusd"),
    "neon": (r"sdot|saddlp|sadalp", r"\bz\d"),
    "portable": (r"mul|mla", r"%ymm|\tv[a-z]+\t|sdot"),
}


def test_a_path_uses_its_own_instructions_and_no_better_ones(pool):
    from ternary.kernels.source.compiler import compile_kernel

    if pool.isa.name not in INSTRUCTIONS:
        pytest.skip("the path is emulated")
    wanted, forbidden = INSTRUCTIONS[pool.isa.name]
    layouts = [Layout(pool.isa, **TERNARY, dense=dense) for dense in (True, False)]
    assembly = "".join(compile_kernel(each.kernel, pool.isa, {"layout": each}).get_asm_str() for each in layouts)
    assert re.search(wanted, assembly) and not re.search(forbidden, assembly)
    assert ("sdot" in assembly) == ("dotprod" in pool.isa.features)
    assert ("vpermb" in assembly) == pool.isa.byte_tables


@pytest.mark.parametrize("mistake", [lambda value: value > 5 and 1, lambda value: value == 0, lambda value: value != 0])
def test_python_cannot_decide_on_a_kernels_value(mistake):
    from llvmlite import ir

    from ternary.kernels.source.values import I64, Value

    function = ir.Function(ir.Module(), ir.FunctionType(I64, [I64]), "f")
    with pytest.raises(TypeError, match="only when the kernel runs"):
        mistake(Value(ir.IRBuilder(function.append_basic_block()), function.args[0]))


def test_threads_wait_only_between_steps_that_depend_on_each_other(pool):
    matrix = packed(Layout(pool.isa, **TERNARY), np.ones((64, 64), np.uint8), np.ones((64, 1), "f4"))
    program, (x, first, second) = Program(pool, 4), (memory.rows(4, 64) for _ in range(3))
    # Another view of the same memory, which only its address gives away.
    linear(program, x, [Product(matrix, first), Product(matrix, second), Product(matrix, second[:], Combine.ADD)])
    assert program.schedule(4)["barrier"].tolist() == [1, 0, 1, 1]


def test_a_call_that_breaks_a_kernels_contract_is_refused(pool):
    from ternary.kernels.source.work import Scratch

    matrix = packed(Layout(pool.isa, **TERNARY), np.ones((64, 64), np.uint8), np.ones((64, 1), "f4"))
    for out in (np.zeros((8, 64), np.float32), memory.rows(4, 64), memory.rows(8, 32)):
        with pytest.raises(ValueError, match=r"memory\.rows"):
            linear(Program(pool, 8), memory.rows(8, 64), [Product(matrix, out)])
    with pytest.raises(TypeError, match="size"):
        Program(pool, 1).add(Call("stream", {}), [], input=matrix.data)
    with pytest.raises(ValueError, match="scratch"):
        Scratch().take(WORK_BYTES + 1)


@settings(max_examples=8)
@given(st.sampled_from([4, 64, 2048]), st.integers(1, 3), st.integers(1, 5))
def test_the_rotation_is_the_hadamard_transform_and_its_inverse_undoes_it(pool, block, blocks, tokens):
    rng = np.random.default_rng(block)
    x, signs = rng.normal(size=(tokens, block * blocks)), rng.choice([-1, 1], block * blocks)
    program, rotation, (rotated, back) = (
        Program(pool, tokens),
        Rotation.from_signs(block, signs),
        (buffer(x), buffer(x)),
    )
    rotate(program, buffer(x), rotation, rotated)
    rotate(program, rotated, rotation, back, inverse=True)
    program.run(tokens)
    assert_close(rotated[:tokens], hadamard(x * signs, block))
    assert_close(back[:tokens], x)
