"""The one rule by which bytes become text, for flow files and inputs alike."""

import codecs
from json import detect_encoding

from flowrt.errors import PermanentError

NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."

_WESTERN = "cp1252"
_CODE_PAGES = (
    *(_WESTERN, "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("iso8859-2", "koi8-r", "cp866", "cp850", "mac-roman"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
# chardet's first choice alone turns "naïve" into "naļve". By how far it leads Windows-1252, the
# text is taken for Western, refused, or read as chardet says (see scripts/bench/decoding.py).
_DOUBTFUL_LEAD, _CLEAR_LEAD = 0.10, 0.17
# A lead counts for less in a text under this length, and where both confidences are near zero.
_TELLING_BYTES, _NOISE = 100, 0.05


def _as_western(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode(_WESTERN, "replace"), error.end


codecs.register_error("flowrt.western", _as_western)


def text_of(data: bytes, legacy: str | None = None) -> str:
    """A stray byte in UTF-8 was most likely pasted from Windows-1252, and is read as that."""
    encoding = marked_encoding(data) or unmarked_encoding(data, legacy)
    try:
        return data.decode(encoding, "flowrt.western" if encoding.startswith("utf-8") else "strict")
    except UnicodeDecodeError as error:
        reason = f"byte {error.start:,} is not valid {encoding}. {NAME_THE_ENCODING}"
        raise PermanentError(reason) from None


def marked_encoding(start: bytes) -> str | None:
    """What a file's first four bytes show, by a byte-order mark or by their zeros."""
    return None if (found := detect_encoding(start)) == "utf-8" else found


def unmarked_encoding(data: bytes, legacy: str | None) -> str:
    """UTF-8 is told by its form. Other text is in `legacy`, or else in the likeliest code page."""
    return "utf-8" if _is_mostly_utf8(data) else legacy or _code_page(data)


def is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _is_mostly_utf8(data: bytes) -> bool:
    if data.isascii():
        return True
    text = data.decode(errors="ignore")
    multibyte = len(text) - len(text.encode("ascii", "ignore"))
    return multibyte > len(data) - len(text.encode())


def _code_page(data: bytes) -> str:
    import chardet

    # chardet scores only the start of what it is given.
    sample = b"\n".join(line for line in data.splitlines() if not line.isascii())
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=_CODE_PAGES, compat_names=False
    )
    if not (best := guesses[0]["encoding"]):
        raise PermanentError(f"its encoding cannot be told. {NAME_THE_ENCODING}")
    western = sum(each["confidence"] for each in guesses if each["encoding"] == _WESTERN)
    lead = (guesses[0]["confidence"] - western) / (western + _NOISE)
    lead *= min(1, len(sample) / _TELLING_BYTES)
    if lead > _CLEAR_LEAD:
        return best
    one, other = (sample.decode(each, "replace") for each in (_WESTERN, best))
    # Western text has no byte that its code page lacks, and more ASCII than accents.
    accents = len(sample) - len(sample.decode("ascii", "ignore"))
    may_be_western = "\ufffd" not in one and accents <= max(3, len(sample) / 2)
    if one == other or (may_be_western and lead <= _DOUBTFUL_LEAD):
        return _WESTERN
    at = next(n for n, pair in enumerate(zip(one, other)) if pair[0] != pair[1])
    near = slice(max(0, at - 10), at + 10)
    raise PermanentError(
        f"it may say {one[near]!r} ({_WESTERN}) or {other[near]!r} ({best}). {NAME_THE_ENCODING}"
    )
