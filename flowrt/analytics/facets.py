"""Facets: for some tags, the commonest values among a search's matches. They need no engine."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from flowrt.analytics.coded import unmarked
from flowrt.analytics.fields import Field, Measure
from flowrt.analytics.limits import MAX_FACET_SIZE, MAX_FACETS
from flowrt.analytics.shards import Shards
from flowrt.analytics.summary import Order, Summary
from flowrt.analytics.wire import Ask
from flowrt.document import Document
from flowrt.errors import UsageError
from flowrt.query import FUSION_DEPTH, MAX_NAME, Query

_COUNT = Measure("count")
_VALUE = "value"
_TABLE = pa.schema({_VALUE: pa.string()})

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
    field = Field(_VALUE, "marked", tag, is_list=True)
    ask = ask._replace(fields=[field], columns=[field.name], measures=[_COUNT], by_element=True)
    order = [Order([_COUNT.name], descending=True)]
    summary = Summary("", [_VALUE], [_COUNT], [[_VALUE], [_COUNT.name]], order, limit=size)
    values, counts = (each.to_pylist() for each in summary.finish(shards.pages(ask), _TABLE))
    return [{"value": unmarked(value), "count": count} for value, count in zip(values, counts)]
