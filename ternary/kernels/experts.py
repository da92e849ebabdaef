"""A mixture of experts: its buffers and its steps. A token reads only its experts, and an expert's tokens go together.

All experts' matrices of one kind are stacked as one tall matrix. `linear` records the steps for the first expert, and
the `run_experts` kernel runs them for any other.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggufio.types import round_up
from ternary.kernels import memory, records
from ternary.kernels.expert_records import (
    CHOICE,
    GROUP,
    GROUP_TOKENS,
    LANE_BYTES,
    MAX_EXPERTS,
    MAX_USED,
    MOVE,
    STEP_MOVES,
)
from ternary.kernels.layout import Matrix, PackedMatrix
from ternary.kernels.linear import Product, linear
from ternary.kernels.program import Call, Program

STACK_ROWS = 64  # in a packed stack each expert's rows are padded to a multiple of this, so that it starts a tile
_ITEMS_PER_THREAD = 2  # for a lone token


@dataclass(frozen=True)
class ExpertShape:
    experts: int
    used: int  # by each token
    units: int
    limit: float  # units are SiLU(min(gate, limit)) * clip(up, -limit, limit)


class ExpertKernels:
    """Serves any number of layers of one shape."""

    def __init__(self, width: int, shape: ExpertShape, capacity: int, threads: int) -> None:
        assert shape.used <= min(shape.experts, MAX_USED) and shape.experts <= MAX_EXPERTS
        self._shape, self._threads, places = shape, threads, capacity * shape.used
        self.input, self.scores = memory.rows(capacity, width), memory.rows(capacity, shape.experts)
        self._choices, self._sources = memory.zeros(places, CHOICE), memory.zeros(places, np.int64)
        self._groups = memory.zeros(shape.experts + places // GROUP_TOKENS, GROUP)
        self._gates, self._ups, self._outputs = (
            memory.rows(places + GROUP_TOKENS, columns) for columns in (shape.units, shape.units, width)
        )
        self._lanes, self._tickets = memory.zeros(threads * LANE_BYTES), memory.zeros(1, np.int64)
        self._gathered = {columns: memory.rows(threads * GROUP_TOKENS, columns) for columns in (width, shape.units)}
        self._scratch: dict[Hashable, np.ndarray] = {}
        self._parts: list[Program] = []  # they keep alive what their steps point to

    def record(self, program: Program, gate: Matrix, up: Matrix, down: Matrix, x: np.ndarray) -> None:
        """Add to x the outputs, for `input`, of the experts with the best `scores`."""
        shape = self._shape
        # The layer's own, since a thread that is late must still find how many items each step had.
        group_count = memory.zeros(1, np.int64)
        routes = {"groups": self._groups, "group_count": group_count, "sources": self._sources}
        choices = {"choices": self._choices, "used": shape.used}
        program.add(
            Call("route", {}),
            [self._choices, *routes.values()],
            **routes,
            **choices,
            scores=self.scores,
            scores_stride=self.scores.strides[0],
            experts=shape.experts,
        )
        self._record_products(program, routes, self.input, None, [Product(gate, self._gates), Product(up, self._ups)])
        self._record_products(program, routes, self._gates, self._ups, [Product(down, self._outputs)])
        program.add(
            Call("mix_experts", {}),
            [x],
            **choices,
            input=self._outputs,
            input_stride=self._outputs.strides[0],
            columns=x.shape[1],
            out=x,
            out_stride=x.strides[0],
        )

    def _record_products(
        self,
        program: Program,
        routes: dict[str, Any],
        source: np.ndarray,
        up: np.ndarray | None,
        stacks: Sequence[Product],
    ) -> None:
        gathered, rows = self._gathered[source.shape[1]], stacks[0].out.shape[1]
        wanted_parts = -(-_ITEMS_PER_THREAD * self._threads // self._shape.used)
        part_rows = round_up(-(-rows // wanted_parts), STACK_ROWS)
        parts = [self._part(program, gathered, stacks, start, start + part_rows) for start in range(0, rows, part_rows)]
        kernels = np.array([[part.schedule(n)["kernel"] for n in range(1, GROUP_TOKENS + 1)] for part in parts])
        program.add(
            Call("run_experts", {"gated": up is not None}),
            [gathered, *(product.out for product in stacks)],
            **routes,
            input=source,
            up=up,
            input_stride=source.strides[0],
            columns=source.shape[1],
            limit=self._shape.limit,
            gathered=gathered,
            gathered_stride=gathered.strides[0],
            parts=len(parts),
            part_steps=len(parts[0]),
            steps=np.concatenate([part.steps.view(np.uint8) for part in parts]),
            moves=np.array([self._moves(part, stacks) for part in parts], MOVE),
            kernels=np.ascontiguousarray(kernels.transpose(0, 2, 1)),
            lanes=self._lanes,
            lane_count=self._threads,
            tickets=self._tickets,
        )

    def _part(self, program: Program, x: np.ndarray, stacks: Sequence[Product], start: int, stop: int) -> Program:
        """The steps for some rows of the first expert."""
        part = Program(program.pool, GROUP_TOKENS)
        part.scratch, part.threads = self._scratch, 1
        outs = [product.out[:, start:stop] for product in stacks]
        linear(
            part, x, [Product(_rows(p.matrix, start, out.shape[1]), out) for p, out in zip(stacks, outs, strict=True)]
        )
        self._parts.append(part)
        return part

    def _moves(self, part: Program, stacks: Sequence[Product]) -> list[list[tuple[int, ...]]]:
        """Products are written by place. Everything before them is in the thread's lane."""
        moves: list[list[tuple[int, ...]]] = []
        matrices = (product.matrix for product in stacks)
        for step, call in zip(part.steps.view(np.uint8).reshape(len(part), -1), part.calls, strict=True):
            kind = call.arguments
            fields: Any = kind.fields
            arguments = step[records.ARGUMENTS_OFFSET :][: kind.itemsize].view(kind)[0]
            strides = {name: (0, 0, GROUP_TOKENS * arguments[f"{name}_stride"]) for name in ("input", "out")}
            if "weights" in fields:
                stack = next(matrices)
                rows = stack.rows // self._shape.experts
                strides |= {"out": (0, arguments["out_stride"], 0), "weights": (_row_bytes(stack, rows), 0, 0)}
                strides |= {"row_scales": (4 * rows, 0, 0)} if isinstance(stack, PackedMatrix) else {}
            own = [(records.ARGUMENTS_OFFSET + fields[name][1], *by) for name, by in strides.items()]
            moves.append([*own, *[(0, 0, 0, 0)] * (STEP_MOVES - len(own))])
        return moves


def _row_bytes(matrix: Matrix, rows: int) -> int:
    """What the first rows take."""
    if isinstance(matrix, PackedMatrix):
        assert rows % matrix.layout.isa.tile == 0
        return matrix.layout.size(rows, matrix.columns)
    return matrix.nbytes // matrix.rows * rows


def _rows(matrix: Matrix, first: int, count: int) -> Matrix:
    rest = replace(matrix, rows=count, data=matrix.data[_row_bytes(matrix, first) :])
    return replace(rest, row_scales=rest.row_scales[first:]) if isinstance(rest, PackedMatrix) else rest
