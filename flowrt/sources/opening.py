"""A file's bytes or text, wherever it lies, within the limits."""

import gzip
import io
import os
import zipfile
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple

import xxhash

from flowrt.errors import PermanentError
from flowrt.sources.formats import MAX_GROWTH, MAX_RECORD_CHARACTERS, MAX_TEXT_BYTES
from flowrt.spec.decoding import is_utf8, marked_encoding, text_of, unmarked_encoding

Alive = Callable[[], None]

_FIRST_BLOCK, _BLOCK = 1 << 15, 1 << 20
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"


class Location(NamedTuple):
    """`url` names an fsspec file system, and is empty for the local one."""

    path: bytes
    url: str = ""
    # It differs from run to run, since a file system may keep listings that grow stale.
    session: str = ""
    # An upload lies in no file system.
    content: bytes | None = None

    def open(self) -> IO[bytes]:
        if self.content is not None:
            return io.BytesIO(self.content)
        if not self.url:
            return open(self.path, "rb")
        file: IO[bytes] = _file_system(self.url, self.session).open(os.fsdecode(self.path), "rb")
        return file

    def checksum(self, alive: Alive) -> str:
        digest = xxhash.xxh3_128()
        with self.open() as file:
            while block := file.read(_BLOCK):
                digest.update(block)
                alive()
        return digest.hexdigest()


@lru_cache(4)
def _file_system(url: str, session: str) -> Any:
    from fsspec.core import url_to_fs

    system = url_to_fs(url)[0]
    system.invalidate_cache()
    return system


def _check_growth(unpacked: int, packed: int) -> None:
    if unpacked > max(MAX_TEXT_BYTES, MAX_GROWTH * packed):
        raise PermanentError(
            f"it unpacks to over {MAX_TEXT_BYTES >> 20} MiB and over {MAX_GROWTH} times its size"
        )


class _Gzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))

    def _checked(self, data: bytes) -> bytes:
        _check_growth(self.tell(), self.fileobj.tell())  # type: ignore[union-attr]
        return data


def decompressed(file: IO[bytes]) -> Any:
    is_gzip = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return _Gzip(fileobj=file, mode="rb") if is_gzip else file


def read_whole(file: IO[bytes], limit: int = MAX_TEXT_BYTES) -> bytes:
    blocks, size = [], 0
    # Most files are small, and a large buffer costs more than reading one.
    while block := file.read(_BLOCK if size >= _FIRST_BLOCK else _FIRST_BLOCK):
        if (size := size + len(block)) > limit:
            raise too_large(limit)
        blocks.append(block)
    return b"".join(blocks)


def too_large(limit: int) -> PermanentError:
    return PermanentError(
        f"it holds more than {limit >> 20} MiB, the limit for one document. Split it or, if it "
        "is a table, read it as records."
    )


def decode(data: bytes, legacy: str | None) -> str:
    text = text_of(data, legacy)
    if "\0" in text and sum(text.count(chr(code)) for code in range(8)) > 1 + len(text) // 100:
        raise PermanentError("it holds binary data, not text")
    return unix_lines(text.removeprefix("\ufeff").replace("\0", ""))


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def text_stream(file: IO[bytes], encoding: str | None, alive: Alive) -> IO[str]:
    """Bytes that do not decode become lone surrogates, so that they fail only their record."""
    file = decompressed(file)
    marked = marked_encoding(file.read(4))
    file.seek(0)
    encoding = marked or unmarked_encoding(_telling_sample(file, alive), encoding)
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "surrogateescape", newline="")


def _telling_sample(file: IO[bytes], alive: Alive) -> bytes:
    """The first lines that are more than ASCII, which may lie deep in a large file."""
    while block := file.read(_BLOCK):
        alive()
        if not block.isascii():
            block += file.readline(_BLOCK)
            # One damaged line must not turn the rest of a UTF-8 file into Windows-1252.
            lines = (line for line in block.splitlines() if not line.isascii())
            return next(filter(is_utf8, lines), block)
        if b"\n" not in block and b"\r" not in block and b"}" not in block:
            break
    return b""


def bounded_lines(stream: IO[str], alive: Alive) -> Iterator[str | None]:
    """Each line, or None in place of one that is too long."""
    skipped = 0
    while line := stream.readline(MAX_RECORD_CHARACTERS):
        if len(line) == MAX_RECORD_CHARACTERS and line[-1] not in "\r\n":
            alive()
            if not skipped:
                yield None
            if (skipped := skipped + len(line)) > 2 * MAX_TEXT_BYTES:
                raise PermanentError(f"a line goes on for more than {skipped >> 20} MiB")
        elif skipped:
            skipped = 0
        else:
            yield line


def check_office_file(file: IO[bytes]) -> None:
    """Refuse a bomb by its declared sizes, which zipfile holds each member to."""
    if file.read(4) == _COMPOUND_FILE:
        raise PermanentError(
            "it is encrypted, or in the format of Office 2003. Save it anew, without a password."
        )
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    _check_growth(sum(m.file_size for m in members), sum(m.compress_size for m in members))
    # Sheets are streamed. All other markup is held in memory.
    held = (each for each in members if not each.filename.startswith("xl/worksheets/"))
    if sum(m.file_size for m in held if m.filename.endswith((".xml", ".rels"))) > MAX_TEXT_BYTES:
        raise too_large(MAX_TEXT_BYTES)
    file.seek(0)
