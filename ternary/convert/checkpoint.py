"""A Hugging Face checkpoint, read as the weights that the model computes with."""

from functools import cache
from pathlib import Path

import numpy as np

from ternary.convert.architecture import CheckpointConfig, text_settings
from ternary.convert.model import ReadRows, SourceModel, SourceTensor, row_ranges
from ternary.convert.rotation import check_rotation, rotation_metadata
from ternary.convert.sampling import sampling_metadata
from ternary.convert.settings import Settings
from ternary.convert.shards import StoredTensor, list_tensors
from ternary.convert.tensor_names import checkpoint_name, is_needed, text_name
from ternary.convert.transforms import as_in_gguf
from ternary.convert.vocabulary import tokenizer_metadata
from ternary.errors import TernaryError
from ternary.model.config import BITNET_KEY, tensor_shapes
from ternary.model.names import EMBEDDING, HEAD


def read_checkpoint(folder: Path) -> SourceModel:
    if not (folder / "config.json").is_file():
        raise TernaryError(f"{folder} is not a Hugging Face checkpoint: it has no config.json")
    config = text_settings(Settings.load(folder / "config.json"))
    stored = {text_name(name): tensor for name, tensor in list_tensors(folder).items() if is_needed(name)}
    graph = CheckpointConfig(config, stored)
    metadata = graph.metadata() | {"general.name": _model_name(folder)}
    shapes = tensor_shapes(metadata)
    has_head = checkpoint_name(HEAD, stored) in stored
    is_tied = config.get("tie_word_embeddings", bool, not has_head)
    if has_head or not is_tied:
        shapes[HEAD] = shapes[EMBEDDING]
    metadata |= rotation_metadata(folder, {checkpoint_name(name, stored): name for name in shapes})

    reader = _WeightReader(config, stored)
    tensors = {name: as_in_gguf(reader.take(name, shape), metadata) for name, shape in shapes.items()}
    reader.check_all_taken()
    if is_tied and has_head and _are_equal(tensors[HEAD], tensors[EMBEDDING]):
        del tensors[HEAD]
    check_rotation(metadata, tensors)
    if reader.is_bitnet:
        metadata[BITNET_KEY] = True
    weights = list(tensors.values())
    divisors = graph.frequency_divisors()
    if divisors is not None:
        weights.append(SourceTensor("rope_freqs.weight", divisors.shape, lambda start, stop: divisors))
    generation = Settings.load(folder / "generation_config.json")
    metadata |= sampling_metadata(generation)
    return SourceModel(metadata | tokenizer_metadata(folder, config, generation, graph.vocabulary_size), weights)


def _model_name(folder: Path) -> str:
    folder = folder.resolve()
    # The hub's cache keeps a checkpoint in models--OWNER--REPO/snapshots/COMMIT.
    name = folder.parent.parent.name.split("--")[-1] if folder.parent.name == "snapshots" else folder.name
    return name.encode(errors="replace").decode()


def _are_equal(first: SourceTensor, second: SourceTensor) -> bool:
    return all(np.array_equal(first.read(*rows), second.read(*rows)) for rows in row_ranges(first.shape))


class _WeightReader:
    def __init__(self, config: Settings, tensors: dict[str, StoredTensor]) -> None:
        self._left = dict(tensors)
        quantization = config.section("quantization_config")
        if quantization.get("quant_method", str, "bitnet") != "bitnet":
            raise quantization.refuse("quant_method", "is not supported: convert the unquantized checkpoint")
        if config.count("weight_bits", 1) != 1:
            raise config.refuse("weight_bits")
        self._scale_multiplies = quantization.get("linear_class", str, "bitlinear") == "autobitlinear"
        self._kept_in_float = [str(name) for name in quantization.get("modules_to_not_convert", list, [])]
        self._always_rounds = "quant_method" in quantization.values or "weight_bits" in config.values
        self.is_bitnet = self._always_rounds or config.values["model_type"] == "bitnet"

    def take(self, name: str, wanted: tuple[int, ...]) -> SourceTensor:
        source = checkpoint_name(name, self._left)
        tensor, scale = self._left.pop(source, None), self._left.pop(f"{source}_scale", None)
        if tensor is None:
            raise TernaryError(f"the checkpoint lacks the tensor {source}")
        is_packed = tensor.dtype == "U8" and len(tensor.shape) == 2
        is_convolution = len(tensor.shape) == 3 and tensor.shape[1] == 1  # one filter for each channel
        shape = tensor.shape[::2] if is_convolution else tensor.shape
        shape = (shape[0] * 4, shape[1]) if is_packed else shape
        if shape != wanted:
            raise TernaryError(f"{tensor.name} has the shape {shape}, but config.json calls for {wanted}")

        read: ReadRows = tensor.floats
        if is_convolution:
            return SourceTensor(name, shape, lambda start, stop: tensor.floats(start, stop)[:, 0])
        if scale:
            read = _scaled(_unpacked(tensor) if is_packed else read, self._scale_of(scale))
        elif is_packed:
            raise TernaryError(f"the checkpoint lacks the tensor {source}_scale")
        elif name.startswith("blk.") and len(shape) == 2 and self._holds_master_weights(source):
            read = _rounded(tensor, self._always_rounds)
        return SourceTensor(name, shape, read)

    def check_all_taken(self) -> None:
        if self._left:
            unused = self._left[min(self._left)].name
            raise TernaryError(f"the checkpoint has a tensor that the model's graph does not use: {unused[:100]!r}")

    def _holds_master_weights(self, name: str) -> bool:
        return self.is_bitnet and not any(f".{text_name(kept)}." in f".{name}" for kept in self._kept_in_float)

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
