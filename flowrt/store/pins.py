"""Where the shards are that the workspace's own folder does not hold."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flowrt.errors import WorkspaceError

MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class Pin:
    """A folder on the one node that has these labels."""

    labels: dict[str, str]
    folder: str

    def __str__(self) -> str:
        return f"the node with {', '.join(map('='.join, self.labels.items()))}"


@dataclass(frozen=True)
class Pins:
    """`name` keeps this workspace's shards apart from others' in a node's folder."""

    # Where the cluster and the workspace's folder were when it was last written to.
    ray: str = field(compare=False)
    home: str = field(compare=False)
    name: str
    shards: dict[str, Pin]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Pins":
        shards = {name: Pin(**each) for name, each in fields["shards"].items()}
        return cls(fields["ray"], fields["home"], fields["name"], shards)

    @classmethod
    def of(cls, workspace: Path) -> "Pins | None":
        """What is wrong with a manifest is for `Manifest.read` to say."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            return cls.from_json(json.loads((workspace / MANIFEST_FILE).read_bytes())["pins"])
        return None

    def refuse_copy(self, workspace: Path) -> None:
        """A workspace may move, but a copy's ledger and leases mean nothing to the shards."""
        # A reindex builds in a folder inside the workspace, and moves up from there.
        for original in (Path(self.home), Path(self.home).parent):
            if original != workspace.resolve() and Pins.of(original) == self:
                raise WorkspaceError(
                    f"{workspace} is a copy of {original}, and leads to the same pinned shards. "
                    "For a workspace of its own, take the original's snapshot and restore it."
                )

    def folder_of(self, pin: Pin) -> str:
        """What stands for the workspace on that node."""
        return str(Path(pin.folder, self.name))

    def beside(self, pin: Pin) -> list[str]:
        return [name for name, other in self.shards.items() if other == pin]
