"""The types of file that flowrt reads, and how much of one it takes."""

from functools import cache
from pkgutil import resolve_name
from typing import Any, NamedTuple

MAX_FILE_BYTES = 1 << 30
# Of one document's text, and of the XML in an Office file, after decompression.
MAX_TEXT_BYTES = 128 << 20
MAX_RECORD_CHARACTERS = 32 << 20
# How many times its own size a file may unpack to, once that is more than MAX_TEXT_BYTES.
MAX_GROWTH = 200
MAX_NESTING = 64
MAX_HTML_NESTING = 5000
MAX_READER_MEMORY = 3 << 30

_OFFICE = "application/vnd.openxmlformats-officedocument"


class Format(NamedTuple):
    """Its functions go by their names in this package, so that only a reader imports them."""

    mime_type: str
    # For text, it takes bytes and an encoding. Otherwise it takes a file, and yields parts.
    document: str = "documents:plain"
    # It takes a file and a layout, and yields records.
    records: str = ""
    is_text: bool = True
    separator: str = "\n"
    # What its size is taken to grow by once it is unpacked.
    growth: int = 1

    @staticmethod
    @cache
    def load(function: str) -> Any:
        return resolve_name(f"flowrt.sources.{function}")


_JSON_LINES = Format("application/jsonl", "documents:json", "records:json_lines")

FORMATS = {
    **dict.fromkeys(("txt", "text", "rst", "adoc", "org", "tex", "log"), Format("text/plain")),
    **dict.fromkeys(("md", "markdown", "mdx"), Format("text/markdown", "documents:markdown")),
    **dict.fromkeys(("html", "htm"), Format("text/html", "web_pages:html")),
    "xhtml": Format("text/html", "web_pages:xhtml"),
    "csv": Format("text/csv", records="records:csv"),
    "tsv": Format("text/tab-separated-values", records="records:tsv"),
    "json": Format("application/json", "documents:json", "records:json"),
    **dict.fromkeys(("jsonl", "ndjson"), _JSON_LINES),
    "pdf": Format("application/pdf", "office:pdf_text", is_text=False, separator="\f"),
    "docx": Format(
        f"{_OFFICE}.wordprocessingml.document", "office:docx_text", is_text=False, growth=10
    ),
    "pptx": Format(f"{_OFFICE}.presentationml.presentation", "office:pptx_text", is_text=False),
    "xlsx": Format(
        f"{_OFFICE}.spreadsheetml.sheet",
        "office:xlsx_text",
        "records:xlsx",
        is_text=False,
        growth=10,
    ),
    "parquet": Format(
        "application/vnd.apache.parquet",
        "office:parquet_text",
        "records:parquet",
        is_text=False,
        growth=10,
    ),
}
DOCUMENT_TYPES = {type: format.mime_type for type, format in FORMATS.items()}
RECORD_TYPES = frozenset(type for type, format in FORMATS.items() if format.records)
MEDIA_TYPES = {
    **{name: f"image/{name}" for name in ("gif", "webp", "png", "apng", "avif", "bmp")},
    **dict.fromkeys(("jpg", "jpeg"), "image/jpeg"),
    **dict.fromkeys(("tif", "tiff"), "image/tiff"),
    **dict.fromkeys(("mp4", "m4v"), "video/mp4"),
    **dict.fromkeys(("mpg", "mpeg"), "video/mpeg"),
    "webm": "video/webm",
    "mov": "video/quicktime",
    "mkv": "video/x-matroska",
    "avi": "video/x-msvideo",
}


def type_of(name: str) -> str:
    """A file's extension in lower case. Gzip around a text format does not count."""
    stem, dot, extension = name.rpartition("/")[2].lower().rpartition(".")
    if extension == "gz" and (inner := type_of(stem)) in FORMATS and FORMATS[inner].is_text:
        return inner
    return extension if dot else ""
