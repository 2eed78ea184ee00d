"""The one rule by which bytes become text, for flow files and inputs alike."""

import codecs
import re
from json import detect_encoding

from flowrt.errors import PermanentError

NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."

_CODE_PAGES = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("iso8859-2", "koi8-r", "cp866", "cp850", "mac-roman"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
# The confidence by which another code page must beat Windows-1252, for a text with one, two or
# more different bytes beyond ASCII. With no such lead, "naïve" turns into "naīve" and "è" into "č".
_LEADS = (0.2, 0.08, 0.045, 0.035)
_NOT_WESTERN = re.compile(
    rb"""[\x81\x8d\x8f\x90\x9d]  # Windows-1252 lacks these.
    | ([\xc0-\xff])(?!\1\1)[\xa1-\xff]{4} | (?:[\x82\x83].){3}  # Words in another script.
    | [a-ln-z][\xb3\xb9\xbf\xb6\xbc\xbe][a-z]  # Signs that are Central European letters.""",
    re.VERBOSE,
)


def _as_western(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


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


def _code_page(data: bytes) -> str:
    import chardet

    telling = b"\n".join(line for line in data.splitlines() if not line.isascii())
    guesses = chardet.detect_all(
        telling, ignore_threshold=True, include_encodings=_CODE_PAGES, compat_names=False
    )
    western = sum(each["confidence"] for each in guesses if each["encoding"] == "cp1252")
    may_be_western = not _NOT_WESTERN.search(telling)
    variety = sum(byte in telling for byte in range(128, 256))
    lead = _LEADS[:variety][-1] if may_be_western else min(_LEADS)
    if (best := guesses[0]["encoding"]) and guesses[0]["confidence"] > western + lead:
        return best
    if not may_be_western:
        raise PermanentError(f"its encoding cannot be told. {NAME_THE_ENCODING}")
    return "cp1252"


def _is_mostly_utf8(data: bytes) -> bool:
    if data.isascii():
        return True
    text = data.decode(errors="ignore")
    multibyte = len(text) - len(text.encode("ascii", "ignore"))
    return multibyte > len(data) - len(text.encode())


def is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data
