"""A model's graph and dimensions, from a GGUF's metadata. Whatever would give wrong text is refused here by name."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ggufio import GGUFFile, StringArray, Tensor
from ternary.errors import TernaryError
from ternary.kernels import records
from ternary.kernels.layout import Rotation
from ternary.model import rotation
from ternary.model.architectures import ARCHITECTURES
from ternary.model.keys import Keys
from ternary.model.layers.base import Block, Layer, Shapes
from ternary.model.names import EMBEDDING, FINAL_NORM
from ternary.model.outline import ACTIVATION_KEY, WINDOW_KEY, Outline

MAX_CONTEXT = 1 << 20
_MAX_BLOCKS = 1024
_MAX_VOCABULARY = 1 << 22
# Our converter sets it for a model trained on one int8 scale per token. I2_S implies that; block types do not.
BITNET_KEY = "general.bitnet_activations"
NO_HEAD = "this is an embedding model: it gives vectors (`embed`), and cannot generate or score text"

Pooling = Literal["mean", "first", "last"]
_POOLINGS: dict[int, Pooling | None] = {0: None, 1: "mean", 2: "first", 3: "last"}

# Keys that change the graph, with the values at which they do not. An architecture may read them for itself.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (1, 0),
    "expert_count": (0,),
    "expert_shared_count": (0,),
    "final_logit_softcapping": (0,),
    "logit_scale": (1, 0),
    "n_deepstack_layers": (0,),
    "num_loops": (1,),
    "residual_scale": (1, 0),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "ssm.dt_b_c_rms": (False,),
    "swin_norm": (False,),
    "use_parallel_residual": (False,),
}
_HARMLESS = [
    # They only describe.
    *["classifier.output_labels", "rope.scaling.finetuned", "tensor_data_layout", "vocab_size_unpadded"],
    # For images, encoders and LayerNorm.
    *["rope.dimension_sections", "rope.section_order", "decoder_start_token_id", "attention.layer_norm_epsilon"],
    # For sliding windows, where the architecture has none.
    *["attention.sliding_window_pattern", "rope.freq_base_swa"],
    # For experts, where the architecture has none.
    *["expert_used_count", "expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_gating_func"],
    *["expert_group_count", "expert_group_used_count", "expert_weights_scale", "expert_weights_norm"],
    "leading_dense_block_count",
]


@dataclass(frozen=True)
class Config:
    name: str
    width: int
    vocabulary: int
    context: int
    epsilon: float
    blocks: tuple[Block, ...]
    embedding_scale: float
    head_scale: float  # multiplies the logits
    pooling: Pooling | None  # only an embedding model's file has one
    rotations: Mapping[str, Rotation]  # by the name of the tensor
    draft_prefixes: tuple[str, ...]  # of the tensors of draft (MTP) blocks, which are not run
    bitnet_activations: bool  # trained on activations with one int8 scale per token
    repairs: tuple[str, ...]

    @property
    def generates(self) -> bool:
        """An embedding model does not: it has no head, or one that its training left behind."""
        return self.pooling is None

    def layers(self) -> Iterator[tuple[str, Layer]]:
        """Each with the prefix of its tensors' names."""
        return ((f"blk.{number}.", layer) for number, block in enumerate(self.blocks) for layer in block)

    def layer_counts(self) -> Counter[Layer]:
        return Counter(layer for _, layer in self.layers())

    def parameter_shapes(self) -> Shapes:
        """Every tensor that is not a matrix."""
        shapes = {prefix + name: shape for prefix, layer in self.layers() for name, shape in layer.parameters().items()}
        return shapes | {FINAL_NORM: (self.width,)}

    def memory_bytes(self, positions: int) -> int:
        """What one sequence of this length takes."""
        return sum(layer.memory_bytes(count, positions) for layer, count in self.layer_counts().items())

    def checkpoint_bytes(self) -> int:
        return sum(layer.checkpoint_bytes(count) for layer, count in self.layer_counts().items())


def read_config(file: GGUFFile) -> Config:
    """Raises TernaryError unless the file's metadata describes a model that can run."""
    if not file.tensors:
        raise TernaryError("the file has no tensors; if it is a vocabulary, only `ternary tokenize` can use it")
    return _read(file.metadata, file.tensors)


def tensor_shapes(metadata: Mapping[str, Any]) -> Shapes:
    """Every tensor that a file with this metadata must have, block by block. The head is optional."""
    config = _read(metadata, {})
    shapes: Shapes = {EMBEDDING: (config.vocabulary, config.width)}
    for prefix, layer in config.layers():
        shapes |= {prefix + name: shape for name, shape in layer.parameters().items()}
        shapes |= {f"{prefix}{name}.weight": shape for name, shape in layer.matrices().items()}
    return shapes | {FINAL_NORM: (config.width,)}


def _read(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Config:
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise TernaryError(f"the architecture {str(name)[:60]!r} is not supported, only {', '.join(ARCHITECTURES)}")
    keys, rotation_keys = Keys(metadata, name), Keys(metadata, rotation.PREFIX)
    if tensors and EMBEDDING not in tensors:
        raise TernaryError(f"the file lacks the tensor {EMBEDDING}")
    vocabulary = keys.integer("vocab_size", _MAX_VOCABULARY, tensors[EMBEDDING].shape[0] if tensors else None)
    width, blocks = keys.integer("embedding_length", records.MAX_WIDTH), keys.integer("block_count", _MAX_BLOCKS)
    keys.choice("embedding_length_out", (width, 0), width)
    draft_prefixes = read_draft_prefixes(keys)
    repairs = _settle_bitnet_gate(metadata, keys, name, vocabulary)
    outline = Outline(keys, tensors, width, blocks - len(draft_prefixes), rotation_keys)
    graph, is_bitnet = ARCHITECTURES[name](outline), name.startswith("bitnet") or bool(outline.input_norms())
    config = Config(
        name=name,
        width=width,
        vocabulary=vocabulary,
        context=keys.integer("context_length", 2**32),
        epsilon=keys.real("attention.layer_norm_rms_epsilon"),
        blocks=tuple(graph.blocks),
        embedding_scale=graph.embedding_scale,
        head_scale=graph.head_scale,
        pooling=_POOLINGS[keys.choice("pooling_type", _POOLINGS, 0)],
        rotations=rotation.read_rotations(rotation_keys, name, tensors, draft_prefixes) if tensors else {},
        draft_prefixes=draft_prefixes,
        bitnet_activations=is_bitnet or metadata.get(BITNET_KEY) is True,
        repairs=repairs,
    )
    _refuse_the_rest(keys, config.context)
    if tensors:
        rotation_keys.refuse_unread()
    return config


def read_draft_prefixes(keys: Keys) -> tuple[str, ...]:
    """How the names of the tensors of draft (MTP) blocks start. They are the last blocks."""
    if keys.is_unset("nextn_predict_layers", 0):
        return ()
    blocks = keys.integer("block_count", _MAX_BLOCKS)
    count = keys.integer("nextn_predict_layers", blocks - 1, least=0)
    return tuple(f"blk.{number}." for number in range(blocks - count, blocks))


def _refuse_the_rest(keys: Keys, context: int) -> None:
    """Whichever keys the architecture has not read must make no difference."""
    for key, values in _NEUTRAL.items():
        if keys.is_unread(key):
            keys.choice(key, values)
    if keys.is_unread(WINDOW_KEY) and 0 < keys.integer(WINDOW_KEY, 2**32, least=0) < context:
        raise keys.refusal(WINDOW_KEY, "attention over the whole context")
    keys.pass_over(_HARMLESS)
    keys.refuse_unread()


def _settle_bitnet_gate(metadata: Mapping[str, Any], keys: Keys, name: str, vocabulary: int) -> tuple[str, ...]:
    """Converters give the two BitNet families each other's labels. Their vocabularies tell them apart."""
    if ACTIVATION_KEY in keys or not name.startswith("bitnet"):
        return ()
    if name != "bitnet" and vocabulary == 32002 and str(metadata.get("tokenizer.ggml.model")) == "llama":
        keys.assume(ACTIVATION_KEY, "silu")
        return (f"a 1bitLLM model labelled {name} runs with its own SiLU gate",)
    # Version 0.1 of our converter labelled a checkpoint by its gate, and wrote no general.type.
    is_ours = metadata.get(BITNET_KEY) is True and "attention.key_length" in keys and "general.type" not in metadata
    if name == "bitnet" and not is_ours and _has_llama3_vocabulary(metadata, vocabulary):
        keys.assume(ACTIVATION_KEY, "relu2")
        return ("a BitNet-b1.58-2B-4T model labelled bitnet runs with its own ReLU² gate",)
    return ()


def _has_llama3_vocabulary(metadata: Mapping[str, Any], vocabulary: int) -> bool:
    tokens = metadata.get("tokenizer.ggml.tokens")
    return vocabulary == 128256 or (isinstance(tokens, StringArray) and "<|begin_of_text|>" in tokens[-256:])
