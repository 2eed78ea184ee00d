"""MessagePack with arrays: the one encoding of values, on the wire and on disk."""

import datetime
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import msgpack
import numpy as np

Buffer = bytes | memoryview

_ARRAY = 1
# The buffer that a packer starts with.
_PACKER_BYTES = 256 << 10
# Making a packer costs more than packing a small value. Each serves one call at a time.
_idle_packers: list[msgpack.Packer] = []


def dumps(value: object) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(default=_simplify)
    data: bytes = packer.pack(value)
    # A packer's buffer never shrinks.
    if len(data) <= _PACKER_BYTES:
        _idle_packers.append(packer)
    return data


def dumps_each(values: Iterable[object]) -> list[bytes]:
    return list(map(msgpack.Packer(default=_simplify).pack, values))


def loads(data: Buffer) -> Any:
    try:
        return msgpack.unpackb(data, ext_hook=_array, strict_map_key=False)
    except TypeError:
        # A tuple that was a key comes back as a list. The hook is too slow to use always.
        return msgpack.unpackb(data, ext_hook=_array, strict_map_key=False, object_pairs_hook=_dict)


def _dict(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_hashable(key): value for key, value in pairs}


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _simplify(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return msgpack.ExtType(_ARRAY, dumps([value.dtype.str, value.shape, value.tobytes()]))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, int):
        raise ValueError(f"the integer {value} does not fit in 64 bits; pass it as a string")
    raise TypeError(
        f"a value of type {type(value).__name__} cannot be stored; use strings, numbers, "
        "booleans, dates, lists, dicts, bytes or arrays"
    )


def _array(code: int, data: bytes) -> object:
    if code != _ARRAY:
        raise ValueError(f"unknown extension type {code}")
    dtype, shape, raw = loads(data)
    return np.frombuffer(raw, dtype).reshape(shape).copy()
