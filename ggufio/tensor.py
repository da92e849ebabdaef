"""One tensor of an open file, decoded a range of rows at a time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ggufio import tl_decoders
from ggufio.bits import unpack
from ggufio.blocks import DECODERS
from ggufio.errors import GGUFError
from ggufio.header import TensorEntry
from ggufio.source import Source
from ggufio.tile_sizes import TileFinder, Tiles
from ggufio.types import SCALE_TAIL, Codes, TensorType, round_up

# Weights in a run of I2_S, by the processor that the quantizer was built for.
I2S_RUNS = {"x86": 128, "arm": 64}
# Weights decoded in one step: few enough that the temporaries stay in the processor's cache.
_PIECE = 1 << 20
_FLOAT_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Tensor:
    """Reading is safe from any number of threads, and after a fork."""

    def __init__(
        self,
        source: Source,
        entry: TensorEntry,
        kind: TensorType,
        nbytes: int,
        problem: str | None,
        tile_finder: TileFinder,
        i2s_layout: str,
    ) -> None:
        self.name, self.shape, self.offset = entry.name, entry.shape, entry.offset
        self.type, self.nbytes = kind, nbytes
        self.tiles: Tiles | None = None
        self._source = source
        self._rows, self._columns = math.prod(self.shape[:-1]), self.shape[-1]
        self._i2s_run = I2S_RUNS[i2s_layout]
        if kind.name in ("TL1", "TL2"):
            try:
                self.tiles = tile_finder.find(kind.name, self._rows, self._columns)
            except GGUFError as error:
                problem = str(error)
        elif kind.name == "I2_S" and self._rows * self._columns % self._i2s_run:
            problem = f"its shape {self.shape} does not fill whole I2_S runs of {self._i2s_run}"
        self.problem = problem and f"tensor {self.name}: {problem}"

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.type.name})"

    @property
    def fileno(self) -> int:
        return self._source.fileno

    @property
    def data(self) -> np.ndarray:
        """The stored bytes, as a read-only view of the memory map."""
        return self._source.view(self.offset, self.nbytes)

    def map(self) -> int:
        """The address of the stored bytes, for native code. Unlike `data`, it keeps nothing mapped past `close`."""
        return self._source.keep_mapped(self.offset, self.nbytes)

    def read(self, offset: int, size: int) -> np.ndarray:
        """Some of the stored bytes, without mapping their pages into this process."""
        return self._source.read(self._locate(offset, size), size)

    def read_into(self, out: np.ndarray, offset: int = 0) -> None:
        """Fill a contiguous uint8 array with the stored bytes from `offset` on, without a second copy."""
        if out.dtype != np.uint8 or not out.flags.c_contiguous or not out.flags.writeable:
            raise GGUFError("read_into needs a writable, contiguous uint8 array")
        self._source.read_into(out.reshape(-1).data, self._locate(offset, out.size))

    def _locate(self, offset: int, size: int) -> int:
        if not 0 <= offset <= offset + size <= self.nbytes:
            raise GGUFError(f"tensor {self.name} has {self.nbytes:,} bytes, so no bytes {offset} to {offset + size}")
        return self.offset + offset

    def floats(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows `start` to `stop` as float32 [rows, K]. A vector is one row, and comes back as a vector."""
        start, stop = self._row_range(start, stop)
        if self.type.levels:
            values = self._weights(self.codes(start, stop))
        else:
            row_bytes = self._columns * self.type.block_bytes
            values = self._widened(self.read(start * row_bytes, (stop - start) * row_bytes).data)
        return values.reshape(-1) if len(self.shape) == 1 else values.reshape(stop - start, self._columns)

    def take(self, rows: Sequence[int]) -> np.ndarray:
        """These rows of a matrix as float32 [rows, K]. They are decoded together, where each has bytes of its own."""
        if self.type.levels and not self.type.group:
            return np.concatenate([self.floats(row, row + 1) for row in rows])
        row_bytes = self.nbytes // self._rows
        stored = memoryview(bytearray(len(rows) * row_bytes))
        for index, row in enumerate(rows):
            start = self.offset + self._row_range(row, row + 1)[0] * row_bytes
            self._source.read_into(stored[index * row_bytes : (index + 1) * row_bytes], start)
        if self.type.levels:
            values = self._weights(self._finite(self._decode(np.frombuffer(stored, np.uint8), len(rows))))
        else:
            values = self._widened(stored)
        return values.reshape(len(rows), self._columns)

    def codes(self, start: int = 0, stop: int | None = None) -> Codes:
        """Rows `start` to `stop` of a quantized tensor, without rounding anything."""
        start, stop = self._row_range(start, stop)
        if not self.type.levels:
            raise GGUFError(f"tensor {self.name} is {self.type.name}, which has no codes")
        try:
            if self.type.name in DECODERS:
                result = self._block_codes(start, stop)
            else:
                codes = self._tiled_codes(start, stop, self.tiles) if self.tiles else self._i2s_codes(start, stop)
                scale = self.read(self.nbytes - SCALE_TAIL, 4).view("<f4")
                result = Codes(codes, np.full((stop - start, 1), scale, np.float32))
        except tl_decoders.ImpossibleCode:
            raise GGUFError(f"tensor {self.name} is corrupt: it holds a code that {self.type.name} lacks") from None
        return self._finite(result)

    def _widened(self, stored: memoryview) -> np.ndarray:
        values = np.frombuffer(stored, _FLOAT_STORAGE[self.type.name])
        if self.type.name == "BF16":
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)

    def _finite(self, result: Codes) -> Codes:
        if not all(np.isfinite(values).all() for values in result[1:] if values is not None):
            raise GGUFError(f"tensor {self.name} is corrupt: it has a non-finite scale")
        return result

    def _weights(self, rows: Codes) -> np.ndarray:
        codes, scales, mins = rows
        values = codes.reshape(*scales.shape, self.type.group or self._columns).astype(np.float32)
        values -= self.type.zero
        values *= scales[..., None]
        if mins is not None:
            values += mins[..., None]
        return values

    def _row_range(self, start: int, stop: int | None) -> tuple[int, int]:
        """As in a slice, `stop` may pass the last row."""
        if self.problem:
            raise GGUFError(self.problem)
        end = self._rows if stop is None else min(int(stop), self._rows)
        if not 0 <= start <= end or (start == self._rows and stop != start):
            raise GGUFError(f"tensor {self.name} has {self._rows} rows, so no rows {start} to {stop}")
        return int(start), end

    def _i2s_codes(self, start: int, stop: int) -> np.ndarray:
        begin, end = start * self._columns, stop * self._columns
        first = begin - begin % self._i2s_run
        codes = np.empty(round_up(end, self._i2s_run) - first, np.uint8)
        for low, high in _steps(0, len(codes), _PIECE):
            packed = self.read((first + low) // 4, (high - low) // 4)
            words = packed.view(np.uint64)
            if np.bitwise_or.reduce(words & (words >> 1)) & 0x5555555555555555:
                raise tl_decoders.ImpossibleCode
            unpack(packed, 2, self._i2s_run // 4, high_first=True, out=codes[low:high])
        return codes[begin - first : end - first].reshape(stop - start, self._columns)

    def _tiled_codes(self, start: int, stop: int, tiles: Tiles) -> np.ndarray:
        first = start - start % tiles.rows
        codes = np.empty((round_up(stop, tiles.rows) - first, self._columns), np.uint8)
        for tile, out in enumerate(codes.reshape(-1, tiles.rows, self._columns), first // tiles.rows):
            if self.type.name == "TL1":
                tl_decoders.decode_tl1(self.read, tile, tiles, out)
            else:
                tl_decoders.decode_tl2(self.read, tile, tiles, self._rows, out)
        return codes[start - first : stop - first]

    def _block_codes(self, start: int, stop: int) -> Codes:
        kind = self.type
        together = 4 if kind.name == "IQ2_BN_R4" else 1
        first, last = start - start % together, round_up(stop, together)
        step = round_up(_PIECE // self._columns + 1, together)
        if 0 < last - first <= 2 * step:  # spares the usual caller a copy
            result = self._decode_rows(first, last)
        else:
            scales = np.empty((last - first, self._columns // kind.group if kind.group else 1), np.float32)
            codes = np.empty((last - first, self._columns), np.uint8)
            result = Codes(codes, scales, np.empty_like(scales) if kind.has_mins else None)
            for low, high in _steps(first, last, step):
                for whole, part in zip(result, self._decode_rows(low, high), strict=True):
                    if whole is not None:
                        whole[low - first : high - first] = part
        wanted = slice(start - first, stop - first)
        return Codes(result.codes[wanted], result.scales[wanted], None if result.mins is None else result.mins[wanted])

    def _decode_rows(self, start: int, stop: int) -> Codes:
        row_bytes = self.nbytes // self._rows
        return self._decode(self.read(start * row_bytes, (stop - start) * row_bytes), stop - start)

    def _decode(self, stored: np.ndarray, rows: int) -> Codes:
        kind = self.type
        blocks = stored.reshape(-1, len(stored) // rows if kind.row_scale_bytes else kind.block_bytes)
        with np.errstate(invalid="ignore"):  # non-finite scales are reported by name
            codes, scales, mins = DECODERS[kind.name](blocks)
        if kind.name.startswith("IQ2_BN") and codes.max() >= kind.levels:
            raise tl_decoders.ImpossibleCode
        return Codes(
            codes.reshape(rows, -1), scales.reshape(rows, -1), None if mins is None else mins.reshape(rows, -1)
        )


def _steps(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + step, stop)) for low in range(start, stop, step))
