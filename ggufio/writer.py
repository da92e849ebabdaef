"""Write a GGUF file a piece of a tensor at a time. The file appears whole or not at all."""

import contextlib
import math
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from ggufio.errors import GGUFError
from ggufio.header import DEFAULT_ALIGNMENT, ValueType, ValueTypes
from ggufio.strings import StringArray
from ggufio.types import TensorType

_DESCRIPTORS = Path("/proc/self/fd")
_BY_DTYPE = {kind.name.lower(): kind for kind in ValueType}


class NewTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy's order
    type: TensorType
    pieces: Iterable[np.ndarray]  # the stored bytes, in order; a generator keeps one piece in memory at a time


def write_gguf(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Sequence[NewTensor],
    *,
    value_types: Mapping[str, ValueTypes] | None = None,
    overwrite: bool = False,
) -> None:
    """Values without an entry in `value_types` keep their NumPy type; an int is uint32 and a float is float32."""
    path = Path(path)
    sizes = [_nbytes(tensor) for tensor in tensors]
    temporary = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        check_destination(path, overwrite)
        with _named_when_whole(temporary) as unfinished:
            _write_header(unfinished, metadata, value_types or {}, tensors, sizes)
            _append_tensors(unfinished, tensors, sizes)
        check_destination(path, overwrite)
        temporary.replace(path)
    except OSError as error:
        raise GGUFError(f"cannot write {path}: {error.strerror or error}") from None
    except UnicodeEncodeError as error:
        raise GGUFError(f"cannot write {path}: its metadata holds text that is not Unicode ({error.reason})") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def check_destination(path: Path, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise GGUFError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise GGUFError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
    if os.path.lexists(path) and not overwrite:
        raise GGUFError(f"{path} already exists: choose another name, or replace it with --force")


@contextlib.contextmanager
def _named_when_whole(path: Path) -> Iterator[Path]:
    """Where to write `path`. On Linux the file has no name until then, so that even a killed process leaves nothing."""
    descriptor = None
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with contextlib.suppress(OSError):  # not every file system has nameless files
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    if descriptor is None:
        yield path
        return
    nameless = _DESCRIPTORS / str(descriptor)
    try:
        yield nameless
        try:
            os.link(nameless, path, src_dir_fd=descriptor)  # Python follows the link only when given a descriptor
        except OSError:
            shutil.copyfile(nameless, path)
    finally:
        os.close(descriptor)


def _append_tensors(path: Path, tensors: Sequence[NewTensor], sizes: list[int]) -> None:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))
        for tensor, size in zip(tensors, sizes, strict=True):
            written = sum(file.write(piece.ravel().view(np.uint8).data) for piece in tensor.pieces)
            if written != size:
                raise GGUFError(f"tensor {tensor.name} has {written:,} bytes instead of {size:,}")
            file.write(bytes(-size % DEFAULT_ALIGNMENT))
        file.flush()
        os.fsync(file.fileno())  # or a crash soon after could leave the final name on missing bytes


def _nbytes(tensor: NewTensor) -> int:
    size = tensor.type.nbytes(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    if not size:
        raise GGUFError(f"tensor {tensor.name}: its shape {tensor.shape} does not fill whole {tensor.type.name} blocks")
    return size


def _write_header(
    path: Path,
    metadata: Mapping[str, Any],
    value_types: Mapping[str, ValueTypes],
    tensors: Sequence[NewTensor],
    sizes: list[int],
) -> None:
    writer = gguf.GGUFWriter(path, arch="")
    for key, value in metadata.items():
        # The layout keys of a copied header would be wrong here, and `gguf` cannot write an empty array.
        is_empty = isinstance(value, list | np.ndarray | StringArray) and len(value) == 0
        if not (key == "general.alignment" or key.startswith("split.") or is_empty):
            kinds = value_types.get(key) or _types_of(value)
            writer.add_key_value(key, _plain(value), *map(gguf.GGUFValueType, kinds))
    for tensor, size in zip(tensors, sizes, strict=True):
        type_id: Any = tensor.type.id  # the forks' ids are not in the package's enumeration
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.int8), size, raw_dtype=type_id)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _types_of(value: Any) -> ValueTypes:
    if isinstance(value, str | bytes):
        return (ValueType.STRING,)
    if isinstance(value, np.generic):
        return (_BY_DTYPE[value.dtype.name],)
    if isinstance(value, bool):
        return (ValueType.BOOL,)
    if isinstance(value, int):
        return (ValueType.UINT32 if 0 <= value < 1 << 32 else ValueType.INT64,)
    if isinstance(value, float):
        return (ValueType.FLOAT32,)
    return ValueType.ARRAY, _types_of(value[0])[0]


def _plain(value: Any) -> Any:
    if isinstance(value, StringArray):
        return value.to_bytes()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list):
        return [list(item) if isinstance(item, StringArray) else _plain(item) for item in value]
    return value
