"""Which versions are live at each published commit, as readers see it."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flowrt.store import leases
from flowrt.store.elsewhere import open_database

LEDGER_FILE = "ledger.db"

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]

# What leads from a known commit to a wanted one: the changes between them or, if the writer has
# folded those, its bitmap first. One statement, so that it sees one state from any host.
_WAY = """
    WITH way AS (
        SELECT iif(number <= known AND known < wanted, known, NULL) AS known, wanted, number AS base
        FROM base, (SELECT ? AS known, ? AS wanted)
    )
    SELECT live, x'', x'' FROM base, way WHERE known IS NULL
    UNION ALL
    SELECT NULL, born, died FROM commits
    WHERE number > (SELECT coalesce(known, base) FROM way) AND number <= (SELECT wanted FROM way)
"""


class Timeline:
    """The ledger keeps one bitmap of live versions, and the births and deaths since."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._db = open_database(workspace / LEDGER_FILE)
        self._commit, self._live = -1, np.zeros(0, np.bool_)

    def latest(self) -> int:
        return int(self._db.value("SELECT max(number) FROM commits"))

    def settled(self, commit: int) -> int:
        """Versions past this one were still being written at that commit."""
        return int(self._db.value("SELECT settled FROM commits WHERE number = ?", commit) or 0)

    def horizon(self) -> int:
        """The oldest commit that anyone may still read."""
        # In this order: a reader that is not seen here goes on to read at least `latest`.
        latest = self.latest()
        oldest = min(latest, leases.oldest_held(self._workspace))
        return max(oldest, int(self._db.value("SELECT number FROM base")))

    def live_at(self, commit: int) -> Mask:
        """A mask over version numbers. Look versions up with `is_live`."""
        if commit == self._commit:
            return self._live
        rows, live = self._db.rows(_WAY, self._commit, commit), self._live
        if rows and (bits := rows[0][0]) is not None:
            live = np.unpackbits(np.frombuffer(bits, np.uint8)).view(np.bool_)
        born, died = (_numbers(row[n] for row in rows) for n in (1, 2))
        # The last place is always False, and stands for every later version.
        grown = np.zeros(max(len(live), int(born.max(initial=0)) + 2), np.bool_)
        grown[: len(live)] = live
        grown[born] = True
        grown[died] = False
        self._commit, self._live = commit, grown
        return grown

    def is_live(self, versions: Numbers, commit: int) -> Mask:
        return self.live_at(commit).take(versions, mode="clip")

    def garbage(self) -> Mask | None:
        """A mask of the versions that no reader can see, now or later: dead, or never published.

        None if the writer has just folded the commits that would tell.
        """
        [(latest, settled)] = self._db.rows("SELECT max(number), settled FROM commits")
        horizon = self.horizon()
        live = self.live_at(horizon)[: settled + 1]
        sql = "SELECT born FROM commits WHERE number > ? AND number <= ?"
        born = _numbers(row[0] for row in self._db.rows(sql, horizon, latest))
        if self._db.value("SELECT number FROM base") > horizon:
            return None
        garbage = np.ones(settled + 1, np.bool_)
        np.logical_not(live, out=garbage[: len(live)])
        garbage[born[born <= settled]] = False
        return garbage

    def close(self) -> None:
        self._db.close()


def _numbers(packed: Iterable[bytes]) -> Numbers:
    return np.frombuffer(b"".join(packed), "<i8")


class ReadPoints:
    """Hands out the latest commit, and keeps it readable until it is given back."""

    def __init__(self, workspace: Path) -> None:
        self._timeline = Timeline(workspace)
        self._lease = leases.Lease(workspace)
        self._pinned: Counter[int] = Counter()
        self._last = 0
        self._lock = threading.Lock()

    def pin(self) -> int:
        with self._lock:
            if not self._pinned:
                self._lease.hold(self._last)
            self._last = self._timeline.latest()
            self._pinned[self._last] += 1
            return self._last

    def release(self, commit: int) -> None:
        with self._lock:
            self._pinned[commit] -= 1
            if not self._pinned[commit]:
                del self._pinned[commit]
                self._lease.hold(min(self._pinned, default=leases.NOTHING))

    @contextlib.contextmanager
    def pinned(self) -> Iterator[int]:
        commit = self.pin()
        try:
            yield commit
        finally:
            self.release(commit)

    def close(self) -> None:
        self._lease.close()
        self._timeline.close()
