"""Files, folders and globs on this machine."""

import glob
import os
import re
import stat
import time
import uuid
from operator import attrgetter
from pathlib import PurePath

from flowrt.errors import UsageError
from flowrt.sources.patterns import Glob
from flowrt.sources.pipes import Pipe
from flowrt.sources.places import (
    Enter,
    Found,
    Listing,
    Passed,
    Place,
    is_hidden,
    printable,
    unescaped,
)

# A file that was changed this recently may change again without a new time.
_FINE_CLOCK_NS, _COARSE_CLOCK_NS = 30_000_000, 2_100_000_000


def local_place(source: str, follow_links: bool) -> Place:
    if source == "-":
        return Pipe()
    path = source if os.path.lexists(source) else os.path.expanduser(source)
    if os.path.isdir(path):
        return Folder(os.path.realpath(path), follow_links=follow_links)
    if os.path.isfile(path):
        return SingleFile(path)
    if os.path.exists(path):
        return Pipe(path)
    if glob.has_magic(path):
        root, pattern = _split_glob(path)
        if os.path.isdir(root):
            return Folder(os.path.realpath(root), pattern, follow_links)
    raise UsageError(f"the input {source} does not exist")


def _split_glob(path: str) -> tuple[str, str]:
    """The folder above the first wildcard, and the rest."""
    parts = path.split("/")
    literal = [re.sub(r"\[([*?[])\]", r"\1", part) for part in parts]
    plain = [glob.escape(each) == part for each, part in zip(literal, parts)]
    first = [*plain[:-1], False].index(False)
    return "/".join([*literal[:first], ""]) or ".", "/".join(parts[first:])


class SingleFile(Place):
    def __init__(self, path: str) -> None:
        # A link to a download cache has the type in its name, and its target has none.
        folder, name = os.path.split(os.path.abspath(path))
        self.address = os.path.realpath(path)
        if os.path.splitext(self.address)[1] != os.path.splitext(name)[1]:
            self.address = os.path.join(os.path.realpath(folder), name)
        self.name = self.root_name = printable(self.address)
        self.watched = os.path.dirname(self.address)

    def files(self, enter: Enter, only: frozenset[str] = frozenset()) -> Listing:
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

    def files(self, enter: Enter, only: frozenset[str] = frozenset()) -> Listing:
        pending: list[tuple[str, str]] = [("", self._root)]
        followed: set[str] = set()
        on_the_way = {str(folder) for path in only for folder in PurePath(path).parents} | only
        while pending:
            relative, folder = pending.pop()
            try:
                with os.scandir(folder) as listing:
                    wanted = (each for each in listing if not only or each.path in on_the_way)
                    entries = sorted(wanted, key=attrgetter("name"))
            except OSError as error:
                yield Passed(relative, error=f"the folder cannot be read: {error.strerror}")
                continue
            below = []
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                name = printable(f"{relative}/{entry.name}" if relative else entry.name)
                path, is_link = entry.path, entry.is_symlink()
                if is_link and (passed := self._passed_link(name, path, followed)):
                    yield passed
                elif not (os.path.isdir(path) if is_link else entry.is_dir()):
                    # A link whose target is missing may have led to a folder.
                    is_lost = is_link and not os.path.exists(path)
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
