"""A flow that takes stored documents, with the vectors that they had."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowrt import codec
from flowrt.document import Document
from flowrt.errors import UsageError
from flowrt.flow import Flow
from flowrt.loading import Recipe
from flowrt.runtime.binding import Binding
from flowrt.runtime.planner import is_encoder, is_indexer
from flowrt.runtime.writes import Write
from flowrt.snapshots.recall import STORED_VECTORS, Recall
from flowrt.snapshots.restoring import add_rows
from flowrt.snapshots.slices import Slice
from flowrt.sources.selection import MOVE_BYTES
from flowrt.spec.model import ExecutorSpec, FlowSpec, PodSpec
from flowrt.spec.schema import PodOptions
from flowrt.store.ledger import Failure, Ledger
from flowrt.store.manifest import Identity, Manifest
from flowrt.store.shard import Record
from flowrt.store.withholding import concealed

_RECALL = ".reuse"


def document_store(manifest: Manifest, place: object) -> str:
    if name := manifest.first_store("documents"):
        return name
    raise UsageError(
        f"{place} holds no whole documents, because its flow has no DocumentIndexer. "
        "It can be restored, but not run through a flow."
    )


def document_of(record: Record) -> Document:
    blob, embedding, *rest = codec.loads(record.media) if record.media else (None, None)
    return Document(
        collection=record.collection, id=record.id, text=record.text, uri=record.uri,
        mime_type=record.mime_type, tags=codec.loads(record.tags), blob=blob, embedding=embedding,
        chunks=_chunks(rest[0]) if rest else None,
    )  # fmt: skip


def _chunks(given: list[dict[str, Any]]) -> list[Document]:
    return [Document(**fields).copy(chunks=_chunks(fields["chunks"])) for fields in given]


def writes_of(piece: Slice, store: str, reused: list[str]) -> Iterator[Write]:
    """The documents in `store`, each with its vectors in the `reused` stores."""
    for (input, stamp, file), record, *chunked in zip(
        piece.live("input", "stamp", "file"), *(piece.records[name] for name in (store, *reused))
    ):
        doc = document_of(record)
        chunks = (chunk for each in chunked for chunk in each.chunks)
        if vectors := {each.digest: each.vector for each in chunks if each.digest and each.vector}:
            doc.parameters[STORED_VECTORS] = vectors
        yield Write(doc, "index", input, stamp=_voided(stamp), file=file)


def _voided(stamp: bytes) -> bytes:
    """A stamp vouches for the flow that read the file. Without it, a sync compares contents."""
    return stamp[:MOVE_BYTES]


def carry_books(
    workspace: Path, failures: Iterable[Sequence[Any]], inputs: Iterable[Sequence[Any]]
) -> None:
    """Dead letters move as they are, for `flowrt retry`."""
    letters = (each._replace(stamp=_voided(each.stamp)) for each in map(Failure._make, failures))
    with contextlib.closing(Ledger(workspace, write=True)) as ledger:
        add_rows(ledger, "failures", letters)
        add_rows(ledger, "inputs", inputs)


class Rebuild(Flow):
    """`reused` names the old stores whose vectors its encoders can take."""

    def __init__(self, spec: FlowSpec, workspace: Path, old: Manifest, reuse: bool = True) -> None:
        pods: list[PodSpec] = []
        self.reused: list[str] = []
        for pod in spec.pods:
            if reuse and (stores := _stores_with_vectors_of(pod, spec, old)):
                self.reused = list(dict.fromkeys(self.reused + stores))
                pods.append(_recall_for(pod))
                pod = replace(pod, needs=(pods[-1].name,))
            pods.append(pod)
        super().__init__(replace(spec, pods=tuple(pods)), workspace, lazy=True)
        # This very folder, even if it has a successor: that is how a cut-over is undone.
        self.workspace = workspace.resolve()
        self._binding = _Binding(self.spec, self.workspace, Binding(spec, self.workspace).shape)


class _Binding(Binding):
    """The added pods leave no trace in the workspace."""

    may_be_replaced = True

    def __init__(self, spec: FlowSpec, workspace: Path, shape: str) -> None:
        super().__init__(spec, workspace)
        self._shape = shape

    @property
    def shape(self) -> str:
        return self._shape

    def note_embedding(self, name: str) -> None:
        super().note_embedding(name.removesuffix(_RECALL))


def _stores_with_vectors_of(pod: PodSpec, spec: FlowSpec, old: Manifest) -> list[str]:
    if not (pod.executor and is_encoder(pod) and concealed(pod.executor.identity) in old.encoders):
        return []
    # A pod that is no encoder, and yet gave vectors, may have changed those that were stored.
    encoders = [each.executor.identity for each in spec.pods if each.executor and is_encoder(each)]
    if any(each not in concealed(encoders) for each in old.encoders):
        return []
    followers = [each for each in spec.pods if pod.name in each.needs]
    takes_units = all(
        each.executor and is_indexer(each) and _keeps_units(dict(each.executor.identity))
        for each in followers
    )
    return [
        name
        for name, store in old.stores.items()
        if store.holds == "chunks" and (takes_units or not _keeps_units(store.identity))
    ]


def _keeps_units(indexer: Identity) -> bool:
    """Such an indexer stores a vector's direction, and not its length."""
    return bool(indexer.get("metric", "cosine") == "cosine")


def _recall_for(encoder: PodSpec) -> PodSpec:
    assert encoder.executor
    recipe = Recipe(Recall.__module__, "Recall", {"fingerprint": encoder.executor.fingerprint})
    executor = ExecutorSpec(Recall, recipe, {"class": "Recall"}, "")
    options = PodOptions.model_construct()
    return PodSpec(encoder.name + _RECALL, encoder.needs, executor, options, encoder.place)
