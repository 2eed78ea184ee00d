"""The process in which an engine runs. It asks its parent for every table and every row.

Its messages: `table`, `search`, `scan` and `next` are answered; `schema` and `rows` carry the
result, or `summary` the way to it; and `end` closes a query, with an error or None.
"""

import importlib
import os
import shutil
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flowrt import codec
from flowrt.analytics import wire
from flowrt.analytics.engine import Answer, Engine, LazyTable
from flowrt.analytics.fields import Measure


class _Query:
    """An engine calls this from any thread, and may go on after the query has ended."""

    def __init__(self, parent: Connection, takes_summary: bool) -> None:
        self.takes_summary, self.in_order = takes_summary, False
        self._parent: Connection | None = parent
        self._lock = threading.RLock()
        self._tables: dict[bytes, LazyTable | None] = {}

    def tell(self, *message: object) -> None:
        with self._lock:
            if self._parent is None:
                raise RuntimeError("the query has ended")
            self._parent.send_bytes(codec.dumps(message))

    def _ask(self, *message: object) -> Any:
        with self._lock:
            self.tell(*message)
            assert self._parent
            return codec.loads(self._parent.recv_bytes())

    def report(self, answer: Answer) -> None:
        if isinstance(answer, tuple):
            self.tell("summary", answer[0], wire.pack_schema(wire.plain(answer[1])))
            return
        schema = wire.plain(answer.schema)
        self.tell("schema", wire.pack_schema(schema))
        for batch in filter(len, answer):
            if batch.schema.types != schema.types:
                batch = batch.rename_columns(schema.names).cast(schema)
            self.tell("rows", wire.pack_batch(batch))

    def end(self, error: str | None) -> None:
        with self._lock:
            self.tell("end", error)
            self._parent = None

    def named(self, name: str) -> LazyTable | None:
        return self._table("table", name)

    def search(self, arguments: Sequence[object]) -> LazyTable:
        table = self._table("search", [a if type(a) in (str, int) else None for a in arguments])
        assert table is not None
        return table

    def _table(self, *message: object) -> LazyTable | None:
        if (key := codec.dumps(message)) not in self._tables:
            self._tables[key] = None
            if found := self._ask(*message):
                name, schema, aggregates = found
                rows = partial(self._rows, name)
                self._tables[key] = LazyTable(wire.unpack_schema(schema), rows, aggregates)
        return self._tables[key]

    def _rows(
        self, table: object, schema: pa.Schema, measures: list[Measure], where: pc.Expression | None
    ) -> Iterator[pa.RecordBatch]:
        columns = schema.names[: len(schema) - len(measures)]
        condition = None if where is None else wire.pack_condition(where)
        scan, data = self._ask("scan", table, columns, measures, condition, self.in_order)
        while data is not None:
            yield wire.unpack_batch(data, schema)
            data = self._ask("next", scan)


def _serve(engine: Engine, parent: Connection) -> None:
    while True:
        text, takes_summary = codec.loads(parent.recv_bytes())
        query = _Query(parent, takes_summary)
        try:
            with engine.run(text.decode(), query) as answer:
                query.report(answer)
        # A panic in Rust is no Exception.
        except BaseException as error:
            query.end(str(error) or type(error).__name__)
        else:
            query.end(None)


def _end_with_parent(spill: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(spill, ignore_errors=True)
    os._exit(0)


def main(descriptor: str, engine: str, memory: str, folder: str, threads: str) -> None:
    watcher = threading.Thread(target=_end_with_parent, args=[Path(folder)])
    watcher.start()
    module, _, name = engine.partition(":")
    cls = getattr(importlib.import_module(module), name)
    try:
        _serve(cls(int(memory), Path(folder), int(threads)), Connection(int(descriptor)))
    except (EOFError, ConnectionError):
        watcher.join()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
