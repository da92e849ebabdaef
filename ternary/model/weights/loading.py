"""Loading: float matrices stay in the file's mapping; the others are repacked, or read back from the cache."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ggufio
from ggufio import GGUFError, GGUFFile, Tensor
from ternary import kernels
from ternary.errors import ModelError, TernaryError
from ternary.kernels import memory
from ternary.kernels.isa import Isa
from ternary.kernels.layout import DenseMatrix, Matrix
from ternary.kernels.program import Norm
from ternary.kernels.records import CACHE_LINE
from ternary.model.config import EMBEDDING, HEAD, Config, scale_name
from ternary.model.weights import image as images
from ternary.model.weights import repack, screen
from ternary.model.weights.image import Image
from ternary.model.weights.screen import Screen
from ternary.system import disk_cache

SCREEN_FROM_BYTES = 16 << 20  # a smaller head is read faster than it is screened
CACHE_FROM_BYTES = 32 << 20  # a smaller model is repacked in a moment
_SETTLED_SECONDS = 2  # the coarsest file time stamps: a younger file could change again unnoticed
_MOST_THREADS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    file: GGUFFile  # the embedding and float matrices are read from it
    matrices: dict[str, Matrix]
    norms: dict[str, Norm]
    head: Matrix
    screen: Screen | None

    def embed(self, tokens: Sequence[int], out: np.ndarray) -> None:
        """Every pass starts here, so this is where a file that was overwritten is noticed."""
        table = self.file.tensors[EMBEDDING]
        try:
            self.file.check_unchanged()
            for row, token in enumerate(tokens):
                out[row] = table.floats(token, token + 1)
        except GGUFError as error:
            raise ModelError(str(error)) from None

    @property
    def bytes_per_token(self) -> int:
        """What generating one token reads, apart from the KV cache and the head's rescored rows."""
        head = self.screen.matrix if self.screen else self.head
        return head.nbytes + sum(matrix.nbytes for matrix in self.matrices.values())


def load_weights(file: GGUFFile, config: Config, isa: Isa, threads: int, full_head: bool) -> Weights:
    norms = {
        name: Norm(_vector(file.tensors[name]), config.epsilon)
        for name, shape in config.tensor_shapes().items()
        if len(shape) == 1
    }
    final_norm, (*layers, head) = norms["output_norm.weight"].weight, _matrices(file, config)
    screened = not full_head and _worth_screening(file, head)
    threads = min(threads, _MOST_THREADS)
    with _executor(threads) as executor:
        choices = (isa, screened, file.i2s_layout, config.bitnet_activations)
        key = _cache_key(file, choices)
        image = images.restore(key, executor, threads) if key else None
        if image is None:
            check_weights(file)  # a cached image is of a file that has passed
            image = _repack(config, [*layers, head], final_norm if screened else None, isa, executor)
            if key and image.size >= CACHE_FROM_BYTES and key == _cache_key(file, choices):
                images.save(image, key)

    def matrix(tensor: Tensor) -> Matrix:
        scale = file.tensors.get(scale_name(HEAD if tensor is head else tensor.name))
        factor = float(_vector(scale)[0]) if scale else 1.0
        if not tensor.type.levels:
            rows, columns = tensor.shape
            return DenseMatrix(tensor.type.name, rows, columns, tensor.data, tensor.fileno, tensor.offset, factor)
        packed = repack.stored_matrix(image, tensor.name, isa)
        return dataclasses.replace(packed, row_scales=packed.row_scales * np.float32(factor)) if scale else packed

    return Weights(
        file=file,
        matrices={tensor.name: matrix(tensor) for tensor in layers},
        norms=norms,
        head=matrix(head),
        screen=screen.stored_screen(image, final_norm, isa) if screened else None,
    )


def check_weights(file: GGUFFile) -> None:
    """Look for corruption in every vector and in the first row of every matrix, which holds a whole-tensor scale."""
    for tensor in file.tensors.values():
        if not np.isfinite(tensor.floats(0, 1)).all():
            raise TernaryError(f"tensor {tensor.name} is corrupt: it has non-finite values")
    blank = [tensor.name for tensor in file.tensors.values() if _is_blank(tensor)]
    if len(blank) > 1:
        raise TernaryError(
            f"{len(blank)} tensors, such as {blank[0]}, are only zero bytes, as an unfinished download is"
        )


def _is_blank(tensor: Tensor) -> bool:
    """Only for norms and whole-matrix scales, where zeros are never meant."""
    if len(tensor.shape) > 1 and (tensor.type.group or not tensor.type.levels):
        return False
    size = min(tensor.nbytes, 1024)
    return not (tensor.read(0, size).any() or tensor.read(tensor.nbytes - size, size).any())


def resident_bytes(file: GGUFFile, config: Config, isa: Isa) -> int:
    """About how much memory the weights take during generation, found from one row of each matrix."""
    *layers, head = _matrices(file, config)
    screened = _worth_screening(file, head)
    total = screen.room_needed(isa, *head.shape) if screened else 0
    for tensor in layers if screened and not head.type.levels else [*layers, head]:
        if tensor.type.levels:
            total += repack.room_needed(
                next(repack.likely_layouts(tensor, isa, config.bitnet_activations)), *tensor.shape
            )
        else:
            total += tensor.nbytes
    return total


def _matrices(file: GGUFFile, config: Config) -> list[Tensor]:
    """In the order that a pass reads them, so the head is last."""
    names = [name for name, shape in config.tensor_shapes().items() if len(shape) == 2 and name != EMBEDDING]
    return [file.tensors[name] for name in (*names, HEAD if HEAD in file.tensors else EMBEDDING)]


def _worth_screening(file: GGUFFile, head: Tensor) -> bool:
    if scale_name(HEAD) in file.tensors:
        return False
    if head.type.levels:  # its rows are rescored by the tile, which pays only if it is large and has many bits
        return head.type.levels >= 64 and head.nbytes >= 8 * SCREEN_FROM_BYTES
    return head.nbytes >= SCREEN_FROM_BYTES


def _vector(tensor: Tensor) -> np.ndarray:
    vector = memory.rows(1, tensor.shape[0])[0]
    vector[:] = tensor.floats()
    return vector


def _repack(
    config: Config, matrices: list[Tensor], final_norm: np.ndarray | None, isa: Isa, executor: Executor
) -> Image:
    """With `final_norm`, the head gets a screen."""
    bitnet, head = config.bitnet_activations, matrices[-1]
    quantized = [tensor for tensor in matrices if tensor.type.levels]
    room = sum(
        max(repack.room_needed(option, *tensor.shape) for option in repack.layouts(tensor.type, isa, bitnet))
        for tensor in quantized
    )
    room += 0 if final_norm is None else screen.room_needed(isa, *head.shape)
    if room >= CACHE_FROM_BYTES:
        log.info("repacking the weights for %s (first use of this file only)", isa.name)
    image = Image(memory.zeros(room + CACHE_LINE * (len(quantized) + 3)))
    for tensor in quantized:
        repack.add_tensor(image, tensor, isa, bitnet, executor)
    if final_norm is not None:
        screen.add_screen(image, head, final_norm, isa, executor)
    return image


@contextlib.contextmanager
def _executor(threads: int) -> Iterator[Executor]:
    executor = ThreadPoolExecutor(threads, "ternary-load")
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def _cache_key(file: GGUFFile, choices: object) -> str | None:
    """Names the file's present content and the code that repacks it. None if the file should not be cached."""
    tensors = file.tensors.values()
    stats = [os.fstat(fileno) for fileno in dict.fromkeys(tensor.fileno for tensor in tensors)]
    if sum(stat.st_size for stat in stats) < CACHE_FROM_BYTES:
        return None
    if any(abs(time.time() - stat.st_mtime) < _SETTLED_SECONDS for stat in stats):
        return None
    stamps = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    described = [(tensor.name, tensor.type, tensor.shape, tensor.offset, tensor.tiles) for tensor in tensors]
    sources = disk_cache.source_digest(*(Path(path).parent for path in (kernels.__file__, __file__, ggufio.__file__)))
    digest = hashlib.sha256(repr((stamps, described, sources, choices)).encode())
    for tensor in tensors:
        digest.update(tensor.read(0, min(tensor.nbytes, 256)).data)
    return digest.hexdigest()
