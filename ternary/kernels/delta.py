"""The gated delta rule for a ragged batch: its buffers and its steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ternary.kernels import memory, records
from ternary.kernels.delta_layout import MAX_GUESSES, DeltaShape
from ternary.kernels.linear import Norm
from ternary.kernels.program import Call, Program


class DeltaRun(NamedTuple):
    """Consecutive rows of a batch that continue one sequence.

    A state cannot be rewound, so guesses leave it alone and go to the log. The next run replays the right ones.
    """

    state: np.ndarray  # as it was `replay` tokens before `position`; at the start of a sequence, anything
    log: np.ndarray | None
    position: int
    tokens: int
    replay: int
    guesses: int  # how many of the last tokens are
    checkpoints: Mapping[int, np.ndarray]  # where to copy the state when the sequence has so many tokens


class DeltaKernels:
    """Serves `layers` layers of one shape, which share their buffers and each sequence's state."""

    def __init__(self, shape: DeltaShape, layers: int, capacity: int) -> None:
        assert capacity <= records.MAX_TOKENS and shape.head_size % 16 == 0 and shape.taps > 1
        self._shape = shape
        self.state_bytes, self.log_bytes = layers * shape.state_bytes, shape.log_entry(layers, 0)
        self.u = memory.rows(capacity, shape.heads * shape.head_size)
        self.z, self.out = (memory.rows(capacity, shape.value_heads * shape.head_size) for _ in range(2))
        self.alpha, self.beta = (memory.rows(capacity, shape.value_heads) for _ in range(2))
        self._prepared = memory.zeros((capacity, shape.prepared(shape.heads) + 64))
        self._checkpoints = memory.zeros(capacity, np.int64)
        self._batch = memory.zeros(1, records.DELTA_BATCH)
        self._runs: Sequence[DeltaRun] = ()
        self._records = np.empty(0, records.DELTA_RUN)

    def record_convolve(
        self,
        program: Program,
        layer: int,
        weights: np.ndarray,
        decay_scale: np.ndarray,
        bias: np.ndarray,
        epsilon: float,
    ) -> None:
        """`weights` are [channel, tap]."""
        shape = self._shape
        by_head = memory.zeros((shape.heads, shape.taps, shape.head_size), np.float32)
        by_head[:] = weights.reshape(shape.heads, shape.head_size, shape.taps).transpose(0, 2, 1)
        program.add(
            Call("convolve", {"shape": shape}),
            [self._prepared],
            **self._common(layer),
            input=self.u,
            input_stride=self.u.strides[0],
            weights=by_head,
            alpha=self.alpha,
            beta=self.beta,
            gate_stride=self.alpha.strides[0],
            decay_scale=decay_scale,
            bias=bias,
            epsilon=epsilon,
        )

    def record_rule(self, program: Program, layer: int, norm: Norm, grouped: bool) -> None:
        """With `grouped`, the value heads that share a key head lie side by side in `out`."""
        program.add(
            Call("delta_rule", {"shape": self._shape}),
            [self.out],
            **self._common(layer),
            gate=self.z,
            gate_stride=self.z.strides[0],
            norm=norm.weight,
            epsilon=norm.epsilon,
            out=self.out,
            out_stride=self.out.strides[0],
            grouped=grouped,
        )

    def plan(self, runs: Sequence[DeltaRun]) -> None:
        """Describe the batch that the next pass will see."""
        self._checkpoints[:] = 0
        described, row = [], 0
        for state, log, position, count, replay, guesses, checkpoints in runs:
            assert len(state) == self.state_bytes and guesses < count and 0 <= replay <= position
            assert max(replay, guesses) <= (0 if log is None else MAX_GUESSES)
            log_address = 0 if log is None else memory.address(log)
            described.append((row, count, position, replay, count - guesses, memory.address(state), log_address))
            for length, copy in checkpoints.items():
                assert len(copy) == self.state_bytes and 0 < length - position <= count
                self._checkpoints[row + length - position - 1] = memory.address(copy)
            row += count
        self._runs, self._records = runs, np.array(described, records.DELTA_RUN)
        self._batch[0] = memory.address(self._records), len(runs)

    def narrow(self, rows: Sequence[int], wanted: Sequence[int]) -> None:
        """After the rule: go on with only these rows."""
        self.out[: len(rows)] = self.out[rows]

    def _common(self, layer: int) -> dict[str, Any]:
        return {
            "batch": self._batch,
            "layer": layer,
            "prepared": self._prepared,
            "prepared_stride": self._prepared.strides[0],
            "checkpoints": self._checkpoints,
        }
