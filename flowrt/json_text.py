"""Values as JSON, the same from a command and from the server. Bytes become base64."""

import base64
from typing import Any

import orjson

_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


def to_json(value: Any) -> bytes:
    return orjson.dumps(value, default=_base64, option=_OPTIONS)


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()
