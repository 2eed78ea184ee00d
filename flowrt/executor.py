"""What a pod runs. See docs/executors.md."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from flowrt import codec
from flowrt.document import Document

# What a hook returns: it may be written with `def` or with `async def`.
Called = Awaitable[None] | None

_HOOKS = (
    *("open", "close", "process", "process_batch", "search", "encode"),
    *("index", "delete", "delete_documents", "commit", "reuse_vectors", "prepare_search"),
)

# Ends the fingerprint of an encoder that may read more of a chunk than its content.
READS_TAGS = "+tags"
MAX_AUTO_REPLICAS = 16


def _unsupervised(wait: float = 0.0) -> None:
    pass


class SearchTraits(NamedTuple):
    """What a pod needs of the pods ahead of it in a search. The defaults are always safe."""

    # At least this many matches per query, however small its page.
    needs_matches: int = 0
    # The matches ahead of the query's `offset`, as any pod does that reorders or removes some.
    needs_earlier_pages: bool = True
    # A vector even for a query whose `retrieval` is `keyword`.
    needs_every_vector: bool = True
    # False if it takes bare candidates (`flowrt.store.candidates`), and reads the shards' files.
    needs_whole_matches: bool = True
    # It changes nothing in a query but vectors, so a later `prepare_search` need not wait for it.
    only_adds_vectors: bool = False
    # On a document store and on the pod right ahead of it: that pod may do the store's work.
    fills_matches: bool = False


@dataclass(frozen=True)
class Context:
    """Where an executor runs. `alive(wait)` restarts its timeout, `wait` seconds from now."""

    pod: str = "pod"
    shard: int = 0
    shards: int = 1
    replica: int = 0
    threads: int = 1
    read_only: bool = False
    workspace: Path = Path("workspace")
    # Hashes of this pod's executor, and of the one that feeds it.
    fingerprint: str = ""
    upstream: str = ""
    # The pod's keys of these names, with defaults filled in.
    replicas: int = 1
    concurrency: int = 1
    timeout: float | None = None
    retries: int = 3
    batch_tokens: int | None = None
    batch_bytes: int | None = None
    cache: Sequence[str] = ()
    cache_folder: str = ""
    # What the pods behind this one need in a search, taken together.
    later: SearchTraits = field(default_factory=SearchTraits)
    # The document store that a search passes by, because this pod reads its files instead.
    fills_from: str = ""
    alive: Callable[..., None] = field(default=_unsupervised, repr=False)
    # In an `async` worker: reserves seconds of a named budget that the pod's workers share, and
    # gives the wait until they begin.
    book: Callable[[str, float], Awaitable[float]] | None = field(default=None, repr=False)

    @property
    def folder(self) -> Path:
        """This shard's own folder in the workspace. It exists for stateful executors."""
        return self.workspace / f"{self.pod}-{self.shard}"


class Sizing(NamedTuple):
    """What `replicas: auto` means for a pod, and its `batch_size` unless the flow sets one."""

    replicas: int
    batch_size: int


class Executor:
    """Override `process` or `process_batch`; or `index`, `delete` and `commit` to hold state."""

    # "chunks" hands a call each document's chunks, or the document itself if it has none.
    level: ClassVar[Literal["documents", "chunks"]] = "documents"
    # Defaults for the pod keys of the same names.
    default_batch_size: ClassVar[int] = 100
    default_batch_tokens: ClassVar[int | None] = None
    default_batch_bytes: ClassVar[int | None] = None
    default_timeout: ClassVar[float] = 60.0
    # For an `async` executor. None means 16, or 1 if it is stateful.
    default_concurrency: ClassVar[int | None] = None
    # Put texts of like length into one call, so that a model pads less.
    group_by_length: ClassVar[bool] = False
    # A heavy executor gets a share of the cores; any other gets one thread.
    heavy: ClassVar[bool] = True
    # Arguments that change speed or access, but not results. They are never stored or hashed.
    tuning: ClassVar[frozenset[str]] = frozenset()
    # MIME types, or their starts, that it opens itself. Such files reach it unread.
    media_types: ClassVar[tuple[str, ...]] = ()
    # It sends each record on as a row, so its tags are to keep every column as it was written.
    sends_rows: ClassVar[bool] = False

    @classmethod
    def identity(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that decide this executor's results, found without opening it."""
        return {name: value for name, value in arguments.items() if name not in cls.tuning}

    @classmethod
    def sizing(
        cls, arguments: Mapping[str, Any], cores: int, read_only: bool, cards: int | None = None
    ) -> Sizing:
        """`arguments` are those that the flow gives. `read_only` is true in a query flow.

        On a cluster, `cores` and `cards` are a node's. `cards` is None for this machine.
        """
        return Sizing(min(cores, MAX_AUTO_REPLICAS), cls.default_batch_size)

    @classmethod
    def search_traits(cls, arguments: Mapping[str, Any]) -> SearchTraits:
        """Lets the pods ahead do less. A subclass inherits only `needs_matches`."""
        return SearchTraits()

    def open(self, context: Context) -> Called:
        """Load models and open connections here: this runs once, in the worker."""
        return None

    def close(self) -> Called:
        """Runs when the flow stops cleanly."""
        return None

    def process(self, doc: Document) -> Called:
        """Change one document in place."""
        return None

    def process_batch(self, docs: list[Document]) -> Called:
        """Change up to `batch_size` documents in place."""
        for doc in docs:
            self.process(doc)
        return None

    def search(self, docs: list[Document]) -> Called:
        """Handle queries. Unless overridden, they are processed like documents."""
        return self.process_batch(docs)

    def prepare_search(self, docs: list[Document]) -> Called:
        """For a store with several shards: note in `doc.parameters` what the others must know.

        All shards are called before any `search`, unless the queries are only for near vectors.
        """
        return None

    def reuse_vectors(self, docs: list[Document]) -> Called:
        """For a store right behind an encoder: fill in the vectors that it already holds."""
        return None

    def index(self, docs: list[Document]) -> Called:
        """Write documents, replacing any with the same id. Overriding this makes a pod stateful."""
        return None

    def delete(self, ids: list[str]) -> Called:
        """Remove documents. An id that is not there is no error."""
        return None

    def delete_documents(self, docs: list[Document]) -> Called:
        """Override this instead of `delete` to see each collection, or to fail one id alone."""
        return self.delete([doc.id for doc in docs])

    def commit(self) -> Called:
        """Make every write so far durable. Only then do they count as done."""
        return None

    def count_tokens(self, doc: Document) -> int:
        """What a document counts against `batch_tokens`. Without a tokenizer, a high guess."""
        return len(doc.text.encode()) // 3 + 1

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Executor, method)

    @classmethod
    def is_async(cls) -> bool:
        return any(inspect.iscoroutinefunction(getattr(cls, name, None)) for name in _HOOKS)


class Encoder(Executor):
    """Gives chunks their vectors, and skips those that already have one."""

    level = "chunks"
    default_batch_size = 32
    group_by_length = True
    # False promises that only `text` and `blob` decide a vector, so more of them are reused.
    reads_tags: ClassVar[bool] = True
    _fingerprint = ""

    def encode(self, docs: Sequence[Document], queries: bool) -> ArrayLike | Awaitable[ArrayLike]:
        """One vector per document, in order. Leave out those on which you called `fail`."""
        raise TypeError(f"{type(self).__name__} must define encode(docs, queries)")

    def accepts(self, doc: Document) -> bool:
        """Whether a chunk holds anything that this encoder reads."""
        return doc.has_text or doc.blob is not None

    def lacking_vectors(self, docs: list[Document]) -> list[Document]:
        return [doc for doc in docs if doc.embedding is None and self.accepts(doc)]

    def process_batch(self, docs: list[Document]) -> Called:
        wanted = self.lacking_vectors(docs)
        for doc in wanted:
            doc.digest = content_digest(doc, self._fingerprint)
        return self._embed(wanted, queries=False)

    def search(self, docs: list[Document]) -> Called:
        wanted = self.lacking_vectors(docs)
        for doc in wanted:
            # No query is stored, so this only tells its vector from one that was brought.
            doc.digest = b"query"
        return self._embed(wanted, queries=True)

    def _embed(self, docs: list[Document], queries: bool) -> Called:
        if docs:
            vectors = self.encode(docs, queries)
            if isinstance(vectors, Awaitable):
                return _give_later(docs, vectors)
            _give(docs, vectors)
        return None


async def _give_later(docs: list[Document], vectors: Awaitable[ArrayLike]) -> None:
    _give(docs, await vectors)


def _give(docs: list[Document], encoded: ArrayLike) -> None:
    vectors = np.asarray(encoded, np.float32)
    if vectors.shape[:1] != (len(docs),):
        docs = [doc for doc in docs if not doc.outcome]
    if docs and (vectors.ndim != 2 or len(vectors) != len(docs)):
        raise ValueError(f"encode returned shape {vectors.shape} for {len(docs)} documents")
    for doc, vector in zip(docs, vectors):
        doc.embedding = vector


def content_digest(chunk: Document, fingerprint: str) -> bytes:
    """Equal digests mean equal vectors, so a stored one can be reused."""
    content: list[Any] = [fingerprint, chunk.text, chunk.blob]
    if fingerprint.endswith(READS_TAGS):
        # An edit moves every chunk behind it, so offsets do not count.
        content += [chunk.uri, {k: v for k, v in chunk.tags.items() if k not in ("start", "end")}]
    return xxhash.xxh3_128_digest(codec.dumps(content))


def leaves(doc: Document) -> list[Document]:
    return doc.chunks or [doc]
