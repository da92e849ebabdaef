"""A Hugging Face checkpoint, read as the weights that the model computes with."""

from functools import cache
from pathlib import Path

import numpy as np

from ternary.convert.architecture import Architecture, Slot
from ternary.convert.model import Model, ReadRows, Weights, row_ranges
from ternary.convert.sampling import sampling_metadata
from ternary.convert.settings import Settings
from ternary.convert.shards import StoredTensor, list_tensors
from ternary.convert.vocabulary import tokenizer_metadata
from ternary.errors import TernaryError
from ternary.model.config import BITNET_KEY


def read_checkpoint(folder: Path) -> Model:
    if not (folder / "config.json").is_file():
        raise TernaryError(f"{folder} is not a Hugging Face checkpoint: it has no config.json")
    config = Settings.load(folder / "config.json")
    tensors = list_tensors(folder)
    architecture = Architecture(config, tensors)
    metadata = architecture.metadata() | {"general.name": _model_name(folder)}

    reader = _WeightReader(config, tensors, architecture.head_size)
    weights = [reader.take(slot) for slot in architecture.slots()]
    is_tied = config.get("tie_word_embeddings", bool, "lm_head.weight" not in tensors)
    if "lm_head.weight" in tensors or not is_tied:
        head = reader.take(Slot("output", "lm_head", weights[0].shape))
        if not (is_tied and _are_equal(head, weights[0])):
            weights.append(head)
    reader.check_all_taken()
    if reader.is_bitnet:
        metadata[BITNET_KEY] = True
    divisors = architecture.frequency_divisors()
    if divisors is not None:
        weights.append(Weights("rope_freqs.weight", divisors.shape, lambda start, stop: divisors))
    generation = Settings.load(folder / "generation_config.json")
    metadata |= sampling_metadata(generation)
    return Model(metadata | tokenizer_metadata(folder, config, generation, architecture.vocabulary_size), weights)


def _model_name(folder: Path) -> str:
    folder = folder.resolve()
    # The hub's cache keeps a checkpoint in models--OWNER--REPO/snapshots/COMMIT.
    name = folder.parent.parent.name.split("--")[-1] if folder.parent.name == "snapshots" else folder.name
    return name.encode(errors="replace").decode()


def _are_equal(first: Weights, second: Weights) -> bool:
    return all(np.array_equal(first.read(*rows), second.read(*rows)) for rows in row_ranges(first.shape))


class _WeightReader:
    def __init__(self, config: Settings, tensors: dict[str, StoredTensor], head_size: int) -> None:
        self._left = dict(tensors)
        self._head_size = head_size
        quantization = config.section("quantization_config")
        if quantization.get("quant_method", str, "bitnet") != "bitnet":
            raise quantization.refuse("quant_method", "is not supported: convert the unquantized checkpoint")
        if config.count("weight_bits", 1) != 1:
            raise config.refuse("weight_bits")
        self._scale_multiplies = quantization.get("linear_class", str, "bitlinear") == "autobitlinear"
        self._kept_in_float = [str(name) for name in quantization.get("modules_to_not_convert", list, [])]
        self._always_rounds = "quant_method" in quantization.values or "weight_bits" in config.values
        self.is_bitnet = self._always_rounds or config.values["model_type"] == "bitnet"

    def take(self, slot: Slot) -> Weights:
        tensor = self._left.pop(f"{slot.module}.weight", None)
        if tensor is None:
            raise TernaryError(f"the checkpoint lacks the tensor {slot.module}.weight")
        scale = self._left.pop(f"{slot.module}.weight_scale", None)
        is_packed = tensor.dtype == "U8" and len(tensor.shape) == 2
        shape = (tensor.shape[0] * 4, tensor.shape[1]) if is_packed else tensor.shape
        if shape != slot.shape:
            raise TernaryError(f"{tensor.name} has the shape {shape}, but config.json calls for {slot.shape}")

        read: ReadRows = tensor.floats
        if scale:
            read = _scaled(_unpacked(tensor) if is_packed else read, self._scale_of(scale))
        elif is_packed:
            raise TernaryError(f"the checkpoint lacks the tensor {slot.module}.weight_scale")
        elif self._holds_master_weights(slot):
            read = _rounded(tensor, self._always_rounds)
        if slot.interleave:
            return Weights(f"{slot.name}.weight", shape, _interleaved(read, self._head_size), self._head_size)
        return Weights(f"{slot.name}.weight", shape, read)

    def check_all_taken(self) -> None:
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        unused = sorted(name for name in self._left if not name.endswith("rotary_emb.inv_freq"))
        if unused:
            raise TernaryError(f"the checkpoint has a tensor that the model's graph does not use: {unused[0][:100]!r}")

    def _holds_master_weights(self, slot: Slot) -> bool:
        kept = any(f".{name}." in f".{slot.module}." for name in self._kept_in_float)
        return self.is_bitnet and slot.name.startswith("blk.") and len(slot.shape) == 2 and not kept

    def _scale_of(self, tensor: StoredTensor) -> np.float32:
        if any(size != 1 for size in tensor.shape):
            raise TernaryError(f"{tensor.name} has the shape {tensor.shape}, but only one scale a matrix is supported")
        scale = tensor.floats(0, 1).ravel()[0]
        if not np.isfinite(scale) or (abs(scale) < 1e-30 and not self._scale_multiplies):
            raise TernaryError(f"{tensor.name} is {scale}, which is not a usable scale")
        return scale if self._scale_multiplies else 1 / scale


def _unpacked(tensor: StoredTensor) -> ReadRows:
    """Bits 2i and 2i + 1 of the stored rows hold the matrix's quarter i."""
    quarter = tensor.shape[0]

    def read(start: int, stop: int) -> np.ndarray:
        parts = [
            tensor.rows(max(start - i * quarter, 0), min(stop - i * quarter, quarter)) >> 2 * i & 3
            for i in range(start // quarter, (stop - 1) // quarter + 1)
        ]
        codes = np.concatenate(parts)
        if codes.max() > 2:
            raise TernaryError(f"{tensor.name} is corrupt: it holds a code that is not a trit")
        return np.subtract(codes, 1, dtype=np.float32)

    return read


def _scaled(read: ReadRows, scale: np.float32) -> ReadRows:
    return lambda start, stop: read(start, stop) * scale


def _rounded(tensor: StoredTensor, even_if_ternary: bool) -> ReadRows:
    """BitNet's definition: each weight is rounded to -1, 0 or 1 times the matrix's mean magnitude."""

    @cache
    def find_scale() -> np.float32:
        total, largest, nonzero = 0.0, 0.0, 0
        for rows in row_ranges(tensor.shape):
            magnitudes = np.abs(tensor.floats(*rows))
            total += magnitudes.sum(dtype=np.float64)
            largest, nonzero = max(largest, float(magnitudes.max())), nonzero + int(np.count_nonzero(magnitudes))
        if not np.isfinite(total):
            raise TernaryError(f"{tensor.name} holds weights that are not finite")
        was_rounded = not even_if_ternary and np.isclose(total, largest * nonzero, rtol=1e-9, atol=0)
        return np.float32(max(largest if was_rounded else total / np.prod(tensor.shape), 1e-5))

    def read(start: int, stop: int) -> np.ndarray:
        scale = find_scale()
        return np.rint(tensor.floats(start, stop) * (1 / scale)).clip(-1, 1) * scale

    return read


def _interleaved(read: ReadRows, head_size: int) -> ReadRows:
    def read_heads(start: int, stop: int) -> np.ndarray:
        rows = read(start, stop)
        return rows.reshape(-1, 2, head_size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    return read_heads
