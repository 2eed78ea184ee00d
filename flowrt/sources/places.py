"""The kinds of place that an input can be, and the files that a local one holds."""

import os
import re
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import quote

from flowrt.sources.opening import Location
from flowrt.sources.patterns import Glob

# A file that was changed this recently may change again without a new time.
_FINE_CLOCK_NS, _COARSE_CLOCK_NS = 30_000_000, 2_100_000_000


class Found(NamedTuple):
    """A file. `relative` is its path below the place, and empty if it is the place itself."""

    relative: str
    path: bytes
    size: int
    modified: float | None
    # It differs whenever the content may.
    state: str


class Passed(NamedTuple):
    """Something that is not read. If it has an `error`, its documents stay as they are."""

    relative: str
    kind: str = ""
    error: str = ""


# Takes a folder's relative and its full path.
Enter = Callable[[str, str], bool]
Listing = Iterator[Found | Passed]


class Place:
    # What opens it again later, what its input is called, and what its files' ids start with.
    address: str
    name: str
    root_name: str
    # The fsspec URL of its file system, unless that is the local one.
    url = ""
    session = ""
    # Whether a table in it is one document, as opposed to a file of records.
    is_folder = False
    # False for a folder or a glob, from which files can go missing.
    is_single = True
    # The local path under which its changes happen.
    watched: str | None = None

    def files(self, enter: Enter) -> Listing:
        return iter(())

    def is_hollow(self, folder: str) -> bool:
        """Whether a subfolder is missing or holds no file, as a disk that is not mounted."""
        return False

    def location(self, path: bytes) -> Location:
        return Location(path, self.url, self.session)

    def uri(self, path: bytes) -> str:
        return "file://" + quote(path)


def printable(path: str) -> str:
    """A name that is not UTF-8 keeps its bytes as escapes, so that ids stay distinct."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def unescaped(name: str) -> str:
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda found: os.fsdecode(bytes.fromhex(found[1])), name)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


class Stream(Place):
    """JSON Lines from standard input, or from a pipe."""

    def __init__(self, path: str | None = None) -> None:
        self.path, self.address = path, path or "-"
        self.name = self.root_name = printable(os.path.abspath(path)) if path else "stdin"


class SingleFile(Place):
    def __init__(self, path: str) -> None:
        # A link to a download cache has the type in its name, and its target has none.
        folder, name = os.path.split(os.path.abspath(path))
        self.address = os.path.realpath(path)
        if os.path.splitext(self.address)[1] != os.path.splitext(name)[1]:
            self.address = os.path.join(os.path.realpath(folder), name)
        self.name = self.root_name = printable(self.address)
        self.watched = os.path.dirname(self.address)

    def files(self, enter: Enter) -> Listing:
        yield _local_file("", self.address)


def _local_file(relative: str, path: str) -> Found | Passed:
    try:
        now, found = time.time_ns(), os.stat(path)
    except OSError as error:
        return Passed(relative, error=f"it cannot be read: {error.strerror}")
    if not stat.S_ISREG(found.st_mode):
        return Passed(relative, "special files")
    # The change time moves even when a program puts the modification time back.
    changed = found.st_ctime_ns
    state = f"{found.st_mtime_ns} {changed}"
    if abs(now - changed) < (_FINE_CLOCK_NS if changed % 10_000_000 else _COARSE_CLOCK_NS):
        state = uuid.uuid4().hex
    return Found(relative, os.fsencode(path), found.st_size, found.st_mtime, state)


class Folder(Place):
    """A local folder, or those of its files that match a glob."""

    def __init__(self, root: str, pattern: str = "", follow_links: bool = False) -> None:
        self._root, self._follow_links = root, follow_links
        self.address = os.path.join(re.sub(r"([*?[])", r"[\1]", root), pattern) if pattern else root
        self.name, self.root_name = printable(self.address), printable(root)
        self.is_folder, self.is_single, self.watched = not pattern, False, root
        self._glob = Glob(pattern)

    def files(self, enter: Enter) -> Listing:
        pending: list[tuple[str, str]] = [("", self._root)]
        followed: set[str] = set()
        while pending:
            relative, folder = pending.pop()
            try:
                with os.scandir(folder) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError as error:
                yield Passed(relative, error=f"the folder cannot be read: {error.strerror}")
                continue
            below = []
            for entry in entries:
                name = printable(f"{relative}/{entry.name}" if relative else entry.name)
                if is_hidden(entry.name):
                    continue
                path = entry.path
                if entry.is_symlink():
                    if passed := self._passed_link(name, path, followed):
                        yield passed
                        continue
                    is_folder = os.path.isdir(path)
                else:
                    is_folder = entry.is_dir()
                if not is_folder:
                    # A link whose target is missing may have led to a folder.
                    is_lost = entry.is_symlink() and not os.path.exists(path)
                    if self._glob.match(name) or (is_lost and self._glob.may_match_below(name)):
                        yield _local_file(name, path)
                elif self._glob.may_match_below(name) and enter(name, os.path.realpath(path)):
                    below.append((name, path))
            pending += reversed(below)

    def is_hollow(self, folder: str) -> bool:
        path = os.path.join(self._root, unescaped(folder))
        for parent, folders, names in os.walk(path):
            folders[:] = [name for name in folders if not is_hidden(name)]
            names += (name for name in folders if os.path.islink(os.path.join(parent, name)))
            if not all(map(is_hidden, names)):
                return False
        return True

    def _passed_link(self, name: str, path: str, followed: set[str]) -> Passed | None:
        target = os.path.realpath(path)
        is_inside = _is_within(target, self._root)
        if not is_inside and not self._follow_links:
            return Passed(name, "links out of the folder")
        if is_inside and not os.path.exists(path):
            return Passed(name, "broken links")
        if os.path.isdir(path):
            if is_inside or _is_within(self._root, target) or target in followed:
                return Passed(name, "links to folders that are read already")
            followed.add(target)
        return None


def _is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def without_secrets(url: str) -> str:
    """A URL with no password, token or signature, fit for ids and the ledger."""
    return re.sub(r"(?<=://)[^/]*@|\?[^/]*=.*?(?=::|$)", "", url)


def redacted(message: str) -> str:
    """A message in which no URL has its secrets."""
    return re.sub(r"\S+", lambda word: without_secrets(word[0]), message)
