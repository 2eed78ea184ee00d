"""Folds a query's dense and keyword matches into one ranked list of documents."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import Annotated, Any

from annotated_types import Ge, Le

from flowrt import Context, Document, Executor, Query, codec
from flowrt.document import owner
from flowrt.executor import SearchTraits
from flowrt.filters import in_order, sort_value
from flowrt.query import DEPTH, FUSES, FUSION_DEPTH, SKIPPED
from flowrt.store.candidates import EXACTNESS, FOUND, Candidate, Stored, fill_in, from_columns
from flowrt.store.manifest import Manifest
from flowrt.store.passages import Passage, pack, unpack
from flowrt.store.segment import join_key
from flowrt.store.shard import Shard
from flowrt_executors import fusion
from flowrt_executors.fusion import Aggregate, Ranking


class Ranker(Executor):
    """One retriever's scores pass as they are. Two are scaled to 0..1 and averaged.

    Args:
        keyword_weight: The share of the keyword score in a hybrid score.
        aggregate: How the scores of a document's matching chunks become one. `mean_best` is the
            mean, over the query's chunks, of each one's best match in the document.
        keep: Pass on at least this many matches, for a later pod to reorder.
    """

    heavy = False

    def __init__(
        self,
        keyword_weight: Annotated[float, Ge(0), Le(1)] = 0.5,
        aggregate: Aggregate = "max",
        keep: Annotated[int, Ge(0), Le(FUSION_DEPTH)] = 0,
    ) -> None:
        self.keyword_weight, self.aggregate, self.keep = keyword_weight, aggregate, keep
        self._context = Context()
        self._shards: dict[str, Stored] = {}

    @classmethod
    def search_traits(cls, arguments: Mapping[str, Any]) -> SearchTraits:
        is_plain = arguments.get("aggregate", "max") == "max" and not arguments.get("keep")
        depth = 0 if is_plain else FUSION_DEPTH
        return SearchTraits(
            depth, needs_every_vector=False, needs_whole_matches=False, fills_matches=True
        )

    def open(self, context: Context) -> None:
        self._context = context

    def close(self) -> None:
        for stored in self._shards.values():
            stored.shard.close()

    def search(self, docs: list[Document]) -> None:
        later, rankings = self._context.later, []
        for doc in docs:
            query = Query.of(doc)
            ranking = self._rank(doc, query)
            if not later.needs_earlier_pages and not later.needs_matches:
                # Only the matches that were asked for are read.
                ranking, doc.parameters[SKIPPED] = ranking[query.offset : query.end], query.offset
            rankings.append(ranking)
        matches = self._read(list(chain.from_iterable(rankings)))
        for doc, ranking in zip(docs, rankings):
            doc.matches = list(islice(matches, len(ranking)))
            doc.parameters[DEPTH] = len(ranking)

    def _read(self, candidates: Ranking) -> Iterator[Document]:
        matches = fusion.read(candidates, lambda source, group: source.matches(group))
        if store := self._context.fills_from:
            by_shard: dict[int, list[Document]] = {}
            for match in matches:
                by_shard.setdefault(owner(match.key, self._document_shards), []).append(match)
            for number, group in by_shard.items():
                fill_in(group, self._stored(f"{store}-{number}").shard)
        return iter(matches)

    @cached_property
    def _document_shards(self) -> int:
        return Manifest.read(self._context.workspace).stores[self._context.fills_from].shards

    def _stored(self, folder: str) -> Stored:
        if folder not in self._shards:
            self._shards[folder] = Stored(Shard(self._context.workspace / folder))
        return self._shards[folder]

    def _rank(self, doc: Document, query: Query) -> Ranking:
        count = max(query.end, self.keep, min(self._context.later.needs_matches, FUSION_DEPTH))
        words, by_chunk = self._candidates(doc, query)
        if query.sort and query.sorts_all(doc):
            return _in_tag_order(words, query.sort)[:count]
        depth = doc.parameters.get(DEPTH) or max(count, FUSION_DEPTH)
        lists = [fusion.ranked(found)[:depth] for found in by_chunk if found]
        dense = fusion.aggregate(lists, self.aggregate, depth) if lists else []
        ranking = words[:depth]
        wanted = FUSION_DEPTH if query.sort else count
        # The scale must not depend on whether this query's words happen to be found.
        if query.retrieval == "hybrid" and ((dense and ranking) or FUSES in doc.parameters):
            ranking = fusion.fuse(dense, ranking, self.keyword_weight, wanted)
        else:
            ranking = (dense or ranking)[:wanted]
        if not query.sort:
            return ranking
        if query.min_score is not None:
            ranking = [each for each in ranking if -each.cost >= query.min_score]
        return _in_tag_order(ranking, query.sort)[:count]

    def _candidates(self, doc: Document, query: Query) -> tuple[Ranking, list[Ranking]]:
        """Takes them off the query: those for its words, ranked, and those for each chunk."""
        given = _Given(query.sort)
        words = given.take(doc)
        by_chunk = {("", n): given.take(chunk) for n, chunk in enumerate(doc.chunks)}
        for name in [name for name in doc.parameters if name.startswith(FOUND)]:
            pod, _, shard = name.removeprefix(FOUND).rpartition(":")
            source = self._stored(f"{pod}-{shard}")
            of_words, *of_chunks = codec.loads(doc.parameters.pop(name))
            words += from_columns(of_words, source)
            for number, columns in enumerate(of_chunks):
                by_chunk.setdefault((pod, number), []).extend(from_columns(columns, source))
        # Two stores can find one document.
        distinct: dict[bytes, Candidate] = {}
        for each in fusion.ranked(words):
            distinct.setdefault(each.key, each)
        return list(distinct.values()), list(by_chunk.values())


def _in_tag_order(candidates: Ranking, sort: str) -> Ranking:
    by_key = sorted(candidates, key=attrgetter("key"))
    return in_order(((each.sort_value, each) for each in by_key), sort)


class _Given:
    """The source of matches that come as whole documents, as from a user's own store."""

    def __init__(self, sort: str | None) -> None:
        self._sort = sort
        self._matches: list[Document] = []
        # A chunk that comes in several lists has one number.
        self._numbers: dict[tuple[bytes, object], int] = {}
        self._chunks: dict[int, Document] = {}

    def take(self, query: Document) -> Ranking:
        if not query.matches:
            return []
        rows = []
        for match in query.matches:
            key = join_key(match.key)
            passages = pack(self._numbered(key, match.chunks))
            value = sort_value(match.tags, self._sort) if self._sort else None
            exactness = match.parameters.get(EXACTNESS, 0.0)
            rows.append((-match.score, key, len(self._matches), passages, exactness, value))
            self._matches.append(match)
        query.matches = []
        return from_columns(zip(*rows), self)

    def _numbered(self, key: bytes, chunks: list[Document]) -> Iterator[Passage]:
        for place, chunk in enumerate(chunks):
            number = self._numbers.setdefault((key, chunk.id or place), len(self._numbers))
            self._chunks[number] = chunk
            yield number, chunk.score

    def matches(self, candidates: Sequence[Candidate]) -> list[Document]:
        return [
            self._matches[each.position].copy(
                score=0.0 - each.cost,
                embedding=None,
                parameters={},
                chunks=[self._chunks[n].copy(score=score) for n, score in unpack(each.passages)],
            )
            for each in candidates
        ]

    def vectors(self, candidates: Sequence[Candidate]) -> list[bytes | None]:
        vectors = [self._matches[each.position].embedding for each in candidates]
        return [None if vector is None else vector.tobytes() for vector in vectors]
