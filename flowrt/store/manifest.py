"""What a workspace is made of: its format, its stores and the encoders behind its vectors."""

import errno
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flowrt.errors import RunError, WorkspaceError
from flowrt.store.database import MAKE_ROOM, sync
from flowrt.store.withholding import concealed, is_secret

FORMAT = 1
MANIFEST_FILE = "manifest.json"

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

    def __post_init__(self) -> None:
        secrets = {name for name, value in self.variables.items() if is_secret(name, value)}
        self.variables = {k: v for k, v in self.variables.items() if k not in secrets}
        self.withheld = sorted({*self.withheld, *secrets})
        self.encoders = concealed(self.encoders)

    @classmethod
    def read(cls, workspace: Path) -> "Manifest":
        path = workspace / MANIFEST_FILE
        try:
            fields = json.loads(path.read_bytes())
            if (found := fields.pop("format")) > FORMAT:
                raise WorkspaceError(
                    f"the workspace {workspace} has format {found}, but this flowrt reads only "
                    f"up to {FORMAT}. Upgrade flowrt."
                )
            stores = {name: StoreEntry(**each) for name, each in fields.pop("stores").items()}
            return cls(stores=stores, **fields)
        except (FileNotFoundError, NotADirectoryError):
            raise WorkspaceError(
                f"there is no workspace at {workspace}. Create it with `flowrt index`, or name "
                "another with -w."
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise WorkspaceError(f"{path} is damaged: {error}") from None

    def write(self, workspace: Path) -> None:
        draft = workspace / f"{MANIFEST_FILE}.new"
        try:
            draft.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n")
            sync(draft)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise RunError(f"{draft}: {error.strerror}. {MAKE_ROOM}") from error
            raise
        draft.replace(workspace / MANIFEST_FILE)
        sync(workspace)


def spell(identity: Identity) -> str:
    arguments = (f"{name}={value!r}" for name, value in identity.items() if name != "class")
    return f"{identity['class']}({', '.join(arguments)})"
