"""The types of file that flowrt reads, and how much of one it takes."""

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

TEXT_TYPES = {
    **dict.fromkeys(("txt", "text", "rst", "adoc", "org", "tex", "log"), "text/plain"),
    **dict.fromkeys(("md", "markdown", "mdx"), "text/markdown"),
    **dict.fromkeys(("html", "htm", "xhtml"), "text/html"),
    "csv": "text/csv",
    "tsv": "text/tab-separated-values",
    "json": "application/json",
    **dict.fromkeys(("jsonl", "ndjson"), "application/jsonl"),
}
DOCUMENT_TYPES = TEXT_TYPES | {
    "pdf": "application/pdf",
    "docx": f"{_OFFICE}.wordprocessingml.document",
    "pptx": f"{_OFFICE}.presentationml.presentation",
    "xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    "parquet": "application/vnd.apache.parquet",
}
RECORD_TYPES = frozenset({"csv", "tsv", "xlsx", "json", "jsonl", "ndjson", "parquet"})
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
    if extension == "gz" and (inner := type_of(stem)) in TEXT_TYPES:
        return inner
    return extension if dot else ""
