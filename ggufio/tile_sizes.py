"""Tile sizes of TL1 and TL2 matrices, which the files do not record."""

import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
lazy import configparser  # few files have a configuration

from ggufio.errors import GGUFError, printable
from ggufio.types import SCALE_TAIL, TYPES

CONFIG_NAME = "kernel_config.ini"
_MAX_CONFIG_BYTES = 1 << 20
_COMMENT = re.compile(r"(#|;|//).*")  # configparser finds one after a value only if a space comes first


class Tiles(NamedTuple):
    rows: int  # bitnet.cpp's BM
    columns: int  # BK
    inner_rows: int = 32  # bm


# What bitnet.cpp's set-up script picks for each matrix of the published models.
PUBLISHED = {
    (1536, 4096): {"TL2": Tiles(256, 96), "TL1": Tiles(256, 128, 32)},
    (1536, 1536): {"TL2": Tiles(128, 192), "TL1": Tiles(128, 64, 64)},
    (4096, 1536): {"TL2": Tiles(256, 96), "TL1": Tiles(256, 128, 32)},
    (3200, 8640): {"TL2": Tiles(160, 96), "TL1": Tiles(160, 64, 32)},
    (3200, 3200): {"TL2": Tiles(320, 96), "TL1": Tiles(320, 128, 64)},
    (8640, 3200): {"TL2": Tiles(320, 96), "TL1": Tiles(320, 64, 32)},
    (14336, 4096): {"TL2": Tiles(256, 96), "TL1": Tiles(256, 128, 32)},
    (4096, 14336): {"TL2": Tiles(128, 96), "TL1": Tiles(128, 64, 64)},
    (1024, 4096): {"TL2": Tiles(256, 96), "TL1": Tiles(256, 128, 32)},
    (4096, 4096): {"TL2": Tiles(128, 96), "TL1": Tiles(128, 64, 64)},
}


def tiles_fit(tiles: Tiles, type_name: str, rows: int, columns: int) -> bool:
    if min(tiles) <= 0 or rows % tiles.rows or tiles.rows % tiles.inner_rows:
        return False
    if type_name == "TL1":
        return tiles.inner_rows in (32, 64) and columns % tiles.columns == 0 and tiles.columns % 8 == 0
    rest = columns % tiles.columns
    if tiles.inner_rows != 32 or tiles.columns % 24 or rest % 32:
        return False
    needed = rows * ((columns - rest) * 5 // 24 + rest // 4) + SCALE_TAIL
    return needed <= (TYPES["TL2"].nbytes(rows, columns) or 0)


class TileFinder:
    """Looks in the named configuration; without one, beside the model and then among the published shapes."""

    def __init__(self, model: Path, config: Path | None) -> None:
        self._named = config is not None
        self._config = config or model.with_name(CONFIG_NAME)

    def find(self, type_name: str, rows: int, columns: int) -> Tiles:
        matrix = f"{rows} x {columns} {type_name} matrix"
        if isinstance(self._listed, str):
            raise GGUFError(self._listed)
        if tiles := self._listed.get((rows, columns)):
            if not tiles_fit(tiles, type_name, rows, columns):
                raise GGUFError(f"the tile sizes {tuple(tiles)} in {self._config} do not fit a {matrix}")
            return tiles
        if self._named:
            raise GGUFError(f"{self._config} has no tile sizes for a {matrix}")
        if (rows, columns) not in PUBLISHED:
            raise GGUFError(
                f"the tile sizes of a {matrix} are not known: put the {CONFIG_NAME} of the bitnet.cpp build "
                "that wrote the model beside it, or name it with --kernel-config"
            )
        return PUBLISHED[rows, columns][type_name]

    @cached_property
    def _listed(self) -> dict[tuple[int, int], Tiles] | str:
        """The configuration's tile sizes, or why it cannot be read."""
        if not self._config.is_file():
            return f"{self._config}: no such file" if self._named else {}
        parser = configparser.ConfigParser(interpolation=None)
        try:
            if self._config.stat().st_size > _MAX_CONFIG_BYTES:
                return f"{self._config} is too large to be a kernel configuration"
            text = self._config.read_text(encoding="utf-8-sig", errors="replace")
            parser.read_string(_COMMENT.sub("", text), CONFIG_NAME)
            sections = [
                [parser.getint(name, key) for key in ("m", "k", "bm", "bk", "bmm")] for name in parser.sections()
            ]
        except (OSError, ValueError, configparser.Error) as error:
            return f"cannot read tile sizes from {self._config}: {printable(str(error))}"
        # Reversed, because bitnet.cpp takes the first section that matches.
        return {(rows, columns): Tiles(*sizes) for rows, columns, *sizes in reversed(sections)}
