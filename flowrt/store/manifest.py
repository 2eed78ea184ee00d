"""What a workspace is made of: its format, its stores and the encoders behind its vectors."""

import errno
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flowrt.errors import RunError, WorkspaceError
from flowrt.store.database import MAKE_ROOM, sync
from flowrt.store.elsewhere import at_its_host
from flowrt.store.pins import MANIFEST_FILE as MANIFEST_FILE
from flowrt.store.pins import Pins
from flowrt.store.trust import other_owner
from flowrt.store.withholding import concealed, is_secret

FORMAT = 1
# A workspace is rebuilt in a hidden folder, whose name says how far it has come.
STAGES = ".building", ".built", ".moving"
# Only a workspace with pinned shards has it, so that a flowrt that knows no pins refuses that.
PINNED_FORMAT = 2

Identity = dict[str, Any]


@dataclass
class StoreEntry:
    """An indexer pod. `holds` is "chunks" or "documents"."""

    shards: int
    holds: str
    identity: Identity


@dataclass
class Manifest:
    flow: str
    variables: dict[str, str] = field(default_factory=dict)
    stores: dict[str, StoreEntry] = field(default_factory=dict)
    encoders: list[Identity] = field(default_factory=list)
    # The shard counts of stateful pods that are no indexers.
    writers: dict[str, int] = field(default_factory=dict)
    # The names of the variables that were given too, but may be secrets.
    withheld: list[str] = field(default_factory=list)
    # The hash of the flow that made every document, if one did.
    shape: str = ""
    # The other user whose files `flow` and `variables` came from, if any.
    author: int | None = None
    # No copy of a manifest, as in a snapshot, may lead to these very shards.
    pins: Pins | None = field(default=None, init=False, metadata={"exclude": True})

    def __post_init__(self) -> None:
        secrets = {name for name, value in self.variables.items() if is_secret(name, value)}
        self.variables = {k: v for k, v in self.variables.items() if k not in secrets}
        self.withheld = sorted({*self.withheld, *secrets})
        self.encoders = concealed(self.encoders)

    def first_store(self, holds: str) -> str | None:
        """The name of the first store of "documents" or of "chunks"."""
        return next((name for name, store in self.stores.items() if store.holds == holds), None)

    @property
    def format(self) -> int:
        return PINNED_FORMAT if self.pins else FORMAT

    @classmethod
    def read(cls, workspace: Path) -> "Manifest":
        path = workspace / MANIFEST_FILE
        try:
            fields = json.loads(_content(path))
            if (found := fields.pop("format")) > PINNED_FORMAT:
                raise WorkspaceError(
                    f"the workspace {workspace} has format {found}, but this flowrt reads only "
                    f"up to {PINNED_FORMAT}. Upgrade flowrt."
                )
            stores = {name: StoreEntry(**each) for name, each in fields.pop("stores").items()}
            pins = Pins.from_json(fields.pop("pins")) if found == PINNED_FORMAT else None
            manifest = cls(stores=stores, **fields)
            manifest.pins = pins
            manifest.author = other_owner(path) or manifest.author
            return manifest
        except (FileNotFoundError, NotADirectoryError):
            if any(next(workspace.glob(f"{stage}-*"), None) for stage in STAGES):
                raise WorkspaceError(
                    f"there is no workspace at {workspace} yet: a restore or reindex into it has "
                    "not finished. If it was cut short, run it again."
                ) from None
            raise WorkspaceError(
                f"there is no workspace at {workspace.absolute()}. Create it with `flowrt index`, "
                "or name another with -w."
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise WorkspaceError(f"{path} is damaged: {error}") from None

    def write(self, workspace: Path) -> None:
        draft = workspace / f"{MANIFEST_FILE}.new"
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        try:
            draft.write_text(json.dumps({"format": self.format, **fields}, indent=2) + "\n")
            sync(draft)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise RunError(f"{draft}: {error.strerror}. {MAKE_ROOM}") from error
            raise
        draft.replace(workspace / MANIFEST_FILE)
        sync(workspace)


@at_its_host
def _content(path: Path) -> bytes:
    return path.read_bytes()


def spell(identity: Identity) -> str:
    arguments = (f"{name}={value!r}" for name, value in identity.items() if name != "class")
    return f"{identity['class']}({', '.join(arguments)})"
