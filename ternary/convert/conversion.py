"""The conversion from start to end."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ggufio import GGUFFile, TensorType
from ggufio.writer import NewTensor, check_destination, write_gguf
from ternary.convert.checkpoint import read_checkpoint
from ternary.convert.model import SourceModel, SourceTensor
from ternary.convert.quantize import TARGETS, choose_type, stored_pieces
from ternary.errors import TernaryError, translated_errors
from ternary.model.config import ARCHITECTURES, BITNET_KEY, read_draft_prefixes
from ternary.model.file import open_model
from ternary.model.keys import Keys
from ternary.system.hub import resolve_checkpoint


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type_name: str,
    *,
    force: bool = False,
    kernel_config: str | os.PathLike[str] | None = None,
    i2s_layout: str | None = None,
    progress: bool = False,
) -> None:
    """Write `source`, a checkpoint's folder, a GGUF file or `hf:owner/repo[/file]`, to `output` as one of `TARGETS`.

    `kernel_config` and `i2s_layout` describe a GGUF source; I2_S is always written in the published, x86 layout.
    """
    target = TARGETS.get(type_name.lower())
    if target is None:
        raise TernaryError(f"cannot convert to {type_name!r}: choose one of {', '.join(TARGETS)}")
    output = Path(output)
    try:
        with translated_errors(), contextlib.ExitStack() as stack:
            check_destination(output, force)
            path = resolve_checkpoint(source, progress=progress)
            if path.is_dir():
                inputs = list(path.iterdir())
                model = read_checkpoint(path)
            else:
                file = stack.enter_context(open_model(path, kernel_config, i2s_layout))
                inputs, model = file.paths, _read_gguf(file)
            if output.exists() and any(output.samefile(p) for p in inputs if _is_input(p, path)):
                raise TernaryError(f"{output} is a file of the model that is being converted: choose another name")

            kinds = [choose_type(weights, target) for weights in model.weights]
            total = sum(math.prod(weights.shape) for weights in model.weights)
            bar = stack.enter_context(
                tqdm(desc="converting", total=total, unit=" weights", unit_scale=True, disable=not progress)
            )
            tensors = [
                NewTensor(weights.name, weights.shape, kind, _counted(weights, kind, bar))
                for weights, kind in zip(model.weights, kinds, strict=True)
            ]
            keys = {"general.file_type": target.file_type, "general.quantization_version": 2}
            value_types = {key: kinds for key, kinds in model.value_types.items() if key not in keys}
            write_gguf(output, model.metadata | keys, tensors, value_types=value_types, overwrite=force)
    except OSError as error:
        raise TernaryError(f"cannot convert {source}: {error}") from None


def _is_input(file: Path, source: Path) -> bool:
    """A GGUF file in a checkpoint's folder is an earlier output, not a part of the checkpoint."""
    return file.exists() and not (source.is_dir() and file.suffix.lower() == ".gguf")


def _counted(weights: SourceTensor, kind: TensorType, bar: tqdm) -> Iterator[np.ndarray]:
    yield from stored_pieces(weights, kind)
    bar.update(math.prod(weights.shape))


def _read_gguf(file: GGUFFile) -> SourceModel:
    architecture = str(file.metadata.get("general.architecture"))
    if architecture not in ARCHITECTURES:
        raise TernaryError(f"unsupported architecture {architecture[:60]!r}: only {', '.join(ARCHITECTURES)} convert")
    if not file.tensors:
        raise TernaryError(f"{file.path} has no tensors to convert")
    for tensor in file.tensors.values():
        if tensor.problem:
            raise TernaryError(tensor.problem)
        if len(tensor.shape) > 2:
            raise TernaryError(f"tensor {tensor.name} has {len(tensor.shape)} dimensions; only 1 or 2 convert")
    drafts = read_draft_prefixes(Keys(file.metadata, architecture))
    weights = [
        SourceTensor(t.name, t.shape, t.floats, t.tiles.rows if t.tiles else 1, t, t.name.startswith(drafts))
        for t in file.tensors.values()
    ]
    is_bitnet = any(tensor.type.levels and not tensor.type.group for tensor in file.tensors.values())
    marks = {BITNET_KEY: True, "general.type": "model"} if is_bitnet and BITNET_KEY not in file.metadata else {}
    return SourceModel(marks | file.metadata, weights, file.value_types)
