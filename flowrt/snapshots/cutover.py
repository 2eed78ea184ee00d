"""Bring a rebuilt workspace level with the live one, and let it take over."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from flowrt.document import Document
from flowrt.errors import RunError, UsageError
from flowrt.runtime.index_run import Report
from flowrt.runtime.writes import Write
from flowrt.snapshots import origin
from flowrt.snapshots.capture import Capture
from flowrt.snapshots.media import Files
from flowrt.snapshots.rebuilding import Rebuild, carry_books, document_store, writes_of
from flowrt.spec.model import FlowSpec
from flowrt.store.database import sync
from flowrt.store.manifest import Manifest
from flowrt.store.succession import SUCCESSOR_FILE, refuse_if_replaced
from flowrt.store.workspace import WriteLock


def catch_up(live: Path, new: Path, load_flow: Callable[[], FlowSpec], report: Report) -> None:
    """Apply the writes and deletes that `new` has not seen. The live writer may go on."""
    with Capture(live) as source:
        with contextlib.closing(WriteLock(new)):
            if not origin.list_pending(new, source):
                return
        store, books = document_store(source.manifest, live), source.books
        with Rebuild(load_flow(), new, source.manifest) as flow:
            seconds = report.seconds
            flow.write(_changes(source, store, flow.reused), report=report)
            report.seconds += seconds
            failures = books.execute(f"SELECT * FROM failures WHERE {origin.IS_PENDING}")
            carry_books(new, failures, books.execute("SELECT * FROM inputs"))
            origin.note_caught_up(source)


def _changes(source: Capture, store: str, reused: list[str]) -> Iterator[Write]:
    for piece in Files().added_to(source.slices([store, *reused], origin.IS_PENDING)):
        yield from writes_of(piece, store, reused)
    gone = """
        SELECT collection, id FROM pending LEFT JOIN documents USING (collection, id)
        WHERE NOT ifnull(version, 0)
    """
    for collection, id in source.books.execute(gone):
        yield Write(Document(id=id, collection=collection), "delete")


def cut_over(
    live: Path, new: Path, load_flow: Callable[[], FlowSpec], report: Report, allow_failed: bool
) -> None:
    if Manifest.read(live).stores and not Manifest.read(new).stores:
        raise UsageError(f"{new} has no indexer to search. To only catch up, pass --no-switch.")
    catch_up(live, new, load_flow, report)
    # Writers are shut out only for what came in meanwhile.
    with contextlib.closing(WriteLock(live)):
        refuse_if_replaced(live)
        catch_up(live, new, load_flow, report)
        with contextlib.closing(WriteLock(new)), Capture(new) as successor:
            if not allow_failed and (lost := _count_lost(live, successor)):
                raise RunError(
                    f"nothing was switched: {lost:,} of the live documents failed in {new}. See "
                    f"`flowrt failed -w {new}` and `flowrt retry -w {new}`, or pass --allow-failed."
                )
            origin.note_equal(live, successor)
            _hand_over(live, new)


def _count_lost(live: Path, new: Capture) -> int:
    """The documents whose live version `new` lacks, because its flow failed on them."""
    lost = 0
    with Capture(live) as old:
        for failure in new.ledger.failures():
            key = failure.collection, failure.id
            entry = old.ledger.entries([key]).get(key)
            is_inherited = old.failure(key) and new.ledger.entries([key])
            lost += bool(entry and entry.version and not is_inherited) or (
                failure.action == "delete" and not old.failure(key)
            )
    return lost


def _hand_over(live: Path, new: Path) -> None:
    """In this order, so that the two never point at each other."""
    (new / SUCCESSOR_FILE).unlink(missing_ok=True)
    sync(new)
    draft = live / f"{SUCCESSOR_FILE}.new"
    draft.write_bytes(os.fsencode(os.path.relpath(new.resolve(), live.resolve())) + b"\n")
    sync(draft)
    draft.replace(live / SUCCESSOR_FILE)
    sync(live)
