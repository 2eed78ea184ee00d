"""Facets: for some tags, the commonest values among a search's matches. They need no engine."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from flowrt.analytics import wire
from flowrt.analytics.coded import unmarked
from flowrt.analytics.fields import Field, Measure
from flowrt.analytics.limits import MAX_FACET_SIZE, MAX_FACETS
from flowrt.analytics.shards import Shards
from flowrt.analytics.wire import Ask
from flowrt.document import Document
from flowrt.errors import UsageError
from flowrt.query import FUSION_DEPTH, MAX_NAME, Query

_COUNT = Measure("count")
_SCHEMA = pa.schema({"value": pa.string(), _COUNT.name: pa.int64()})
# Pages are merged whenever this many rows have gathered, or twice as many as there are values.
_MERGE_ROWS = 1 << 18

# Gives a query's matches as of a commit that the caller has pinned.
Searcher = Callable[[Document, Query, int], list[Document]]
Facets = dict[str, list[dict[str, Any]]]


def _check(tags: Sequence[str], size: int) -> None:
    names = isinstance(tags, list | tuple) and len(tags) <= MAX_FACETS
    if not names or not all(isinstance(tag, str) and 0 < len(tag) <= MAX_NAME for tag in tags):
        raise UsageError(f"`facets` must be a list of at most {MAX_FACETS} names of tags")
    if type(size) is not int or not 1 <= size <= MAX_FACET_SIZE:
        raise UsageError(f"`facet_size` must be a whole number from 1 to {MAX_FACET_SIZE}")


def count_facets(
    shards: Shards,
    search: Searcher,
    doc: Document,
    query: Query,
    commit: int,
    tags: Sequence[str],
    size: int,
) -> Facets:
    """By meaning every document matches, so such a search counts only its best ones."""
    _check(tags, size)
    filters = [each for each in (query.filter, query.scope) if each]
    ask = Ask(commit, filters, query.collection)
    if query.retrieval == "keyword" and doc.has_text and query.min_score is None:
        ask = ask._replace(words=doc.text)
    elif not query.lists(doc):
        best = dataclasses.replace(query, top_k=FUSION_DEPTH, offset=0, sort=None, fields=[])
        matches = search(doc, best, commit)
        ask = ask._replace(hits=[(each.version, each.score) for each in matches])
    return {tag: _commonest(shards, ask, tag, size) for tag in tags}


def _commonest(shards: Shards, ask: Ask, tag: str, size: int) -> list[dict[str, Any]]:
    field = Field("value", "marked", tag, is_list=True)
    ask = ask._replace(fields=[field], columns=[field.name], measures=[_COUNT], by_element=True)
    counts, limit = _SCHEMA.empty_table(), _MERGE_ROWS
    for page in filter(None, shards.pages(ask)):
        counts = pa.concat_tables([counts, pa.table(wire.unpack_batch(page, _SCHEMA))])
        if len(counts) > limit:
            counts = _merged(counts)
            limit = max(limit, 2 * len(counts))
    order = [(_COUNT.name, "descending"), (field.name, "ascending")]
    values, numbers = _merged(counts).sort_by(order)[:size].to_pydict().values()
    return [{"value": unmarked(value), "count": count} for value, count in zip(values, numbers)]


def _merged(counts: pa.Table) -> pa.Table:
    sums = counts.group_by("value", use_threads=False).aggregate([(_COUNT.name, "sum")])
    return sums.rename_columns(_SCHEMA.names)
