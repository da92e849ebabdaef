"""Loading: float matrices are read as they are; the others are repacked, or read back from the cache."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ggufio
from ggufio import GGUFError, GGUFFile, Tensor
from ternary import kernels
from ternary.errors import ModelError, TernaryError
from ternary.kernels import density, memory
from ternary.kernels.isa import Isa
from ternary.kernels.layout import DenseMatrix, Matrix, PackedMatrix
from ternary.kernels.linear import scaled
from ternary.kernels.lines import LineLayout
from ternary.kernels.records import CACHE_LINE
from ternary.model.config import Config
from ternary.model.names import EMBEDDING, FINAL_NORM, HEAD
from ternary.model.tensors import StoredMatrix, find_matrices
from ternary.model.weights import floats, repack, screen
from ternary.model.weights import image as images
from ternary.model.weights.image import Image
from ternary.model.weights.screen import Screen
from ternary.system import disk_cache

SCREEN_FROM_BYTES = 16 << 20  # a smaller head is read faster than it is screened
SCREEN_FROM_TILES = 1500  # a quantized head is rescored by whole tiles, some 400 of them
CACHE_FROM_BYTES = 32 << 20  # a smaller model is repacked in a moment
_SETTLED_SECONDS = 2  # the coarsest file time stamps: a younger file could change again unnoticed
_MOST_THREADS = 8

log = logging.getLogger(__name__)


@dataclass
class Weights:
    file: GGUFFile  # the embedding, and the rows of a screened float head, are read from it as they are needed
    matrices: dict[str, Matrix]  # of the blocks
    parameters: dict[str, np.ndarray]
    head: Matrix | None  # an embedding model has none
    head_scale: float  # multiplies the head's input
    screen: Screen | None
    unread_head: StoredMatrix | None
    block_bytes_per_token: int  # a token reads only its own experts

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        """Call `check_file` before trusting the rows."""
        return self._read_file(self.file.tensors[EMBEDDING].take, tokens)

    def read_whole_head(self) -> None:
        if self.unread_head and self.head:
            self._read_file(floats.fill, self.unread_head, self.head.data)
            self.check_file()
            self.unread_head = None

    def check_file(self) -> None:
        """Raises ModelError if what has been read may not be from the model that was loaded."""
        try:
            self.file.check_unchanged()
        except GGUFError as error:
            raise ModelError(str(error)) from None

    def _read_file[T](self, read: Callable[..., T], *arguments: object) -> T:
        try:
            return read(*arguments)
        except GGUFError as error:
            self.check_file()  # which is the likelier cause
            raise ModelError(str(error)) from None

    @property
    def bytes_per_token(self) -> int:
        """What every token reads. The lines that it picks and the head's rescored rows are counted as it runs."""
        head = self.screen or self.head
        return (head.nbytes if head else 0) + self.block_bytes_per_token


def load_weights(file: GGUFFile, config: Config, isa: Isa, threads: int, full_head: bool) -> Weights:
    stored = find_matrices(file, config)
    parameters = {name: floats.read_parameter(file.tensors[name]) for name in config.parameter_shapes()}
    head, final_norm = stored[-1], parameters[FINAL_NORM]
    screened = not full_head and _worth_screening(head, isa)
    packing, threads = _packing(stored, config, isa, threads), min(threads, _MOST_THREADS)

    def load(source: StoredMatrix, image: Image, dense: dict[str, DenseMatrix]) -> Matrix:
        matrix: Matrix
        if source.tensor.type.levels:
            matrix = repack.stored_matrix(image, source.name, isa)
        else:
            matrix = dense.get(source.name) or floats.leave_in_file(source)
        factor = float(source.scale.floats()[0]) if source.scale else 1.0
        return scaled(dataclasses.replace(matrix, rotation=source.rotation), factor)

    with _executor(threads) as executor:
        choices = packing, screened, file.i2s_layout, [(m.name, m.shape, bool(m.rotation), m.skips) for m in stored]
        key = _cache_key(file, choices)
        image = images.restore(key, executor, threads) if key else None
        if image is None:
            check_weights(file, config)  # a cached image is of a file that has passed
            image = _repack(stored, final_norm if screened else None, packing, executor)
            if key and image.size >= CACHE_FROM_BYTES and key == _cache_key(file, choices):
                images.save(image, key)
        in_memory = [m for m in stored if not m.tensor.type.levels and not (m is head and screened)]
        dense = floats.read_matrices(in_memory, executor)
        matrices = {source.name: load(source, image, dense) for source in stored}
    file.check_unchanged()
    head_matrix = matrices.pop(HEAD, None)
    return Weights(
        file=file,
        matrices=matrices,
        parameters=parameters,
        head=head_matrix,
        head_scale=config.head_scale,
        screen=screen.stored_screen(image, final_norm, isa) if screened else None,
        unread_head=head if isinstance(head_matrix, DenseMatrix) and head_matrix.file >= 0 else None,
        block_bytes_per_token=sum(int(_always_read(matrices[m.name]) * m.share) for m in stored if m.name != HEAD),
    )


def _always_read(matrix: Matrix) -> int:
    return 0 if isinstance(matrix, PackedMatrix) and isinstance(matrix.layout, LineLayout) else matrix.nbytes


def check_weights(file: GGUFFile, config: Config) -> None:
    """Look for corruption in every parameter and in the first row of every matrix, which holds a whole-tensor scale."""
    parameters = config.parameter_shapes()
    tensors = [tensor for tensor in file.tensors.values() if not tensor.name.startswith(config.draft_prefixes)]
    for tensor in tensors:
        if not np.isfinite(tensor.floats(0, None if tensor.name in parameters else 1)).all():
            raise TernaryError(f"tensor {tensor.name} is corrupt: it has non-finite values")
    blank = [tensor.name for tensor in tensors if _is_blank(tensor)]
    if len(blank) > 1:
        raise TernaryError(
            f"{len(blank)} tensors, such as {blank[0]}, are only zero bytes, as an unfinished download is"
        )


def _is_blank(tensor: Tensor) -> bool:
    """Only for norms and whole-matrix scales, where zeros are never meant."""
    if not tensor.name.endswith(("norm.weight", "norm_in.weight", ".scale")) and (
        tensor.type.group or not tensor.type.levels
    ):
        return False
    size = min(tensor.nbytes, 1024)
    return not (tensor.read(0, size).any() or tensor.read(tensor.nbytes - size, size).any())


def resident_bytes(file: GGUFFile, config: Config, isa: Isa) -> int:
    """About how much memory the weights take during generation, found from one row of each matrix."""
    *layers, head = find_matrices(file, config)
    screened = _worth_screening(head, isa)
    packing = repack.Packing(isa, config.bitnet_activations, density.choose(isa, 1, 0))  # which times nothing
    total = screen.room_needed(isa, *head.shape) if screened else 0
    for matrix in layers if screened and not head.tensor.type.levels else [*layers, head]:
        if matrix.tensor.type.levels:
            layout = next(repack.likely_layouts(matrix, packing))
            total += repack.room_needed(layout, *matrix.shape)
        else:
            total += matrix.nbytes
    return total


def _packing(matrices: list[StoredMatrix], config: Config, isa: Isa, threads: int) -> repack.Packing:
    low_bit_bytes = sum(matrix.nbytes for matrix in matrices if 0 < matrix.tensor.type.levels <= 4)
    return repack.Packing(isa, config.bitnet_activations, density.choose(isa, threads, low_bit_bytes))


def _worth_screening(head: StoredMatrix, isa: Isa) -> bool:
    """Of the last matrix, which in an embedding model is not a head."""
    if head.name != HEAD or head.scale or head.rotation:
        return False
    if levels := head.tensor.type.levels:
        return levels >= 16 and head.nbytes >= 3 * SCREEN_FROM_BYTES and head.shape[0] >= SCREEN_FROM_TILES * isa.tile
    return head.nbytes >= SCREEN_FROM_BYTES


def _repack(
    matrices: list[StoredMatrix], final_norm: np.ndarray | None, packing: repack.Packing, executor: Executor
) -> Image:
    """With `final_norm`, the head gets a screen."""
    head = matrices[-1]
    quantized = [matrix for matrix in matrices if matrix.tensor.type.levels]
    room = sum(
        max(repack.room_needed(option, *matrix.shape) for option in repack.layouts(matrix, packing))
        for matrix in quantized
    )
    room += 0 if final_norm is None else screen.room_needed(packing.isa, *head.shape)
    if room >= CACHE_FROM_BYTES:
        log.info("repacking the weights for %s (first use of this file only)", packing.isa.name)
    image = Image(memory.zeros(room + CACHE_LINE * len(quantized)))
    for matrix in quantized:
        repack.add_stored(image, matrix, packing, executor)
    if final_norm is not None:
        screen.add_screen(image, head.tensor, final_norm, packing.isa, executor)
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
