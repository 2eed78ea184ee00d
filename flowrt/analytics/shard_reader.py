"""A shard's side of SQL and facets: it answers each Ask with one bounded page."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import xxhash

from flowrt import codec, filters
from flowrt.analytics import groups, wire
from flowrt.analytics.coded import Coded, census_of, coded, joined
from flowrt.analytics.fields import CHUNK_NUMBER, KEY, OF_CHUNK, OF_HIT, Census, Field, combined
from flowrt.analytics.kept import Kept
from flowrt.analytics.wire import Ask
from flowrt.store import keyword
from flowrt.store.arrays import ranges
from flowrt.store.manifest import Manifest
from flowrt.store.segment import Segment
from flowrt.store.shard import Shard, chunk_range
from flowrt.store.terms import Analyzer
from flowrt.store.timeline import Mask, Numbers
from flowrt.store.view import Slice, View, narrowed
from flowrt.store.workspace import shard_folders

# A page of rows ends once it has this much text.
PAGE_BYTES = 2 << 20
# A page of groups covers about this many documents, and fewer if their tags are long.
BLOCK_SIZE = 1 << 20
# For the columns that are grouped.
CACHE_BYTES = 96 << 20
_CACHED_CENSUS_TAGS, _CACHED_BLOCK_BYTES = 1 << 17, 16 << 20
# Documents whose text is asked for at once.
_AT_ONCE = 256

_CHUNK_CELLS = dict(zip(OF_CHUNK, ("id", "text", "tags")))
_JSON = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


def open_shards(
    workspace: Path, manifest: Manifest, store: str | None, stack: contextlib.ExitStack
) -> list[Shard]:
    folders = shard_folders(workspace, store, manifest.stores[store]) if store else []
    return [stack.enter_context(contextlib.closing(Shard(each))) for each in folders]


class _Block(NamedTuple):
    """The first segments of a view, which make one page of groups, and their live documents."""

    name: tuple[tuple[int, int, int], ...]
    live: Mask


class ShardReader:
    """Tags come from the segments of `view_at`, and a document's text from `documents`."""

    def __init__(
        self,
        shard: Shard,
        view_at: Callable[[int], View],
        documents: Sequence[Shard],
        analyzer: Analyzer | None = None,
    ) -> None:
        self._shard, self._view_at, self._documents = shard, view_at, documents
        self._analyzer = analyzer
        self._columns: Kept[Coded] = Kept(CACHE_BYTES, lambda column: column.nbytes)
        self._blocks: Kept[_Block] = Kept(_CACHED_BLOCK_BYTES, lambda b: len(b.live) + 4096)
        self._censuses: Kept[Census] = Kept(_CACHED_CENSUS_TAGS, lambda census: len(census) + 4)

    def answer(self, ask: Ask) -> tuple[Any, int | None]:
        """The census or a packed batch, and where the next page starts if there is one."""
        view = [part for part in self._view_at(ask.commit) if part.segment.last > ask.after]
        if ask.census:
            return combined(self._census(Slice(p.segment, self._mask(ask, p))) for p in view), None
        if not view:
            return b"", None
        page = self._groups(ask, view) if _is_groupable(ask) else None
        batch, reached = page or self._rows(ask, view[0])
        more = reached < view[-1].segment.last
        return wire.pack_batch(batch) if len(batch) else b"", reached if more else None

    def _census(self, part: Slice) -> Census:
        key = _name(part.segment), xxhash.xxh3_128_digest(part.mask.data)
        return self._censuses.get_or_make(key, lambda: census_of(part))

    def _mask(self, ask: Ask, part: Slice) -> Mask:
        """The documents that the index selects."""
        segment = part.segment
        view = narrowed([part], list(map(filters.parse, ask.filters)), ask.collection)
        mask = view[0].mask if view else np.zeros(len(part.mask), np.bool_)
        if ask.words is not None:
            mask = np.zeros(len(part.mask), np.bool_)
            clauses = self._analyzer.clauses(ask.words) if self._analyzer else []
            # Which documents match does not depend on the statistics of other shards.
            for hits in keyword.matching(view, clauses, keyword.statistics(view, clauses)):
                mask[hits.documents] = True
        if ask.hits is not None:
            mask = mask & np.isin(segment.versions, [version for version, _ in ask.hits])
        return mask & (segment.positions > ask.after) if segment.first <= ask.after else mask

    def _block(self, ask: Ask, view: View) -> _Block:
        """It is empty if the keys of even one segment would not fit a page."""
        keys = [each for each in ask.fields if each.name in ask.columns and not each.is_list]
        if _text_bytes(view[0].segment, keys) > 2 * PAGE_BYTES:
            return _Block((), np.zeros(0, np.bool_))
        sizes = accumulate(len(p.mask) + _text_bytes(p.segment, ask.fields) // 4 for p in view)
        parts = view[: max(1, len(list(takewhile(lambda size: size < BLOCK_SIZE, sizes))))]
        masks = [self._mask(Ask(ask.commit, after=ask.after), part) for part in parts]
        return _Block(_name(*(part.segment for part in parts)), np.concatenate(masks))

    def _groups(self, ask: Ask, view: View) -> tuple[pa.RecordBatch, int] | None:
        key = (
            ask.commit,
            ask.after,
            _name(*(part.segment for part in view)),
            *ask.fields,
            *ask.columns,
        )
        name, mask = self._blocks.get_or_make(key, lambda: self._block(ask, view))
        if not (segments := [part.segment for part in view[: len(name)]]):
            return None
        columns = {
            field.name: self._columns.get_or_make((field, name), partial(joined, segments, field))
            for field in ask.fields
        }
        if not groups.can_group(columns, ask.columns, ask.measures):
            return None
        if ask.filters or (ask.collection, ask.words, ask.hits) != (None, None, None):
            mask = np.concatenate([self._mask(ask, part) for part in view[: len(name)]])
        if ask.where:
            mask = mask & _meeting(ask, columns, len(mask))
        found = groups.grouped(columns, ask.columns, ask.measures, mask)
        return pa.record_batch(found), segments[-1].last

    def _rows(self, ask: Ask, part: Slice) -> tuple[pa.RecordBatch, int]:
        segment, mask = part.segment, self._mask(ask, part)
        if not mask.any():
            return wire.batch_of({}, 0), segment.last
        columns = {f.name: coded(segment, f) for f in ask.fields if _is_coded(f)}
        filters_early = columns.keys() >= set(ask.where_columns)
        if ask.where and filters_early:
            mask = mask & _meeting(ask, columns, len(mask))
        selected = np.flatnonzero(mask)
        documents, arrays = self._stored(ask, segment, _first_page(ask, segment, selected, columns))
        is_cut = len(documents) < len(selected)
        reached = int(segment.positions[documents[-1]]) if is_cut else segment.last
        if ask.chunks:
            counts = np.diff(segment.chunk_starts)[documents]
            documents = np.repeat(documents, counts)
            if CHUNK_NUMBER in ask.fields:
                arrays[CHUNK_NUMBER.name] = pa.array(ranges(np.zeros_like(counts), counts))
        elif ask.hits is not None:
            places = {version: (n, score) for n, (version, score) in enumerate(ask.hits, 1)}
            hits = [places[version] for version in segment.versions[documents].tolist()]
            for at, field in enumerate(OF_HIT):
                arrays[field.name] = pa.array([hit[at] for hit in hits], field.value_type)
        arrays |= {name: column.values_of(documents) for name, column in columns.items()}
        wanted = {name: arrays[name] for name in ask.columns}
        wanted |= {m.name: groups.ungrouped(m, arrays, len(documents)) for m in ask.measures}
        batch = wire.batch_of(wanted, len(documents))
        if ask.where and not filters_early:
            given = {name: arrays[name] for name in ask.where_columns}
            passed = wire.passing(wire.unpack_condition(ask.where), given)
            batch = batch.filter(passed) if wanted else batch.slice(0, int(passed.sum()))
        return batch, reached

    def _stored(
        self, ask: Ask, segment: Segment, documents: Numbers
    ) -> tuple[Numbers, dict[str, pa.Array]]:
        """As many of the documents as fit a page, and those of their columns that SQLite holds."""
        fields = [f for f in ask.fields if not _is_coded(f) and f not in (CHUNK_NUMBER, *OF_HIT)]
        if not fields:
            return documents, {}
        if ask.chunks:
            taken, rows = self._chunk_rows(fields, segment.positions[documents])
        else:
            rows = self._document_rows(fields, segment.versions[documents])
            taken = len(rows)
        arrays = {
            field.name: pa.array([_cell(row[at]) for row in rows], pa.string())
            for at, field in enumerate(fields)
        }
        return documents[:taken], arrays

    def _chunk_rows(self, fields: list[Field], positions: Numbers) -> tuple[int, list[Any]]:
        """How many documents fit a page, and their chunks."""
        cells = ", ".join(map(_CHUNK_CELLS.__getitem__, fields))
        sql = f"SELECT {cells} FROM chunks WHERE rowid BETWEEN ? AND ?"
        rows: list[Any] = []
        taken = size = 0
        with self._shard.db.transaction(write=False):
            while taken < len(positions) and size < PAGE_BYTES:
                position = int(positions[taken])
                rows += (found := self._shard.db.rows(sql, *chunk_range(position, position)))
                size += sum([len(cell) for row in found for cell in row if cell])
                taken += 1
        return taken, rows

    def _document_rows(self, fields: list[Field], versions: Numbers) -> list[Any]:
        """A row for each document that fits a page. Lengths come first, as a text may be huge."""
        cells = ", ".join(f"nullif({field.name}, '')" for field in fields)
        length = " + ".join(f"ifnull(length(CAST({field.name} AS BLOB)), 0)" for field in fields)
        rows: list[Any] = []
        size = 0
        while len(rows) < len(versions) and size < PAGE_BYTES:
            wanted = versions[len(rows) : len(rows) + _AT_ONCE].tolist()
            lengths = self._by_version(length, wanted)
            ends = size + np.cumsum([lengths.get(version, [0])[0] for version in wanted])
            wanted = wanted[: ends.searchsorted(PAGE_BYTES) + 1]
            found, size = self._by_version(cells, wanted), ends[len(wanted) - 1]
            rows += [found.get(version) or [None] * len(fields) for version in wanted]
        return rows

    def _by_version(self, cells: str, versions: list[int]) -> dict[int, Any]:
        sql = f"SELECT version, {cells} FROM records WHERE version IN ({{}})"
        return {
            row[0]: row[1:] for each in self._documents for row in each.db.rows_in(sql, versions)
        }


def _name(*segments: Segment) -> tuple[tuple[int, int, int], ...]:
    """Positions are never used twice, and records only leave, so this tells their content."""
    return tuple([(each.first, each.last, len(each.versions)) for each in segments])


def _text_bytes(segment: Segment, fields: Sequence[Field]) -> int:
    """Of the fields' distinct values."""
    columns = (segment.columns.get(field.tag) for field in fields if field.tag is not None)
    texts = [each.strings for each in columns if each] + [segment.keys] * any(
        f in KEY for f in fields
    )
    spans = (each.buffers[1] for each in texts)
    return sum(each[-1] - each[0] for each in spans)


def _is_coded(field: Field) -> bool:
    return field.tag is not None or field in KEY


def _is_groupable(ask: Ask) -> bool:
    # A facet counts each element of a list, where SQL would group by the whole list.
    plain = all(_is_coded(f) and (f.type == "marked" or not f.is_list) for f in ask.fields)
    return bool(ask.measures) and plain and not ask.chunks


def _first_page(
    ask: Ask, segment: Segment, documents: Numbers, columns: dict[str, Coded]
) -> Numbers:
    """A long value that many rows share is small in a dictionary, and large once it is decoded."""
    sizes = np.full(len(documents), 8 * (len(columns) + 1))
    for column in columns.values():
        sizes += column.bytes_of(documents)
    if ask.chunks:
        sizes *= np.diff(segment.chunk_starts)[documents]
    return documents[: sizes.cumsum().searchsorted(PAGE_BYTES) + 1]


def _meeting(ask: Ask, columns: dict[str, Coded], count: int) -> Mask:
    assert ask.where
    condition = wire.unpack_condition(ask.where)
    name, *others = ask.where_columns
    if not others and (column := columns[name]).starts is None:
        return column.having(wire.passing(condition, {name: column.dictionary}))
    documents = np.arange(count)
    return wire.passing(condition, {n: columns[n].values_of(documents) for n in ask.where_columns})


def _cell(value: str | bytes | None) -> str | bytes | None:
    if isinstance(value, bytes):
        return orjson.dumps(codec.loads(value), default=bytes.hex, option=_JSON)
    return value
