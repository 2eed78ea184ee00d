"""The options of a search. They travel in each query document's `parameters`."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from flowrt.document import Document
from flowrt.errors import UsageError, suggest

Retrieval = Literal["hybrid", "dense", "keyword"]

MAX_DEPTH = 10_000
# Fusion always looks this deep, whatever page is asked for, so that pages never overlap.
FUSION_DEPTH = 100


@dataclass(frozen=True)
class Query:
    top_k: int = 10
    offset: int = 0
    retrieval: Retrieval = "hybrid"
    filter: dict[str, Any] | None = None
    collection: str | None = None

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
        return query

    @property
    def end(self) -> int:
        """How many matches a pod must keep for the requested page to be whole."""
        return self.offset + self.top_k


_OPTIONS = {field.name for field in fields(Query)}
