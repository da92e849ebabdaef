"""The sampling options, and the chain of stages that they describe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ternary.errors import TernaryError
from ternary.sampling.adjustments import LogitBias, Penalties
from ternary.sampling.candidates import Piece, Stage
from ternary.sampling.checks import check_integer
from ternary.sampling.dry import DEFAULT_BREAKERS, Dry
from ternary.sampling.filters import MinP, Temperature, TopK, TopP, Typical

MAX_STAGES = 256


@dataclass(frozen=True)
class SamplingOptions:
    """How tokens are chosen, with llama.cpp's meanings. `stages` replaces the chain that the others describe."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = 64
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    dry_sequence_breakers: Sequence[str] = DEFAULT_BREAKERS
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stages: Sequence[Stage] | None = None

    def __post_init__(self) -> None:
        self._described_chain(None)  # each stage checks its own values
        if self.seed is not None:
            check_integer("seed", self.seed, 0)
        if isinstance(self.stages, Sequence) and len(self.stages) > MAX_STAGES:
            raise TernaryError(f"stages has {len(self.stages)} entries, more than the limit of {MAX_STAGES}")
        if self.stages is not None and not (isinstance(self.stages, Sequence) and all(map(callable, self.stages))):
            raise TernaryError("stages must be a list of callables that take (candidates, history)")

    def chain(self, piece: Piece | None = None) -> list[Stage]:
        """The stages in order, as a new list to extend. DRY needs `piece` to see its sequence breakers."""
        return self._described_chain(piece) if self.stages is None else list(self.stages)

    def _described_chain(self, piece: Piece | None) -> list[Stage]:
        bias = LogitBias({} if self.logit_bias is None else self.logit_bias)
        penalties = Penalties(self.repeat_penalty, self.frequency_penalty, self.presence_penalty, self.repeat_last_n)
        dry = Dry(
            self.dry_multiplier,
            self.dry_base,
            self.dry_allowed_length,
            self.dry_penalty_last_n,
            self.dry_sequence_breakers,
            piece,
        )
        filters: list[Stage] = [TopK(self.top_k), Typical(self.typical_p), TopP(self.top_p), MinP(self.min_p)]
        temperature = Temperature(self.temperature)
        stages: list[tuple[Stage, bool]] = [
            (bias, len(bias.ids) > 0),
            (penalties, penalties.active),
            (dry, dry.active),
            # Greedy decoding means the largest logit, which typical sampling could remove.
            *((stage, self.temperature > 0) for stage in filters),
            (temperature, True),
        ]
        return [stage for stage, wanted in stages if wanted]
