"""The transformer: its graph, recorded once, and the one forward pass that everything else uses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ternary.errors import TernaryError
from ternary.kernels import memory
from ternary.kernels.attention import Attention, AttentionShape, Run
from ternary.kernels.pool import Pool
from ternary.kernels.program import Product, Program
from ternary.kernels.records import Combine
from ternary.model.config import Config
from ternary.model.weights import Weights

BATCH_TOKENS = 256  # in one pass


class KVCache:
    """One sequence's keys and values. It takes memory only as it fills."""

    def __init__(self, shape: AttentionShape, capacity: int) -> None:
        self._shape, self.capacity = shape, capacity
        self._data = memory.zeros(shape.cache_bytes(capacity))
        self.address = memory.address(self._data)
        self.tokens: list[int] = []

    def cut(self, length: int) -> None:
        del self.tokens[length:]

    def shared_prefix(self, tokens: Sequence[int]) -> int:
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        return next((index for index, (own, other) in pairs if own != other), min(len(self.tokens), len(tokens)))

    def copy_prefix(self, source: "KVCache", length: int) -> None:
        if source is not self:
            size = self._shape.cache_bytes(length)
            self._data[:size] = source._data[:size]
        self.tokens = source.tokens[:length]


class Feed(NamedTuple):
    """New tokens for one sequence. The hidden states of the last `wanted` of them are returned."""

    cache: KVCache
    tokens: Sequence[int]
    wanted: int


class Model:
    def __init__(self, config: Config, weights: Weights, pool: Pool, context: int) -> None:
        self.config, self.context, self._weights = config, context, weights
        self._x, self._hidden = (memory.rows(BATCH_TOKENS, config.width) for _ in range(2))
        self._ffn = memory.rows(BATCH_TOKENS, config.ffn)
        self._attention = Attention(config.attention, config.rope, BATCH_TOKENS, context, pool.threads)
        self.program = Program(pool, BATCH_TOKENS)
        for layer in range(config.attention.layers):
            self._record_layer(layer)
        self.program.normalize(self._x, weights.norms["output_norm.weight"], self._hidden)

    def _record_layer(self, layer: int) -> None:
        program, attention, x, ffn = self.program, self._attention, self._x, self._ffn
        q, k, v, output, gate, up, down = (
            self._weights.matrices[f"blk.{layer}.{name}.weight"]
            for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
        )
        attn_norm, q_norm, k_norm, attn_sub_norm, ffn_norm, ffn_sub_norm = (
            self._weights.norms.get(f"blk.{layer}.{name}_norm.weight")  # None where the architecture has none
            for name in ("attn", "attn_q", "attn_k", "attn_sub", "ffn", "ffn_sub")
        )

        # x += output(attention(q(x), k(x), v(x)))
        program.linear(x, [Product(q, attention.q), Product(k, attention.k), Product(v, attention.v)], attn_norm)
        attention.record_store(program, layer, q_norm, k_norm)
        self._caches_filled = len(program)
        attention.record_attend(program, layer)
        program.linear(attention.out, [Product(output, x, Combine.ADD)], attn_sub_norm)

        # x += down(activation(gate(x)) * up(x))
        program.linear(x, [Product(gate, ffn), Product(up, ffn, self.config.architecture.gate)], ffn_norm)
        program.linear(ffn, [Product(down, x, Combine.ADD)], ffn_sub_norm)

    def new_cache(self, capacity: int | None = None) -> KVCache:
        return KVCache(self.config.attention, capacity or self.context)

    def forward(self, feeds: Sequence[Feed]) -> np.ndarray:
        """Extend each cache by its tokens. Returns the wanted hidden states, after the final norm, in order."""
        tokens = [token for feed in feeds for token in feed.tokens]
        # Kernels check no bounds.
        if not 0 < len(tokens) <= BATCH_TOKENS or any(
            len(cache.tokens) + len(new) > min(cache.capacity, self.context) for cache, new, _ in feeds
        ):
            raise TernaryError("the tokens do not fit in one pass or in the context")
        self._weights.embed(tokens, self._x)
        runs = [Run(cache.address, len(cache.tokens), len(new)) for cache, new, _ in feeds]
        self._attention.set_positions([run.position + index for run in runs for index in range(run.tokens)])
        self._attention.plan(runs)
        wanted = sum(feed.wanted for feed in feeds)
        if wanted == len(tokens):
            self.program.run(wanted)
        else:
            # Once the last layer has its keys and values, only the wanted tokens need go on.
            self.program.run(len(tokens), stop=self._caches_filled)
            if wanted:
                self._keep_wanted(feeds, runs)
                self.program.run(wanted, start=self._caches_filled)
        for cache, new, _ in feeds:
            cache.tokens.extend(new)
        return self._hidden[:wanted].copy()

    def _keep_wanted(self, feeds: Sequence[Feed], runs: Sequence[Run]) -> None:
        rows, tails, end = list[int](), [], 0
        for feed, run in zip(feeds, runs, strict=True):
            end += run.tokens
            rows.extend(range(end - feed.wanted, end))
            tails.append(Run(run.cache, run.position + run.tokens - feed.wanted, feed.wanted))
        for buffer in (self._x, self._attention.queries):
            buffer[: len(rows)] = buffer[rows]
        self._attention.plan(tails)
