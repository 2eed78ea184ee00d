"""One run that brings a workspace in line with some inputs."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

from flowrt.document import Document
from flowrt.errors import RunError
from flowrt.runtime.index_run import Report
from flowrt.runtime.writes import Write
from flowrt.sources.history import Held, History
from flowrt.sources.inputs import Input
from flowrt.sources.places import is_hidden
from flowrt.sources.reading import Reading
from flowrt.sources.scratch import pages
from flowrt.sources.survey import Order, RunningFlow

_MAX_NAMED_FOLDERS = 10


class Sync:
    """Apply each of `bursts()` in full before taking the next: the last one deletes."""

    def __init__(self, flow: RunningFlow, order: Order, history: History | None) -> None:
        self.reading = Reading(flow, order, history)
        self._survey, self._order, self._history = self.reading.survey, order, history
        self._scratch = self._survey.scratch
        self._refusals: list[str] = []
        self._held_before: Counter[str] = Counter()

    def begin(self) -> None:
        for source in self._order.inputs:
            if self._history and _mirrors(source) and not self._order.changed:
                self._held_before[source.name] = self._history.count_live(source)
        self.reading.begin()

    def bursts(self) -> Iterator[Iterator[Write]]:
        self.begin()
        yield from self.reading.bursts()
        # Last, so that a file which only moved still finds its vectors.
        for turn in self.reading.turns:
            yield from self.removals(turn)

    def removals(self, turn: str) -> Iterator[Iterator[Write]]:
        if self.reading.is_complete and self._history:
            own = [each for each in self._order.inputs if self._survey.turn_of(each) == turn]
            yield self._removals([each for each in own if self._find_leavers(self._history, each)])

    def has_known_failures(self, name: str) -> bool:
        return name in self._survey.settled and self._survey.settled[name]["known"] > 0

    def _find_leavers(self, history: History, source: Input) -> bool:
        """Queue what has left an input. Returns False if so much has that none may be deleted."""
        lost, hollow, is_allowed = 0, _HollowFolders(source), self._order.allow_mass_delete
        for held in self._unseen(history, source):
            key = held.collection, held.id
            if held.is_unread:
                if not self._is_doubtful(held.id.rpartition("/")[0]):
                    self._scratch.push(f"leaving {source.name}", [*key, "forget"])
            elif self._is_mirrored(source, held) and not self._is_doubtful(held.file or held.id):
                has_moved = self._survey.has_arrived(source, held.stamp)
                path = self._admitted_path(source, held)
                folder = "" if is_allowed else hollow.note(path, has_moved)
                if folder and not has_moved:
                    self._scratch.push(f"stranded {source.name}", [folder, *key])
                else:
                    self._scratch.push(f"leaving {source.name}", [*key, "delete"])
                lost += held.is_live and not has_moved
        before = max(self._held_before[source.name], lost)
        is_replaced = lost == 1 and source.name in self._survey.not_empty
        if 2 * lost > before and not is_replaced and not is_allowed:
            self._refusals.append(
                f"{lost:,} of the {before:,} documents of {source.name} are gone from it, so none "
                "was deleted. If that is meant, run again with --allow-mass-delete."
            )
            return False
        self._keep_stranded(source, hollow)
        return True

    def _keep_stranded(self, source: Input, hollow: "_HollowFolders") -> None:
        kept: Counter[str] = Counter()
        for folder, *key in self._scratch.queued(f"stranded {source.name}"):
            if hollow.may_be_away(folder):
                kept[folder] += 1
            else:
                self._scratch.push(f"leaving {source.name}", [*key, "delete"])
        if kept:
            names = ", ".join(sorted(kept)[:_MAX_NAMED_FOLDERS])
            more = " and more" * (len(kept) > _MAX_NAMED_FOLDERS)
            self._refusals.append(
                f"{source.name} has subfolders that are missing or empty: {names}{more}. Their "
                f"documents ({kept.total():,}) were kept. To delete them, run again with "
                "--allow-mass-delete."
            )

    def _admitted_path(self, source: Input, held: Held) -> str:
        """Its file's path below the input. Empty if the input would not read such a file."""
        top, file = source.prefix.removesuffix("/") + "/", held.file or held.id
        if source.place.is_single or not file.startswith(top):
            return ""
        path = file.removeprefix(top)
        is_admitted = self._survey.selections[source.name].admits(path)
        return path if is_admitted and not any(map(is_hidden, path.split("/"))) else ""

    def _unseen(self, history: History, source: Input) -> Iterator[Held]:
        """What the ledger holds of an input, and this run has not met."""
        for keys in pages(history.keys_of(source) if _mirrors(source) else ()):
            yield from history.documents(self._scratch.unclaimed(keys))
        rest = history.dead_letters(source)
        if source.prefix.startswith("/") and source.place.is_folder:
            others = history.held_by_others_below(source)
            own = (held for held in others if self._admitted_path(source, held))
            rest = chain(rest, (held for held in own if _is_missing(held.id)))
        yield from (held for held in rest if self._scratch.unclaimed([(held.collection, held.id)]))

    def _is_mirrored(self, source: Input, held: Held) -> bool:
        if held.file:
            return source.spec.prune or source.place.is_folder
        return _mirrors(source)

    def _is_doubtful(self, id: str) -> bool:
        while id and id not in self._survey.doubtful:
            id = id.rpartition("/")[0]
        return bool(id)

    def _removals(self, sources: list[Input]) -> Iterator[Write]:
        for source in sources:
            for collection, id, action in self._scratch.queued(f"leaving {source.name}"):
                doc = Document(id=id, collection=collection)
                # A key with both a document and a dead letter is listed twice.
                if self._scratch.claim((f"{action} {collection}", id), "")[1] == 1:
                    yield Write(doc, action, source.name)

    def add_to(self, report: Report) -> None:
        """Count what never had to be read. Call it once nothing is in flight."""
        for name, counts in self._survey.settled.items():
            report.inputs.setdefault(name, Counter()).update(+counts)
            report.unchanged += counts["unchanged"]
            report.known += counts["known"]
            report.sent += counts.total()
            report.received += counts.total()

    def raise_if_refused(self) -> None:
        if self._refusals:
            raise RunError("\n".join(self._refusals))


class _HollowFolders:
    """Subfolders that are missing or empty. Each may be a disk that is away, or was renamed."""

    def __init__(self, source: Input) -> None:
        self._is_hollow = lru_cache(4096)(source.place.is_hollow)
        # By folder, how many more of its documents turned up elsewhere than did not.
        self._balance: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    def note(self, path: str, has_moved: bool) -> str:
        """The topmost such folder above a file that is gone, if there is one."""
        folder = ""
        while (path := path.rpartition("/")[0]) and self._is_hollow(path):
            folder = path
        self._balance[folder] += 1 if has_moved else -1
        self._lost[folder] += not has_moved
        return folder

    def may_be_away(self, folder: str) -> bool:
        """Not if half of it has moved, or if it has only lost its last document."""
        return self._balance[folder] < 0 and self._lost[folder] > 1


def _mirrors(source: Input) -> bool:
    return source.spec.prune or not source.place.is_single


def _is_missing(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        # An id with an escape in it is not its file's exact name.
        return isinstance(error, FileNotFoundError | NotADirectoryError) and "\\x" not in path
    return False
