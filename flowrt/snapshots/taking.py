"""Write a snapshot of a workspace."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from flowrt.runtime.streams import in_requests
from flowrt.snapshots import tables
from flowrt.snapshots.archive import Contents, Draft
from flowrt.snapshots.background import Background
from flowrt.snapshots.capture import Capture
from flowrt.snapshots.media import Files
from flowrt.snapshots.slices import SLICE_BYTES, SLICE_ROWS, by_column
from flowrt.store.building import without_cycle_collection
from flowrt.store.workspace import shard_folders

log = logging.getLogger("flowrt")

Row = tuple[Any, ...]


def take_snapshot(workspace: Path, destination: str) -> dict[str, Any]:
    """Returns what it holds."""
    files = Files()
    with Capture(workspace) as live, without_cycle_collection():
        draft = Draft(destination)
        _warn_of_other_data(live)
        contents = Contents(source=live.stamp, workspace=live.manifest)
        names = tables.table_names(live.manifest.stores)
        with Background() as writing:
            for piece in files.added_to(live.slices(list(names))):
                writing.start(partial(draft.add, tables.tables_of(piece, names)))
        for name, schema in tables.BOOKS.items():
            for rows in _groups(live.books.execute(f"SELECT * FROM {name}")):
                draft.add({name: tables.table_of(by_column(rows, schema.names), schema)})
        sql = "SELECT count(*), coalesce(max(version), 0) FROM documents WHERE version > 0"
        contents.documents, contents.last_version = live.books.execute(sql).fetchone()
        draft.finish(contents)

    def rows_in(*tables: str | None) -> int:
        return sum(part.rows for name in tables if name for part in contents.tables[name])

    return {
        "snapshot": draft.name,
        "documents": contents.documents,
        "chunks": rows_in(*(chunks for _, chunks in names.values())),
        "failed": rows_in("failures"),
        "bytes": sum(part.bytes for parts in contents.tables.values() for part in parts),
        "missing_files": files.problems["missing"],
        "changed_files": files.problems["changed"],
    }


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """At least one, so that even an empty table shows its columns."""

    def weigh(row: Row) -> int:
        return sum(len(cell) for cell in row if isinstance(cell, str | bytes))

    groups = in_requests(rows, SLICE_ROWS, lambda: SLICE_BYTES, weigh)
    yield next(groups, ([], 0))[0]
    yield from (group for group, _ in groups)


def _warn_of_other_data(live: Capture) -> None:
    stores = live.manifest.stores.items()
    ours = {
        folder for name, store in stores for folder in shard_folders(live.workspace, name, store)
    }
    for folder in sorted(set(live.workspace.glob("*-[0-9]*/")) - ours):
        if any(folder.iterdir()):
            log.warning("warning: %s is left out: it belongs to no built-in indexer", folder)
