"""Help for a search that names a tag which no document has. That is no error, but often a slip."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from flowrt.document import Document
from flowrt.errors import FlowrtError, nearest
from flowrt.filters import parse, sort_value, tags_in
from flowrt.query import Query
from flowrt.store.catalog import Catalog

MAX_HINTS = 5
_MAX_LISTED = 20
# Finding the nearest name takes time that grows with their number and length.
_MAX_COMPARED, _MAX_LENGTH = 2000, 100
_MAX_SCOPES = 1024
# Reading the names again takes at most this share of the time.
_READING_SHARE = 0.1


class Hint(NamedTuple):
    """`field` is the option that names the tag: `filter`, `sort` or `facets`."""

    field: str
    message: str


class TagHints:
    """A search under a scope hears only of the tags of the documents in that scope."""

    def __init__(self, workspace: Path) -> None:
        self._workspace, self._lock = workspace, threading.Lock()
        # By scope: the names of its tags, and when they may be read again.
        self._known: dict[str, tuple[set[str], float]] = {}

    def doubts(
        self,
        query: Query,
        answers: Sequence[Document],
        facets: Sequence[Mapping[str, Sequence[Any]]] = (),
    ) -> dict[str, str]:
        """The tags that neither these results nor earlier ones vouch for, each with its option."""
        doubts = {tag: "facets" for each in facets for tag, counts in each.items() if not counts}
        if query.sort and not _shows_sort_tag(query, query.sort, answers):
            doubts[query.sort.removeprefix("-")] = "sort"
        if query.filter and not any(answer.matches for answer in answers):
            doubts |= dict.fromkeys(tags_in(parse(query.filter)), "filter")
        if not doubts:
            return doubts
        known, _ = self._known.get(repr(query.scope), ((), 0))
        return {tag: field for tag, field in doubts.items() if tag not in known}

    def explain(self, query: Query, doubts: Mapping[str, str]) -> list[Hint]:
        """This reads the workspace, if there are doubts."""
        if not doubts or (names := self._names(query.scope)) is None:
            return []
        unknown = [tag for tag in doubts if tag not in names][:MAX_HINTS]
        return [Hint(doubts[tag], _message(tag, names)) for tag in unknown]

    def about_filter(
        self, filter: dict[str, Any], scope: dict[str, Any] | None = None
    ) -> list[Hint]:
        """For a filter that is used outside a search."""
        query = Query(filter=filter, scope=scope)
        return self.explain(query, self.doubts(query, []))

    def _names(self, scope: Mapping[str, Any] | None) -> set[str] | None:
        with self._lock:
            names, due = self._known.get(repr(scope), (set(), 0))
            if (started := monotonic()) >= due:
                try:
                    with Catalog(self._workspace) as catalog:
                        if not catalog.searched_shards:
                            return None
                        names = catalog.tag_names(scope)
                except FlowrtError:
                    # The search itself has worked, as it can with a store of the user's own.
                    return None
                if len(self._known) >= _MAX_SCOPES:
                    self._known = {}
                self._known[repr(scope)] = names, started + (monotonic() - started) / _READING_SHARE
            return names


def _shows_sort_tag(query: Query, sort: str, answers: Sequence[Document]) -> bool:
    """Matches that come without their tags get the benefit of the doubt."""
    is_cut = query.fields is not None and "tags" not in query.fields
    matches = (match for answer in answers for match in answer.matches)
    return any(is_cut or sort_value(match.tags, sort) is not None for match in matches)


def _message(tag: str, names: set[str]) -> str:
    shown = tag[:_MAX_LENGTH]
    choices = sorted(name for name in names if len(name) <= _MAX_LENGTH)
    lack = f"no document has the tag `{shown}`."
    if close := nearest(shown, choices[:_MAX_COMPARED]):
        return f"{lack} Did you mean `{close}`?"
    more = f" and {len(choices) - _MAX_LISTED:,} more" * (len(choices) > _MAX_LISTED)
    return f"{lack} The tags are: {', '.join(choices[:_MAX_LISTED])}{more}." if choices else lack
