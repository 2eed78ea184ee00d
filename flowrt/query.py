"""The options of a search. They travel in each query document's `parameters`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import orjson

from flowrt.document import Document
from flowrt.errors import UsageError, suggest
from flowrt.filters import Node, check_filter, parse

Retrieval = Literal["hybrid", "dense", "keyword"]

MAX_DEPTH = 10_000
# Fusion always looks this deep, whatever page is asked for, so that pages never overlap.
FUSION_DEPTH = 100
# What pods note in a query's parameters. How many matches a list is cut to:
DEPTH = "depth"
# How many of the best matches have been left out already:
SKIPPED = "page:skipped"
# That both retrievers ran, whether or not each found anything:
FUSES = "fuses"
MAX_FIELDS = 1000
MAX_NAME = 1000

# What `fields` may name, besides single tags as `tags.NAME`. A match always has its key and score.
MATCH_FIELDS = ("id", "collection", "score", "text", "uri", "mimeType", "tags", "chunks")


@dataclasses.dataclass(frozen=True)
class Query:
    """`sort` is a tag's name, with `-` before it for descending order.

    `scope` is a second filter, which also binds the stored document that a query names.
    """

    top_k: int = 10
    offset: int = 0
    retrieval: Retrieval = "hybrid"
    filter: dict[str, Any] | None = None
    collection: str | None = None
    fields: Sequence[str] | None = None
    sort: str | None = None
    min_score: float | None = None
    scope: dict[str, Any] | None = None

    @classmethod
    def of(cls, doc: Document) -> "Query":
        """The options that a query document carries."""
        return cls(**{name: doc.parameters[name] for name in _OPTIONS & doc.parameters.keys()})

    @classmethod
    def checked(cls, **options: Any) -> "Query":
        """Options as a user gives them, refused by name if one is wrong."""
        for name in options.keys() - _OPTIONS:
            raise UsageError(f"unknown search option `{name}`. {suggest(name, _OPTIONS)}")
        query = cls(**options)
        for name, least in (("top_k", 1), ("offset", 0)):
            value = getattr(query, name)
            if type(value) is not int or value < least:
                raise UsageError(f"`{name}` must be a whole number of {least} or more")
        if query.end > MAX_DEPTH:
            raise UsageError(f"`offset` plus `top_k` must be at most {MAX_DEPTH}")
        if query.retrieval not in get_args(Retrieval):
            hint = suggest(str(query.retrieval), get_args(Retrieval))
            raise UsageError(f"unknown `retrieval` {query.retrieval!r}. {hint}")
        for name in ("filter", "scope"):
            if (value := getattr(query, name)) is not None:
                check_filter(value, name)
        if query.collection is not None and not _is_name(query.collection):
            raise UsageError("`collection` must be the name of a collection")
        if query.sort is not None and (not _is_name(query.sort) or query.sort == "-"):
            raise UsageError("`sort` must be a tag's name, such as `year`, or `-year` to descend")
        if query.min_score is not None and not _is_number(query.min_score):
            raise UsageError("`min_score` must be a finite number")
        if query.fields is not None:
            _check_fields(query.fields)
        return query

    @property
    def end(self) -> int:
        """How many matches a pod must keep for the requested page to be whole."""
        return self.offset + self.top_k

    @property
    def filters(self) -> list[Node]:
        return [parse(each) for each in (self.filter, self.scope) if each]

    @property
    def weight(self) -> int:
        """The bytes, as JSON, of the long options. Each query carries and parses its own copy."""
        options = [each for each in (self.filter, self.scope, self.fields) if each]
        return sum(len(orjson.dumps(each, default=str)) for each in options)

    def lists(self, doc: Document) -> bool:
        """Whether this search has nothing to match, and so lists what its options select."""
        selects = self.filter is not None or self.sort or self.collection
        return bool(selects) and not doc.id and _is_blank(doc)

    def sorts_all(self, doc: Document) -> bool:
        """Whether `sort` orders all matches. By meaning all documents match, so only the best."""
        return bool(self.sort) and (self.retrieval == "keyword" or self.lists(doc))


def names_stored_document(doc: Document) -> bool:
    return bool(doc.id) and _is_blank(doc)


def _is_blank(doc: Document) -> bool:
    return not (doc.has_text or doc.chunks) and doc.embedding is None and doc.blob is None


_OPTIONS = {field.name for field in dataclasses.fields(Query)}


def _is_name(value: object) -> bool:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME:
        return False
    return value.encode(errors="replace").decode() == value


def _is_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is int and abs(value) < 1 << 63


def _check_fields(names: object) -> None:
    if not isinstance(names, list | tuple) or len(names) > MAX_FIELDS:
        raise UsageError(f"`fields` must be a list of at most {MAX_FIELDS} names")
    for name in names:
        if not _is_name(name):
            raise UsageError("`fields` must hold names, such as `text` or `tags.title`")
        if name not in MATCH_FIELDS and not (name.startswith("tags.") and name != "tags."):
            raise UsageError(
                f"`fields` has the unknown name {name[:50]!r}. {suggest(name[:50], MATCH_FIELDS)} "
                "One tag is `tags.NAME`."
            )
