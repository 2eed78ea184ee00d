"""The one rule by which bytes become text, for flow files and inputs alike."""

from json import detect_encoding

from flowrt.errors import PermanentError

NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."


def encoding_of(data: bytes, legacy: str | None = None) -> str:
    """Unicode is told by its form. Other text is in `legacy`, or else in Windows-1252.

    Short texts fit dozens of code pages equally well, so none is guessed.
    """
    if is_wide(data) or is_utf8(data):
        return detect_encoding(data)
    if legacy:
        return legacy
    from charset_normalizer import from_bytes

    if not from_bytes(data, cp_isolation=["cp1252"], threshold=0.2):
        raise PermanentError(f"it is not text in Unicode or Windows-1252. {NAME_THE_ENCODING}")
    return "cp1252"


def is_wide(data: bytes) -> bool:
    """Whether it is UTF-16 or UTF-32."""
    return not detect_encoding(data).startswith("utf-8")


def is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data
