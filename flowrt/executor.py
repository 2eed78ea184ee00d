"""What a pod runs. See docs/executors.md."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from flowrt import codec
from flowrt.document import Document


def _unsupervised(wait: float = 0.0) -> None:
    pass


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
    alive: Callable[..., None] = field(default=_unsupervised, repr=False)

    @property
    def folder(self) -> Path:
        """This shard's own folder in the workspace. It exists for stateful executors."""
        return self.workspace / f"{self.pod}-{self.shard}"


class Executor:
    """Override `process` or `process_batch`; or `index`, `delete` and `commit` to hold state."""

    # "chunks" hands a call each document's chunks, or the document itself if it has none.
    level: ClassVar[Literal["documents", "chunks"]] = "documents"
    # Defaults for the pod keys of the same names.
    default_batch_size: ClassVar[int] = 100
    default_timeout: ClassVar[float] = 60.0
    # A heavy executor gets a share of the cores; any other gets one thread.
    heavy: ClassVar[bool] = True
    # Arguments that change speed or access, but not results. They are never stored or hashed.
    tuning: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def identity(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that decide this executor's results, found without opening it."""
        return {name: value for name, value in arguments.items() if name not in cls.tuning}

    def open(self, context: Context) -> None:
        """Load models and open connections here: this runs once, in the worker."""

    def close(self) -> None:
        """Runs when the flow stops cleanly."""

    def process(self, doc: Document) -> None:
        """Change one document in place."""

    def process_batch(self, docs: list[Document]) -> None:
        """Change up to `batch_size` documents in place."""
        for doc in docs:
            self.process(doc)

    def search(self, docs: list[Document]) -> None:
        """Handle queries. Unless overridden, they are processed like documents."""
        self.process_batch(docs)

    def index(self, docs: list[Document]) -> None:
        """Write documents, replacing any with the same id. Overriding this makes a pod stateful."""

    def delete(self, ids: list[str]) -> None:
        """Remove documents. An id that is not there is no error."""

    def commit(self) -> None:
        """Make every write so far durable. Only then do they count as done."""

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Executor, method)


class Encoder(Executor):
    """Gives chunks their vectors, and skips those that already have one."""

    level = "chunks"
    default_batch_size = 32
    _fingerprint = ""

    def encode(self, docs: Sequence[Document], queries: bool) -> ArrayLike:
        """One vector per document, in order."""
        raise TypeError(f"{type(self).__name__} must define encode(docs, queries)")

    def accepts(self, doc: Document) -> bool:
        """Whether a chunk holds anything that this encoder reads."""
        return bool(doc.text) or doc.blob is not None

    def process_batch(self, docs: list[Document]) -> None:
        wanted = [doc for doc in docs if doc.embedding is None and self.accepts(doc)]
        for doc in wanted:
            doc.digest = content_digest(doc, self._fingerprint)
        self._embed(wanted, queries=False)

    def search(self, docs: list[Document]) -> None:
        self._embed([doc for doc in docs if doc.embedding is None and self.accepts(doc)], True)

    def _embed(self, docs: list[Document], queries: bool) -> None:
        if not docs:
            return
        vectors = np.asarray(self.encode(docs, queries), np.float32)
        if vectors.ndim != 2 or len(vectors) != len(docs):
            raise ValueError(f"encode returned shape {vectors.shape} for {len(docs)} documents")
        for doc, vector in zip(docs, vectors):
            doc.embedding = vector


def content_digest(chunk: Document, fingerprint: str) -> bytes:
    """Equal digests mean equal vectors, so a stored one can be reused."""
    return xxhash.xxh3_128_digest(codec.dumps([fingerprint, chunk.text, chunk.blob]))


def leaves(doc: Document) -> list[Document]:
    return doc.chunks or [doc]
