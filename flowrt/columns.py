"""One field of many documents as one buffer: a matrix for vectors, else a MessagePack list."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrt import codec
from flowrt.document import FIELDS
from flowrt.errors import suggest

# The first four bytes of an `embedding` column tell one matrix from a ragged list.
_MATRIX, _RAGGED = b"\1\0\0\0", bytes(4)
_FLOAT32 = np.dtype(np.float32)
_NEAR: dict[str, tuple[type, ...]] = {"score": (int, np.number), "id": (int,)}


def checked(name: str, values: list[Any]) -> list[Any] | None:
    """The values in their field's type, or None if they are all empty."""
    if name not in FIELDS:
        raise AttributeError(f"a Document has no field `{name}`. {suggest(name, FIELDS)}")
    empty = FIELDS[name]
    if empty is None:
        if name == "blob":
            require(name, values, (bytes, bytearray, memoryview, np.ndarray), "bytes or an array")
        for value in values:
            if value is not None:
                return values
        return None
    kind = type(empty)
    for value in values:
        if type(value) is not kind:
            require(name, values, (kind, *_NEAR.get(name, ())), f"a {kind.__name__}")
            values = [empty if each is None else kind(each) for each in values]
            break
    return values if values and (values[0] != empty or values.count(empty) < len(values)) else None


def require(name: str, values: list[Any], allowed: tuple[type, ...], wanted: str) -> None:
    for kind in set(map(type, values)):
        if kind is not type(None) and not issubclass(kind, allowed):
            raise TypeError(f"`{name}` must be {wanted}, but it holds a {kind.__name__}")


def pack_vectors(values: Sequence[Any] | NDArray[np.float32]) -> bytes:
    try:
        matrix = np.asarray(values, _FLOAT32, "C")
        if matrix.ndim == 2 and matrix.size:
            return b"".join((_MATRIX, matrix.data))
    except ValueError:
        pass
    vectors = [None if value is None else np.asarray(value, _FLOAT32) for value in values]
    for vector in vectors:
        if vector is not None and (vector.ndim != 1 or not vector.size):
            raise ValueError(f"`embedding` must be a flat vector, but has shape {vector.shape}")
    return _RAGGED + codec.dumps(vectors)


def is_matrix(name: str, data: codec.Buffer) -> bool:
    return name == "embedding" and data[:4] == _MATRIX


def matrix_in(data: codec.Buffer | bytearray, size: int) -> NDArray[np.float32]:
    """A view, which can be changed if `data` can."""
    width, rest = divmod(len(data) - 4, 4 * size) if size else (0, 0)
    if rest or width < 1:
        raise ValueError(f"a damaged batch: {len(data)} bytes are not {size} vectors")
    return np.ndarray((size, width), _FLOAT32, data, 4)


def rows_in(data: bytearray, size: int) -> list[Any]:
    # An array's own iterator ends with an exception, which costs as much as ten rows.
    return list(islice(matrix_in(data, size), size))


def unpack(name: str, data: codec.Buffer, size: int) -> list[Any]:
    if name == "embedding":
        if is_matrix(name, data):
            return rows_in(bytearray(data), size)
        data = data[4:]
    values = codec.loads(data)
    if type(values) is not list or len(values) != size:
        raise ValueError(f"a damaged batch: `{name}` does not hold {size} values")
    return values
