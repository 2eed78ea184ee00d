"""Files behind an fsspec URL."""

import os
import posixpath
import re
import uuid
from datetime import UTC, datetime
from typing import Any

from flowrt.errors import RunError, UsageError
from flowrt.sources.patterns import Glob
from flowrt.sources.places import (
    Enter,
    Found,
    Listing,
    Passed,
    Place,
    is_hidden,
    printable,
    redacted,
    unescaped,
    without_secrets,
)

# No parser takes what precedes such a slash for a password, so it would be shown and stored.
_SLASH_IN_PASSWORD = re.compile(r"://[^/:@\[]*:(?!\d*/|:)[^/@]*/[^@]*@")


class RemotePlace(Place):
    """Anything that fsspec opens: a file, a folder or a glob."""

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        if _SLASH_IN_PASSWORD.search(url):
            raise UsageError("in the password of an input's URL, write / as %2F")
        self.url, self.address, self.session = url, without_secrets(url), uuid.uuid4().hex
        self.name = self.root_name = re.sub(r"(?<![:/])/+$", "", self.address)
        self._is_glob = "*" in url.partition("::")[0]
        try:
            self._system, self._path = url_to_fs(url)
            self._root = self._path.partition("*")[0].rpartition("/")[0]
            if self._is_glob:
                self.root_name = re.sub(r"(?<!/)/?[^/*]*\*.*?(?=::|$)", "", self.name, count=1)
            elif self._system.info(self._path)["type"] == "directory":
                self._root, self.is_folder = self._path.rstrip("/"), True
        except FileNotFoundError:
            raise UsageError(f"the input {self.address} does not exist") from None
        except Exception as error:
            raise UsageError(self._cannot("opened", error)) from None
        self.is_single = not (self._is_glob or self.is_folder)

    def _cannot(self, verb: str, error: Exception) -> str:
        return f"the input {self.address} cannot be {verb}: {redacted(str(error))}"

    def files(self, enter: Enter, only: frozenset[str] = frozenset()) -> Listing:
        try:
            self._system.invalidate_cache()
            if self.is_single:
                yield _remote_file("", self._path, self._system.info(self._path))
                return
            pattern = self._path.removeprefix(self._root).lstrip("/") if self._is_glob else ""
            yield from self._below("", Glob(pattern), enter)
        except Exception as error:
            raise RunError(self._cannot("listed", error)) from None

    def _below(self, top: str, glob: Glob, enter: Enter) -> Listing:
        """A folder at a time: fsspec takes a subfolder that it cannot list for an empty one."""
        pending = [top]
        while pending:
            relative = pending.pop()
            path = posixpath.join(self._root or self._system.root_marker, relative)
            try:
                [(_, folders, files)] = self._system.walk(
                    path.rstrip("/") or path, maxdepth=1, detail=True, on_error="raise"
                )
            except Exception as error:
                if not relative:
                    raise
                reason = f"the folder cannot be read: {redacted(str(error))}"
                yield Passed(printable(relative), error=reason)
                continue
            below = []
            for name, info in sorted((folders | files).items()):
                if not name or is_hidden(name):
                    continue
                inner = f"{relative}/{name}".lstrip("/")
                if name in folders:
                    if glob.may_match_below(inner) and enter(inner, info["name"]):
                        below.append(inner)
                elif info["type"] == "file" and glob.match(inner):
                    yield _remote_file(printable(inner), info["name"], info)
            pending += reversed(below)

    def is_hollow(self, folder: str) -> bool:
        listing = self._below(unescaped(folder), Glob(""), lambda *_: True)
        return not any(isinstance(each, Found) for each in listing)

    def uri(self, path: bytes) -> str:
        whole = self._system.unstrip_protocol(os.fsdecode(path))
        return without_secrets(printable(str(whole)))


_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modify", "date_time")
_CONTENT_KEYS = ("ETag", "etag", "md5Hash", "Content-MD5", "CRC", "sha", "blob_id", "created")


def _remote_file(relative: str, path: str, info: dict[str, Any]) -> Found:
    marks = [str(info[name]) for name in (*_TIME_KEYS, *_CONTENT_KEYS) if info.get(name)]
    when = next((info[name] for name in _TIME_KEYS if info.get(name)), None)
    if isinstance(when, datetime):
        when = when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    modified = when if isinstance(when, int | float) else None
    # With no time and no checksum, only reading it tells whether it changed.
    state = " ".join(marks) or uuid.uuid4().hex
    return Found(relative, os.fsencode(path), info.get("size") or 0, modified, state)
