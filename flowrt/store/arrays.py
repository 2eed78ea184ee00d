"""Named arrays in one file, mapped into memory so that opening it costs nearly nothing."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from flowrt import codec
from flowrt.store.database import sync

Arrays = dict[str, NDArray[Any]]

_ALIGNMENT = 64


def save_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """The arrays, then their table and checksum, then the length of that footer."""
    table, checksum = {}, xxhash.xxh3_64()
    with path.open("wb") as file:
        for name, array in arrays.items():
            table[name] = [array.dtype.str, array.shape, file.tell()]
            raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            for data in (raw, bytes(-len(raw) % _ALIGNMENT)):
                file.write(data)
                checksum.update(data)
        footer = codec.dumps([table, checksum.intdigest()])
        file.write(footer + len(footer).to_bytes(8))
    sync(path)
    sync(path.parent)


def load_arrays(path: Path, verify: bool = False) -> Arrays:
    """Raises OSError or ValueError if the file is missing or damaged."""
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    end = len(data) - 8 - int.from_bytes(data[-8:])
    try:
        table, checksum = codec.loads(data[max(end, 0) : -8])
        arrays: Arrays = {
            name: np.ndarray(shape, dtype, data, offset)
            for name, (dtype, shape, offset) in table.items()
        }
    except (TypeError, AttributeError) as error:
        raise ValueError(f"its table is unreadable: {error}") from None
    if verify and xxhash.xxh3_64_intdigest(data[:end]) != checksum:
        raise ValueError("its checksum is wrong")
    return arrays


def starts_of(lengths: Any) -> NDArray[np.int64]:
    """Where each of some consecutive runs starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
