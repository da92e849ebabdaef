"""A list of kernel calls, recorded once in Python and then run by the pool in one native call."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ggufio.types import round_up
from ternary.kernels import loader, memory, records
from ternary.kernels.layout import TERNARY_BLOCK, DenseMatrix, Matrix, PackedMatrix
from ternary.kernels.pool import Pool, system_function
from ternary.kernels.records import Combine


class Product(NamedTuple):
    matrix: Matrix
    out: np.ndarray
    combine: Combine = Combine.STORE


class Norm(NamedTuple):
    weight: np.ndarray  # from memory.rows
    epsilon: float


class Program:
    """Buffers come from `memory.rows`, with a row for each of `capacity` tokens rounded up to a multiple of 32."""

    def __init__(self, pool: Pool, capacity: int) -> None:
        self.pool, self.capacity = pool, capacity
        self._recorded: list[np.ndarray] = []
        self._steps = np.empty(0, records.STEP)
        self.kernels: list[tuple[str, dict[str, Any]]] = []
        self._tokens = 0  # what the steps are set up for
        self._addresses: dict[bool, np.ndarray] = {}
        self._arrays: list[np.ndarray] = []  # steps hold only their addresses
        self._scratch: dict[tuple[int, int] | int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._recorded)

    def add(self, kernel: str, variant: dict[str, Any], barrier: bool = True, **arguments: Any) -> None:
        """Record a call. Arrays are passed by address; arguments left out or None are zero."""
        step = np.zeros(1, records.STEP)
        step["barrier"] = barrier
        self.kernels.append((kernel, variant))
        record = _arguments(step, kernel)[0]
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                self._arrays.append(value)
                value = memory.address(value)
            record[name] = value or 0
        self._recorded.append(step)

    def run(self, tokens: int, start: int = 0, stop: int | None = None) -> None:
        assert 0 < tokens <= self.capacity
        steps = self.steps
        if tokens != self._tokens:
            steps["kernel"], steps["tokens"], self._tokens = self.load(tokens), tokens, tokens
        self.pool.run(steps[start:stop])

    def load(self, tokens: int) -> np.ndarray:
        """Each step's kernel for this many tokens, compiled if it has to be."""
        isa = self.pool.isa
        many = tokens >= isa.table_tokens
        if many not in self._addresses:
            self._addresses[many] = np.array(
                [
                    loader.load(isa.table_kernel if many and _suits_tables(variant) else name, isa, **variant)
                    for name, variant in self.kernels
                ]
            )
        return self._addresses[many]

    def normalize(self, x: np.ndarray, norm: Norm, out: np.ndarray) -> None:
        self.add("normalize", {}, **_row_arguments(x, norm, out))

    def linear(self, x: np.ndarray, products: Sequence[Product], norm: Norm | None = None) -> None:
        """Multiply the (normalized) rows of x by each matrix. Neighbours that can share their input do."""
        for form, run in itertools.groupby(products, lambda product: _input_form(product.matrix)):
            members = list(run)
            source = self._floats(x, norm) if form is None else self._bytes(x, norm, *form)
            for product, following in itertools.zip_longest(members, members[1:]):
                self._multiply(source, product, barrier=following is None or following.out is product.out)

    def linear_on_picks(self, x: np.ndarray, matrix: Matrix, picks: np.ndarray, out: np.ndarray) -> np.void:
        """Multiply one token by the rows of a float matrix, or the tiles of a grouped one, that `picks` lists.

        This ends the program. Before each run, set `rows` in the returned arguments to the number of outputs.
        """
        more: dict[str, Any] = {"picks": picks}
        if isinstance(matrix, PackedMatrix):
            assert matrix.layout.group  # so that its row scales are all the same
            x = self._bytes(x, None, matrix.layout.group, matrix.layout.stored_zero)
        elif hasattr(os, "pread") and matrix.file >= 0:
            more |= {"read": system_function("pread"), "file": matrix.file, "file_offset": matrix.file_offset}
        self._multiply(x, Product(matrix, out), barrier=True, **more)
        return _arguments(self.steps[-1:], self.kernels[-1][0])[0]

    def _floats(self, x: np.ndarray, norm: Norm | None) -> np.ndarray:
        if norm is None:
            return x
        if x.shape[1] not in self._scratch:
            self._scratch[x.shape[1]] = memory.rows(*x.shape)
        self.normalize(x, norm, self._scratch[x.shape[1]])
        return self._scratch[x.shape[1]]

    def _bytes(self, x: np.ndarray, norm: Norm | None, group: int, zero: int) -> np.ndarray:
        columns = x.shape[1]
        if (columns, group) not in self._scratch:
            segments = -(-columns // group) if group else 1
            size = _segments_offset(columns) + segments * records.SEGMENT_BYTES
            self._scratch[columns, group] = memory.zeros((len(x), round_up(size, 128) + 64))
        out = self._scratch[columns, group]
        arguments = _row_arguments(x, norm, out)
        self.add("quantize", {"group": group}, **arguments, segments=_segments_offset(columns), zero=zero)
        return out

    def _multiply(self, source: np.ndarray, product: Product, barrier: bool, **more: Any) -> None:
        matrix, out, combine = product
        isa = self.pool.isa
        if isinstance(matrix, DenseMatrix):
            kernel, variant = "dense", dict[str, Any](format=matrix.kind, tail=matrix.columns % isa.lanes)
            more["scale"] = matrix.scale
        else:
            kernel, variant = "dot", {"layout": matrix.layout}
            more |= {"row_scales": matrix.row_scales, "segments": _segments_offset(matrix.columns)}
        self.add(
            kernel,
            variant,
            barrier,
            input=source,
            input_stride=source.strides[0],
            out=out,
            out_stride=out.strides[0],
            combine=int(combine),
            weights=matrix.data,
            rows=matrix.rows,
            columns=matrix.columns,
            **more,
        )

    @property
    def steps(self) -> np.ndarray:
        if len(self._steps) != len(self._recorded):
            data = memory.zeros(len(self._recorded) * records.STEP.itemsize)
            np.concatenate([step.view(np.uint8) for step in self._recorded], out=data)
            self._steps = data.view(records.STEP)
        return self._steps


def _arguments(step: np.ndarray, kernel: str) -> np.ndarray:
    dtype = records.ARGUMENTS[kernel]
    return step.view(np.uint8)[records.ARGUMENTS_OFFSET :][: dtype.itemsize].view(dtype)


def _suits_tables(variant: dict[str, Any]) -> bool:
    return "layout" in variant and variant["layout"].block == TERNARY_BLOCK


def _input_form(matrix: Matrix) -> tuple[int, int] | None:
    return (matrix.layout.group, matrix.layout.stored_zero) if isinstance(matrix, PackedMatrix) else None


def _segments_offset(columns: int) -> int:
    return round_up(columns, TERNARY_BLOCK) + 64


def _row_arguments(x: np.ndarray, norm: Norm | None, out: np.ndarray) -> dict[str, Any]:
    weight, epsilon = norm or (None, 0.0)
    return {
        "input": x,
        "input_stride": x.strides[0],
        "columns": x.shape[1],
        "norm": weight,
        "epsilon": epsilon,
        "out": out,
        "out_stride": out.strides[0],
    }
