"""A flow tied to a workspace: what each worker is told, and whether the two fit."""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from flowrt.cluster.placing import Placing, seat_of, with_its_device
from flowrt.errors import UsageError, WorkspaceError
from flowrt.routing.plan import Pool
from flowrt.runtime.cores import usable_cores
from flowrt.runtime.gateway import Deployment
from flowrt.runtime.planner import (
    is_encoder,
    is_indexer,
    needs_behind,
    pool_of,
    settings_of,
    store_read_by,
)
from flowrt.runtime.worker import Setup
from flowrt.spec.model import FlowSpec, PodSpec
from flowrt.store import workspace as ws
from flowrt.store.indexer import Indexer
from flowrt.store.manifest import MANIFEST_FILE, Identity, Manifest, StoreEntry
from flowrt.store.pins import Pins
from flowrt.store.succession import refuse_if_replaced
from flowrt.store.withholding import concealed


class Binding(contextlib.ExitStack):
    """Opens the workspace only when an operation needs it, and holds the writer's lock."""

    # Only undoing a cut-over writes to a workspace that has a successor.
    may_be_replaced = False

    def __init__(self, spec: FlowSpec, workspace: Path) -> None:
        super().__init__()
        self.spec, self.workspace = spec, workspace
        self.pods = {pod.name: pod for pod in spec.pods if pod.executor}
        self.indexers = [pod for pod in self.pods.values() if is_indexer(pod)]
        self.writers = [pod for pod in spec.pods if pod.stateful and not pod.options.read_only]
        self._identities = {name: _identity(pod) for name, pod in self.pods.items()}
        self._stores: Mapping[str, StoreEntry] = {}
        self._writer_shards: dict[str, int] = {}
        self.pins: Pins | None = None
        if any(pod.stateful for pod in spec.pods) and (workspace / MANIFEST_FILE).exists():
            manifest = Manifest.read(workspace)
            self._stores, self._writer_shards = manifest.stores, manifest.writers
            # With no store, a first attempt has failed, and its pins bind nobody.
            self.pins = manifest.pins if manifest.stores else None
        cores = usable_cores()
        self.cluster = cluster = (
            Placing(spec, workspace, self.pins) if spec.ray or self.pins else None
        )
        if cluster:
            self.pods = {name: with_its_device(pod) for name, pod in self.pods.items()}
        stored = self._writer_shards | {name: s.shards for name, s in self._stores.items()}
        self.pools = {
            name: pool_of(pod, cores, stored, cluster.replicas(pod) if cluster else None)
            for name, pod in self.pods.items()
        }
        if cluster:
            writing = [pod for pod in self.indexers if not pod.options.read_only]
            self.pins = cluster.pins_wanted(writing, self.pools)
        # The pods that Ray places.
        self.away = {n for n, pod in self.pods.items() if cluster and seat_of(pod, 0, self.pins)}
        self._threads = self._shared_cores(cores)
        self.manifest: Manifest | None = None
        self.is_writing = False

    def _shared_cores(self, cores: int) -> dict[str, int]:
        """Each pod's threads: the heavy workers share this host's cores, or the cluster's."""
        pools = [self.pools[name] for name, pod in self.pods.items() if _is_heavy(pod)]
        here = {p.name: p.shards * p.replicas for p in pools if p.name not in self.away}
        away = {p.name: p.shards * p.replicas for p in pools if p.name in self.away}
        threads = {name: max(1, cores // sum(here.values())) for name in here}
        if self.cluster:
            threads |= {name: self.cluster.threads(self.pods[name], away) for name in self.away}
        return threads

    @property
    def shape(self) -> str:
        """A hash of all that decides what becomes of a document, and of nothing else."""
        pods = [
            (pod.name, pod.needs, pod.executor and pod.executor.fingerprint)
            for pod in self.spec.pods
            if not (pod.stateful and pod.options.read_only)
        ]
        return xxhash.xxh3_128_hexdigest(repr(pods).encode())

    def deployments(self) -> dict[str, Deployment]:
        return {name: self._deployment(pod, self.pools[name]) for name, pod in self.pods.items()}

    def _deployment(self, pod: PodSpec, pool: Pool) -> Deployment:
        assert pod.executor
        recipe, options = pod.executor.recipe, pod.options
        if options.read_only and pod.name in self._stores:
            # A reader takes the settings that it leaves out from the workspace.
            stored = self._stores[pod.name].identity
            settings = {name: stored[name] for name in stored.keys() - {"class", "version"}}
            recipe = replace(recipe, arguments=settings | dict(recipe.arguments))
        feeder = self.pods.get(pod.needs[0])
        context = {
            **settings_of(self.spec, pod, pool),
            "pod": pod.name,
            "shards": pool.shards,
            "threads": self._threads.get(pod.name, 1),
            "read_only": options.read_only,
            "workspace": str(self.workspace),
            "fingerprint": pod.executor.fingerprint,
            "later": needs_behind(self.spec, pod, self.away),
            "fills_from": store_read_by(self.spec, pod, self.away),
            "upstream": feeder.executor.fingerprint if feeder and feeder.executor else "",
        }
        env = {**self.spec.env, **options.env}
        setup = Setup(vars(recipe), context, pool.batch_size, env, list(sys.path), pod.place)
        return Deployment(pool, setup, options.memory_limit)

    def open_for_writing(self) -> None:
        if self.is_writing:
            return
        blocked = [pod for pod in self.spec.pods if pod.stateful and pod.options.read_only]
        if any(map(is_indexer, blocked)) or (blocked and not self.writers):
            raise UsageError(
                f"{blocked[0].place}: `{blocked[0].name}` is `read_only`, so this flow cannot "
                "write. Use an index flow, or remove `read_only`."
            )
        self._check_writer_shards()
        outside = [pod.name for pod in self.writers if not is_indexer(pod)]
        wanted = Manifest(
            str(self.spec.path),
            dict(self.spec.variables),
            {pod.name: self._store(pod, self._identities[pod.name]) for pod in self.indexers},
            self._declared_encoders() if self.indexers else [],
            self._writer_shards | {name: self.pools[name].shards for name in outside},
            shape=self.shape,
        )
        wanted.pins = self.pins
        with contextlib.ExitStack() as lock:
            lock.callback(ws.WriteLock(self.workspace).close)
            if not self.may_be_replaced:
                refuse_if_replaced(self.workspace)
            pods = list(self._identities.values())
            self.manifest = ws.prepare_for_writing(self.workspace, wanted, pods)
            self.push(lock.pop_all())
        self.is_writing = True

    def close(self) -> None:
        """The lock goes, so a flow that is entered again must check and lock anew."""
        self.manifest, self.is_writing = None, False
        super().close()

    def _check_writer_shards(self) -> None:
        """With another count, ids would be looked for in shards that never had them."""
        for name, stored in self._writer_shards.items():
            pod = self.pods.get(name)
            if pod and pod.executor and pod.stateful and self.pools[name].shards != stored:
                has_files = any(self.workspace.glob(f"{name}-*/*"))
                if has_files or pod.executor.cls.overrides("search"):
                    raise WorkspaceError(
                        f"`{name}` has {stored} shards in {self.workspace}, but the flow asks "
                        f"for {self.pools[name].shards}. Set its `shards` to {stored}, or index "
                        "into a new workspace with -w."
                    )

    def open_for_reading(self) -> None:
        self._check_writer_shards()
        if self.manifest or not self.indexers:
            return
        if any(map(is_indexer, self.writers)):
            self.open_for_writing()
            return
        manifest = Manifest.read(self.workspace)
        if manifest.pins != self.pins:
            raise WorkspaceError(f"the shards of {self.workspace} have moved. Start this again.")
        # A message about a misfit names the commands that would rebuild with these.
        manifest = replace(manifest, variables=manifest.variables | dict(self.spec.variables))
        for pod in self.indexers:
            assert pod.executor
            spelled = {"class", *pod.executor.recipe.arguments}
            identity = {k: v for k, v in self._identities[pod.name].items() if k in spelled}
            ws.check_store(self.workspace, manifest, pod.name, self._store(pod, identity))
        for encoder in self._declared_encoders():
            ws.check_encoder(self.workspace, manifest, encoder)
        self.manifest = manifest

    def note_embedding(self, name: str) -> None:
        """A pod that makes vectors is an encoder, whether or not its class says so."""
        if not (self.manifest and self.indexers and name in self.pods) or self.pods[name].stateful:
            return
        identity, pods = self._identities[name], list(self._identities.values())
        if self.is_writing:
            ws.admit_encoder(self.workspace, self.manifest, identity, pods)
        else:
            ws.check_encoder(self.workspace, self.manifest, identity)

    def _declared_encoders(self) -> list[Identity]:
        return [self._identities[name] for name, pod in self.pods.items() if is_encoder(pod)]

    def _store(self, pod: PodSpec, identity: Identity) -> StoreEntry:
        assert pod.executor and issubclass(pod.executor.cls, Indexer)
        return StoreEntry(self.pools[pod.name].shards, pod.executor.cls.holds, identity)


def _identity(pod: PodSpec) -> dict[str, Any]:
    assert pod.executor
    identity = dict(pod.executor.identity)
    # A reader takes an indexer's settings from the manifest.
    return identity if is_indexer(pod) else concealed(identity)


def _is_heavy(pod: PodSpec) -> bool:
    return pod.executor is not None and pod.executor.cls.heavy
