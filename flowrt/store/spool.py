"""An array that is written once, in order, and need not fit in memory."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_BLOCK_BYTES = 1 << 20


class Spool:
    """It is read as an array is, by slices of rows."""

    def __init__(self, file: Any, dtype: DTypeLike, row: tuple[int, ...]) -> None:
        self._file, self.dtype, self._row = file, np.dtype(dtype), row
        self._row_bytes, self._rows = self.dtype.itemsize * math.prod(row), 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self._rows, *self._row

    def __len__(self) -> int:
        return self._rows

    def extend(self, rows: Any) -> None:
        self._file.write(np.ascontiguousarray(rows, self.dtype))
        self._rows += len(rows)

    def __getitem__(self, span: slice) -> NDArray[Any]:
        start, end, _ = span.indices(self._rows)
        rows = np.empty((end - start, *self._row), self.dtype)
        if rows.size:
            self._file.seek(start * self._row_bytes)
            self._file.readinto(rows)
        return rows

    def close(self) -> None:
        self._file.close()


Rows = NDArray[Any] | Spool


def blocks_of(rows: Rows) -> Iterator[NDArray[Any]]:
    step = _BLOCK_BYTES // (rows.dtype.itemsize * math.prod(rows.shape[1:]) or 1) or 1
    return (rows[start : start + step] for start in range(0, len(rows), step))


class Scratch(contextlib.ExitStack):
    """Makes spools, which last as long as it does. With no folder they stay in memory.

    Otherwise a large one moves to a file that has no name, so a crash leaves nothing behind.
    """

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__()
        self._folder = str(folder) if folder else None

    def spool(self, dtype: DTypeLike, *row: int) -> Spool:
        limit = _BLOCK_BYTES // 4 if self._folder else 0
        file = self.enter_context(tempfile.SpooledTemporaryFile(limit, dir=self._folder))  # noqa: SIM115
        return Spool(file, dtype, row)
