"""Opening a model's file, as the user asks for it to be read."""

import contextlib
import logging
import os
from collections.abc import Collection
from pathlib import Path

from ggufio import GGUFFile
from ternary.errors import TernaryError
from ternary.model.i2s_layout import was_quantized_on_arm

log = logging.getLogger(__name__)


def open_model(
    path: Path,
    kernel_config: str | os.PathLike[str] | None = None,
    i2s_layout: str | None = None,
    ignore_keys: Collection[str] = (),
) -> GGUFFile:
    """The file behaves as if its metadata lacked `ignore_keys`. Without `i2s_layout`, the weights tell it."""
    if not isinstance(ignore_keys, list | tuple | set) or not all(isinstance(key, str) for key in ignore_keys):
        raise TernaryError("ignore_keys must be a list of metadata keys")
    file = GGUFFile(path, kernel_config=kernel_config, i2s_layout=i2s_layout or "x86")
    if i2s_layout is None:
        with contextlib.ExitStack() as on_failure:
            from_arm = was_quantized_on_arm(on_failure.enter_context(file))
            on_failure.pop_all()
        if from_arm:
            log.info("the weights show that %s was quantized on ARM; reading it so (--i2s-layout overrides)", path)
            file.close()
            file = GGUFFile(path, kernel_config=kernel_config, i2s_layout="arm")
    for key in ignore_keys:
        file.metadata.pop(key, None)
    return file
