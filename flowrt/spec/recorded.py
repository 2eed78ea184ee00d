"""The flows that a workspace's manifest leads to, and the one rule for when they may run.

A flow is a program, and its variables can choose its code. So a command takes either from a
manifest only if both the manifest and the flow are this user's, or root's.
"""

import os
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from flowrt.errors import UsageError
from flowrt.spec.loader import load_spec
from flowrt.spec.model import FlowSpec
from flowrt.store.manifest import MANIFEST_FILE, Manifest
from flowrt.store.trust import is_trusted, other_owner

QUERY_FLOW = "query.yml"


def index_spec(flow: str | None, workspace: Path, variables: Mapping[str, str]) -> FlowSpec:
    """A named flow, or the one that last wrote to a workspace, with the variables of that write."""
    manifest = Manifest.read(workspace)
    path = Path(flow or manifest.flow)
    if not flow and (objection := objection_to(path, manifest, workspace)):
        raise UsageError(f"{objection}. Name an index flow that you trust, with --flow.")
    given = {name: os.environ[name] for name in manifest.withheld if name in os.environ}
    given |= variables
    lacking = [name for name in manifest.withheld if name not in given]
    if not flow:
        _ask_for(lacking)
    stored = {name: value for name, value in manifest.variables.items() if name not in given}
    if stored and not is_trusted(manifest.author):
        pairs = [f"{name}={value}" for name, value in stored.items()]
        raise UsageError(
            f"{workspace} comes from another user, and its variables could choose any code. "
            f"Check them. {_pass(pairs)}"
        )
    spec = load_spec(path, stored | given)
    _ask_for([name for name in lacking if name in spec.used_variables])
    return spec


def _ask_for(withheld: list[str]) -> None:
    """With a default in their place, documents would go another way, or to another server."""
    if pairs := [f"{name}=..." for name in withheld]:
        raise UsageError(f"a workspace stores no variable that may be a secret. {_pass(pairs)}")


def query_spec(
    flow: str | None, workspace: Path, variables: Mapping[str, str], ray: str | None = None
) -> FlowSpec:
    """A named flow, or the workspace's own query flow, with the variables that built it."""
    if flow:
        return load_spec(flow, variables, ray=ray).read_only()
    manifest = Manifest.read(workspace)
    if objection := objection_to(path := _query_flow(manifest), manifest, workspace):
        raise UsageError(
            f"{objection}. Name a query flow that you trust: --flow FLOW, or `flowrt search FLOW`."
        )
    return load_spec(path, variables, manifest.variables, ray).read_only()


def has_query_flow(workspace: Path) -> bool:
    """Whether `query_spec` would find one that it may run."""
    if not (workspace / MANIFEST_FILE).exists():
        return False
    manifest = Manifest.read(workspace)
    return not objection_to(_query_flow(manifest), manifest, workspace)


def successor_specs(
    flow: str | None, variables: Mapping[str, str], ray: str | None, new: Path
) -> list[Callable[[], FlowSpec]]:
    """What a server tries after a cut-over: its own flow, that with new variables, the new flow."""
    manifest = Manifest.read(new)
    stored = manifest.variables if is_trusted(manifest.author) else {}
    ways = [(flow, variables), (flow, {**variables, **stored}), (None, {})]
    return [partial(query_spec, path, new, values, ray) for path, values in ways]


def _query_flow(manifest: Manifest) -> Path:
    return Path(manifest.flow).parent / QUERY_FLOW


def objection_to(flow: Path, manifest: Manifest, workspace: Path) -> str | None:
    """Why a flow that only this manifest names may not run, if there is a reason."""
    if not is_trusted(manifest.author):
        return f"{workspace} comes from another user, and its flow {flow} could run any code"
    # flowrt records real, absolute paths. Another kind finds files wherever they were unpacked.
    if not flow.is_absolute() or ".." in flow.parts or flow.parts[1:2] == ("proc",):
        return f"{workspace} names its flow as {flow}, which is no fixed place"
    if not flow.is_file():
        return f"there is no flow at {flow}, where {workspace} expects one"
    if other_owner(flow) is not None:
        return f"{flow} belongs to another user, and a flow can run any code"
    return None


def _pass(pairs: list[str]) -> str:
    return f"Pass {shlex.join(word for pair in pairs for word in ('--set', pair))}"
