"""The tables that a query may name. The engine sees no file and no shard, only their rows."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from flowrt.analytics import wire
from flowrt.analytics.fields import Measure
from flowrt.analytics.shards import Shards
from flowrt.analytics.wire import Ask
from flowrt.errors import PermanentError, UsageError

_SUFFIXES = ".parquet", ".csv", ".tsv"
_FILE_ROWS = 16_384


# Raises if the query has to stop.
Alive = Callable[[], None]


class ShardTable:
    """`kind` is a key of BUILT_IN, and `ask` selects the documents."""

    def __init__(self, shards: Shards, kind: str, ask: Ask, alive: Alive) -> None:
        self._shards, self._ask, self._alive = shards, ask._replace(chunks=kind == "chunks"), alive
        self._fields, self.schema = shards.columns(kind, ask)
        # Whether it takes measures.
        self.aggregates = kind == "documents"

    def scan(
        self,
        columns: Sequence[str],
        measures: Sequence[Measure],
        where: bytes | None,
        in_order: bool = False,
    ) -> Iterator[bytes]:
        """Packed batches of the columns, then the measures, of the rows that meet a condition."""
        tested = self._columns_in(where) if where else []
        needed = {*columns, *tested, *(each.column for each in measures)}
        fields = [field for field in self._fields if field.name in needed]
        ask = self._ask._replace(fields=fields, columns=columns, measures=measures)
        for page in self._shards.pages(ask._replace(where=where, where_columns=tested), in_order):
            self._alive()
            if page:
                yield page

    def _columns_in(self, where: bytes) -> list[str]:
        """Arrow does not say, so a name that is printed in it counts unless it binds without."""
        condition = wire.unpack_condition(where)
        text = str(condition)
        found = {each.name: pa.nulls(0, each.type) for each in self.schema if each.name in text}
        for name in list(found):
            rest = {other: empty for other, empty in found.items() if other != name}
            if rest and _binds(condition, rest):
                found = rest
        return list(found) or [self.schema[0].name]


def _binds(condition: object, columns: dict[str, pa.Array]) -> bool:
    try:
        wire.passing(condition, columns)
    except pa.ArrowInvalid:
        return False
    return True


class FileTable:
    """Parquet or CSV: one file, or all that a folder or a glob holds."""

    aggregates = False

    def __init__(self, name: str, paths: list[str], alive: Alive) -> None:
        from pyarrow import dataset

        self._name, kind = name, _suffix(paths[0])[1:]
        try:
            if kind == "parquet":
                parts = dataset.dataset(paths).get_fragments()
                schemas = [part.physical_schema for part in parts]
                schema = pa.unify_schemas(schemas, promote_options="permissive")
                self._dataset = dataset.dataset(paths, wire.plain(schema))
            else:
                from flowrt.analytics.csv_table import csv_table

                self._dataset = dataset.dataset(csv_table(paths, kind, alive))
        except (pa.ArrowException, OSError, EOFError, UnicodeError, PermanentError) as error:
            raise self._unreadable(error) from None
        self.schema = self._dataset.schema

    def scan(
        self,
        columns: Sequence[str],
        measures: Sequence[Measure],
        where: bytes | None,
        in_order: bool = False,
    ) -> Iterator[bytes]:
        try:
            batches = self._dataset.to_batches(
                columns=list(columns),
                filter=wire.unpack_condition(where) if where else None,
                batch_size=_FILE_ROWS,
                batch_readahead=0,
                fragment_readahead=0,
                use_threads=False,
            )
            yield from (wire.pack_batch(batch) for batch in batches if len(batch))
        except (pa.ArrowException, OSError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> UsageError:
        return UsageError(f"the table `{self._name}` cannot be read: {str(error)[:500]}")


def _suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def files_at(path: str) -> list[str]:
    if os.path.isfile(path):
        found = [path]
    else:
        pattern = f"{glob.escape(path)}/**/*" if os.path.isdir(path) else path
        found = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    found = [each for each in found if _suffix(each) in _SUFFIXES]
    if len(set(map(_suffix, found))) != 1:
        raise UsageError(
            f"{path} is no table. Name a workspace, a snapshot, or files of one kind: "
            ".parquet, .csv or .tsv."
        )
    return found
