"""Named arrays in one file, mapped into memory so that opening it costs nearly nothing."""

import bisect
import math
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from flowrt import codec
from flowrt.store.database import sync
from flowrt.store.spool import Rows, blocks_of

Arrays = dict[str, NDArray[Any]]

_ALIGNMENT = 64


class MappedArrays(Arrays):
    """Raises OSError or ValueError if the file is missing or damaged."""

    def __init__(self, path: Path, verify: bool = False) -> None:
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        data = memoryview(mmap.mmap(self._file, 0, access=mmap.ACCESS_READ))
        end = len(data) - 8 - int.from_bytes(data[-8:])
        self._offsets: dict[str, int] = {}
        try:
            table, checksum = codec.loads(data[max(end, 0) : -8])
            for name, (dtype, shape, offset) in table.items():
                self[name], self._offsets[name] = np.ndarray(shape, dtype, data, offset), offset
        except (TypeError, AttributeError) as error:
            raise ValueError(f"its table is unreadable: {error}") from None
        if verify and xxhash.xxh3_64_intdigest(data[:end]) != checksum:
            raise ValueError("its checksum is wrong")

    def read(self, name: str, starts: list[int], count: int) -> NDArray[Any]:
        """Runs of `count` rows. Unlike the mapping, this leaves none of them resident."""
        array, file, offset = self[name], self._file, self._offsets[name]
        size = array.strides[0]
        runs = [os.pread(file, count * size, offset + at * size) for at in starts]
        return np.ndarray((len(starts) * count, *array.shape[1:]), array.dtype, b"".join(runs))


def read_span(arrays: Arrays, name: str, start: int, end: int) -> NDArray[Any]:
    if isinstance(arrays, MappedArrays):
        return arrays.read(name, [start], end - start)
    return arrays[name][start:end]


class Strings:
    """Sorted, distinct UTF-8 strings in two arrays. Their byte order is their code point order."""

    def __init__(self, text: NDArray[np.uint8], starts: NDArray[np.int64]) -> None:
        self._text, self._starts, self._bounds = text.data, starts.data, starts

    @staticmethod
    def pack(name: str, strings: Sequence[bytes]) -> Arrays:
        lengths = np.fromiter(map(len, strings), np.int64, len(strings))
        text = np.frombuffer(b"".join(strings), np.uint8)
        return {name: text, f"{name}_starts": starts_of(lengths)}

    @classmethod
    def of(cls, arrays: Arrays, name: str, start: int = 0, end: int | None = None) -> "Strings":
        starts = arrays[f"{name}_starts"][start : None if end is None else end + 1]
        # A memory view takes only native formats, and a stored array names its byte order.
        return cls(arrays[name], starts.view(np.int64))

    @property
    def buffers(self) -> tuple[memoryview, memoryview]:
        """The text and the starts, laid out as in Arrow's large strings."""
        return self._text, self._starts

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> bytes:
        return self._text[self._starts[index] : self._starts[index + 1]].tobytes()

    def take(self, indexes: NDArray[Any]) -> list[bytes]:
        text, starts, ends = self._text, self._bounds[indexes], self._bounds[1:][indexes]
        return [text[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist())]

    def span(self, string: bytes) -> tuple[int, int]:
        """The range that equals a string. If it is absent, an empty one where it would be."""
        at = bisect.bisect_left(self, string)
        return at, at + (at < len(self) and self[at] == string)

    def starting_with(self, prefix: bytes) -> tuple[int, int]:
        # No byte of UTF-8 is this high.
        return bisect.bisect_left(self, prefix), bisect.bisect_left(self, prefix + b"\xff")


def save_arrays(path: Path, arrays: Mapping[str, Rows]) -> None:
    """The arrays, then their table and checksum, then the length of that footer."""
    table, checksum = {}, xxhash.xxh3_64()
    with path.open("wb") as file:
        for name, array in arrays.items():
            table[name] = [array.dtype.str, array.shape, file.tell()]
            padding = np.zeros(-array.dtype.itemsize * math.prod(array.shape) % _ALIGNMENT, "u1")
            for block in chain(blocks_of(array), [padding]):
                data = np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
                file.write(data)
                checksum.update(data)
        footer = codec.dumps([table, checksum.intdigest()])
        file.write(footer + len(footer).to_bytes(8))
    sync(path)
    sync(path.parent)


def starts_of(lengths: Any) -> NDArray[np.int64]:
    """Where each of some consecutive runs starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.int64]:
    """The numbers in each of some ranges, one range after another."""
    ends = counts.cumsum()
    numbers: NDArray[np.int64] = (starts - ends + counts).repeat(counts)
    return numbers + np.arange(len(numbers))
