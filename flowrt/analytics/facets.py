"""Facets: for some tags, the commonest values among a search's matches. They need no engine."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from flowrt import filters
from flowrt.analytics.coded import marked, unmarked
from flowrt.analytics.fields import Field, Measure
from flowrt.analytics.limits import MAX_FACET_SIZE, MAX_FACETS
from flowrt.analytics.shards import Shards
from flowrt.analytics.summary import Order, Summary
from flowrt.analytics.wire import Ask
from flowrt.document import Document
from flowrt.errors import UsageError
from flowrt.query import FUSION_DEPTH, MAX_NAME, Query

Facets = dict[str, list[dict[str, Any]]]


def check(tags: Sequence[str], size: int) -> None:
    names = isinstance(tags, list | tuple) and len(tags) <= MAX_FACETS
    if not names or not all(isinstance(tag, str) and 0 < len(tag) <= MAX_NAME for tag in tags):
        raise UsageError(f"`facets` must be a list of at most {MAX_FACETS} names of tags")
    if type(size) is not int or not 1 <= size <= MAX_FACET_SIZE:
        raise UsageError(f"`facet_size` must be a whole number from 1 to {MAX_FACET_SIZE}")


def best_of(doc: Document, query: Query) -> Query | None:
    """By meaning every document matches, so only the matches of this search count, if any."""
    by_words = query.retrieval == "keyword" and doc.has_text and query.min_score is None
    if by_words or query.lists(doc):
        return None
    return dataclasses.replace(query, top_k=FUSION_DEPTH, offset=0, sort=None, fields=None)


def among(matches: Sequence[Document], tags: Sequence[str], size: int) -> Facets:
    values = [filters.flatten(match.tags) for match in matches]

    def commonest(tag: str) -> list[dict[str, Any]]:
        counts = Counter(text for each in values for text in set(map(marked, each.get(tag, ()))))
        return _listed(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:size])

    return {tag: commonest(tag) for tag in tags}


def among_all(
    shards: Shards, doc: Document, query: Query, commit: int, tags: Sequence[str], size: int
) -> Facets:
    """For a keyword search or a listing, whose matches the shards can tell by themselves."""
    count, selection = Measure("count"), [each for each in (query.filter, query.scope) if each]
    order = [Order([count.name], descending=True)]
    summary = Summary("", ["value"], [count], [["value"], [count.name]], order, limit=size)
    ask = Ask(commit, selection, query.collection, doc.text if doc.has_text else None)

    def commonest(tag: str) -> list[dict[str, Any]]:
        of_tag = ask._replace(fields=[Field("value", "marked", tag, is_list=True)])
        columns = summary.computed(
            lambda keys, measures, _: shards.pages(
                of_tag._replace(columns=keys, measures=measures)
            ),
            pa.schema({"value": pa.string()}),
        )
        return _listed(zip(*(each.to_pylist() for each in columns)))

    return {tag: commonest(tag) for tag in tags}


def _listed(counts: Iterable[tuple[str, int]]) -> list[dict[str, Any]]:
    return [{"value": unmarked(text), "count": count} for text, count in counts]
