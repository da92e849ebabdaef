"""The layouts that kernels read quantized weights in. Every file format is repacked into one of them.

A matrix is cut into tiles of rows, and a tile into blocks of columns. A block holds its scales, its minimums, then
its codes as a run of words: four bytes for each row of the tile, so that one vector covers as many rows as it has
32-bit lanes. The bytes of a word are four neighbouring columns, a quad; each byte stacks several quads as digits.
"""

from dataclasses import dataclass

import numpy as np

from ggufio import Codes
from ggufio.types import round_up
from ternary.kernels import memory, sparse_quads, triples
from ternary.kernels.digits import from_digits, padded, trit_bytes
from ternary.kernels.isa import Isa
from ternary.kernels.lines import LineLayout
from ternary.kernels.records import TOKEN_TILE

TERNARY_BLOCK = 256  # the most columns whose products with trits are sure to fit in 16 bits
_TWO_BIT_BLOCK = 128  # likewise, with four levels
STEP_QUADS = 8
FINE_INPUT = 4 * STEP_QUADS
_PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


@dataclass(frozen=True)
class Layout:
    """weight = (code - zero) * scale + minimum"""

    isa: Isa
    levels: int  # codes are 0 to levels - 1
    zero: float  # whole, or halfway between two codes
    group: int  # columns that share a scale; 0 is a whole row
    half_scales: bool = False
    has_mins: bool = False
    fine_input: bool = False  # activations have a scale for every 32 columns, however large a group is
    binary: bool = False  # ternary without zeros: codes are 0 or 2, and take one bit
    dense: bool = True  # trits take fewer than two bits, where the instruction set can read those
    one_zero_in_four: bool = False  # as in STQ1_0
    expanded: bool = False  # each code has a byte of its own, in a kernel's scratch memory

    @property
    def segment(self) -> int:
        """Columns whose activations share a scale; 0 is a whole row."""
        return min(self.group, FINE_INPUT) if self.fine_input else self.group

    @property
    def block(self) -> int:
        if self.levels == 3:
            return TERNARY_BLOCK
        return _TWO_BIT_BLOCK if self.levels == 4 and not self.group else max(self.group, 32)

    @property
    def base3(self) -> bool:
        """Five codes to a byte."""
        return self._is_dense and self.isa.dense_trits == "base3"

    @property
    def triples(self) -> bool:
        """A block's codes are not words, but as `triples.py` describes."""
        return self._is_dense and self.isa.dense_trits == "triples"

    @property
    def sparse_quads(self) -> bool:
        """Its "triples" are as `sparse_quads.py` describes."""
        return self.triples and self.one_zero_in_four

    @property
    def kernel(self) -> str:
        return "shuffle_tables" if self.triples else "dot"

    @property
    def item_tiles(self) -> int:
        """In an item of that kernel's work."""
        return 2 if self.triples else 1

    @property
    def prompt_kernel(self) -> str | None:
        """The kernel for many tokens, if there is one."""
        if self.levels != 3:
            return None
        if "avx512bw" in self.isa.features:
            return "register_tables" if self._has_long_segments else None
        return "expanded_dot" if "dotprod" in self.isa.features else "memory_tables"

    @property
    def token_tile(self) -> int:
        """How many tokens that kernel does at once."""
        return 2 * self.isa.lanes if self.prompt_kernel == "memory_tables" else TOKEN_TILE

    @property
    def _is_dense(self) -> bool:
        return self.levels == 3 and self.dense and not (self.binary or self.expanded) and self._has_long_segments

    @property
    def _has_long_segments(self) -> bool:
        return not 0 < self.segment < 128

    @property
    def signed(self) -> bool:
        """Bytes hold code - zero."""
        return self.levels > 128 and not self.isa.unsigned_dot

    @property
    def stored_zero(self) -> float:
        return 0 if self.signed else self.zero

    @property
    def planes(self) -> tuple[int, ...]:
        """Bit widths that a code is split into, low bits first, so that each divides a byte."""
        return (8,) if self.expanded else (1,) if self.binary else _PLANES[(self.levels - 1).bit_length()]

    @property
    def step_quads(self) -> int:
        """A step is the shortest run of words that can be unpacked alone."""
        return 5 if self.base3 else STEP_QUADS

    @property
    def step_words(self) -> int:
        return 1 if self.base3 else sum(self.planes)

    @property
    def steps(self) -> int:
        return -(-self.block // (4 * self.step_quads))

    @property
    def word_bytes(self) -> int:
        return 4 * self.isa.tile

    @property
    def scale_bytes(self) -> int:
        """One group's scales for a tile."""
        return self.isa.tile * (2 if self.half_scales else 4)

    @property
    def header_bytes(self) -> int:
        return self.block // self.group * self.scale_bytes * (1 + self.has_mins) if self.group else 0

    @property
    def block_bytes(self) -> int:
        if self.triples:
            return self.header_bytes + (sparse_quads if self.sparse_quads else triples).BLOCK_BYTES
        return self.header_bytes + self.steps * self.step_words * self.word_bytes

    @property
    def index_bytes(self) -> int:
        """What a row's block takes as table indices, with its scales."""
        return self.block // 4 + (4 * self.block // self.group if self.group else 0)

    @property
    def row_multiple(self) -> int:
        """Of the rows that are packed together."""
        return self.isa.tile

    def size(self, rows: int, columns: int) -> int:
        return -(-rows // self.isa.tile) * -(-columns // self.block) * self.block_bytes

    def part(self, data: np.ndarray, shape: tuple[int, int], start: int, stop: int) -> np.ndarray:
        """Where these rows of a matrix lie."""
        return data[self.size(start, shape[1]) : self.size(stop, shape[1])]

    def pack(self, codes: np.ndarray, scales: np.ndarray, mins: np.ndarray | None, out: np.ndarray) -> None:
        """Fill `out` with some rows of a matrix. Scales for whole rows are kept apart, and are not written."""
        tiles, blocks = -(-len(codes) // self.isa.tile), -(-codes.shape[1] // self.block)
        target = out.reshape(tiles, blocks, self.block_bytes)
        if self.group:
            dtype = np.float16 if self.half_scales else np.float32
            parts = [self._by_tile(x, blocks, self.block // self.group) for x in (scales, mins) if x is not None]
            header = np.concatenate(parts, axis=2).astype(dtype, order="C")
            target[..., : self.header_bytes] = header.reshape(tiles, blocks, -1).view(np.uint8)
        if self.triples:
            whole = padded(codes, tiles * self.isa.tile, blocks * self.block, 1)
            return (sparse_quads if self.sparse_quads else triples).pack(whole, target[..., self.header_bytes :])
        if self.signed:
            codes = codes - np.uint8(self.zero)
        codes = padded(codes, len(codes), blocks * self.block)
        quads = np.zeros((blocks, self.steps * self.step_quads, self.isa.tile), np.uint32)
        for tile, rows in zip(target, self._by_tile(codes.view(np.uint32), blocks, self.block // 4), strict=True):
            quads[:, : self.block // 4] = rows
            words = self._stack(quads.reshape(blocks * self.steps, self.step_quads, -1))
            tile[:, self.header_bytes :] = words.reshape(blocks, -1).view(np.uint8)

    def _by_tile(self, values: np.ndarray, blocks: int, per_block: int) -> np.ndarray:
        """[row, column] as [tile, block, column in block, row in tile]."""
        values = padded(values, round_up(len(values), self.isa.tile), blocks * per_block)
        return values.reshape(-1, self.isa.tile, blocks, per_block).transpose(0, 2, 3, 1)

    def _stack(self, quads: np.ndarray) -> np.ndarray:
        """[step, quad, row] to [step, word, row]."""
        if self.base3:
            return trit_bytes(self.isa, quads[:, None])
        if self.binary:
            quads = quads >> np.uint32(1)
        words = []
        for width in self.planes:
            plane = quads if len(self.planes) == 1 else quads & np.uint32(0x01010101 * (2**width - 1))
            words.append(from_digits(plane.reshape(len(quads), width, 8 // width, -1), 2**width))
            if width != self.planes[-1]:
                quads = quads >> np.uint32(width)
        return np.concatenate(words, axis=1)


def word_layout(isa: Isa) -> Layout:
    """Two-bit trits with one scale a row, which every matrix kernel but `shuffle_tables` reads."""
    return Layout(isa, 3, 1, 0, dense=False)


@dataclass(frozen=True, eq=False)
class Rotation:
    """Signs, then the Walsh-Hadamard transform of each block. A matrix may be stored for an input rotated so."""

    block: int
    signs: np.ndarray  # over sqrt(block)

    @classmethod
    def from_signs(cls, block: int, signs: np.ndarray) -> Rotation:
        scaled = memory.rows(1, len(signs))[0]
        scaled[:] = signs * block**-0.5
        return cls(block, scaled)


@dataclass(frozen=True)
class PackedMatrix:
    layout: Layout | LineLayout
    rows: int
    columns: int
    data: np.ndarray
    row_scales: np.ndarray  # float32, zero for the rows that pad the last tile
    rotation: Rotation | None = None

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def fill(self, start: int, codes: Codes) -> None:
        """Some rows, from a multiple of the layout's `row_multiple`."""
        layout, stop = self.layout, start + len(codes.codes)
        layout.pack(*codes, out=layout.part(self.data, (self.rows, self.columns), start, stop))
        self.row_scales[start:stop] = 1 if layout.group else codes.scales[:, 0]


@dataclass(frozen=True)
class DenseMatrix:
    """Float weights, row by row as files hold them."""

    kind: str  # F32, F16 or BF16
    rows: int
    columns: int
    data: np.ndarray
    file: int = -1  # with `file_offset`, where picked rows are read from, in place of `data`
    file_offset: int = 0
    mapping: int = 0  # or the address of the mapped file's weights, in place of `data`
    scale: float = 1.0
    rotation: Rotation | None = None

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


Matrix = PackedMatrix | DenseMatrix
