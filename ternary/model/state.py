"""What the model remembers of one sequence. Nothing above this knows which kinds of layer are behind it."""

from collections.abc import Mapping, Sequence

from ternary.model.layers.base import Layer, Memory


class SequenceState:
    """Use it only on the model's thread.

    A KV cache can be cut anywhere, but a recurrent state or a sliding window falls back to a mark. So after
    `rewind`, `tokens` may be shorter than was asked, and the caller feeds the rest again.
    """

    def __init__(self, memories: Mapping[Layer, Memory]) -> None:
        self.memories = memories
        self.tokens: list[int] = []
        self.marks: Sequence[int] = ()  # lengths to which it is likely to be rewound, likeliest first

    def shared_prefix(self, tokens: Sequence[int]) -> int:
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        return next((index for index, (own, other) in pairs if own != other), min(len(self.tokens), len(tokens)))

    def resumable(self, length: int) -> int:
        """The most of its first `length` tokens that need not be fed again."""
        while length != (kept := min((memory.resumable(length) for memory in self.memories.values()), default=length)):
            length = kept
        return length

    def fork(self, source: SequenceState, length: int) -> None:
        """Become the first `length` tokens of `source`, or as many of them as are resumable."""
        length = source.resumable(min(length, len(source.tokens)))
        if source is not self:
            self.tokens = []  # in case memory runs out halfway
        for layer, memory in self.memories.items():
            memory.resume(source.memories[layer], length)
        if source is self:
            del self.tokens[length:]
        else:
            self.tokens = source.tokens[:length]

    def rewind(self, length: int) -> None:
        self.fork(self, length)
