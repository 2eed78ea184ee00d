"""What an input names. A kind of source is a subclass of Place, listed in `inputs.SCHEMES`."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from flowrt.sources.opening import Location

if TYPE_CHECKING:
    from flowrt.sources.intake import Flowing, Intake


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


# Whether to enter a folder, by its relative and its full path.
Enter = Callable[[str, str], bool]
Listing = Iterator[Found | Passed]


class Place:
    """A source that lists files. flowrt chooses among them, and parses those that have changed."""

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

    def files(self, enter: Enter, only: frozenset[str] = frozenset()) -> Listing:
        """With `only`, it may leave out the files that have none of these local paths."""
        return iter(())

    def is_hollow(self, folder: str) -> bool:
        """Whether a subfolder is missing or holds no file, as a disk that is not mounted."""
        return False

    def location(self, path: bytes) -> Location:
        return Location(path, self.url, self.session)

    def uri(self, path: bytes) -> str:
        return "file://" + quote(path)


class Feed(Place, ABC):
    """A source with no files, which gives all of its records in every run."""

    def __init__(self, url: str) -> None:
        self.address = self.name = self.root_name = without_secrets(url).rstrip("/")

    @abstractmethod
    def writes(self, intake: "Intake") -> "Flowing":
        """The simplest is `intake.objects(dicts)`."""


def printable(path: str) -> str:
    """A name that is not UTF-8 keeps its bytes as escapes, so that ids stay distinct."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def unescaped(name: str) -> str:
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda found: os.fsdecode(bytes.fromhex(found[1])), name)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


def without_secrets(url: str) -> str:
    """A URL with no password, token or signature, fit for ids and the ledger."""
    return re.sub(r"(?<=://)[^/]*@|\?[^/]*=.*?(?=::|$)", "", url)


def redacted(message: str) -> str:
    """A message in which no URL has its secrets."""
    return re.sub(r"\S+", lambda word: without_secrets(word[0]), message)
