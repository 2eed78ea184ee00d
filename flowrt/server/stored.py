"""Looking at stored documents under a filter. These calls block, so they run in a thread."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flowrt.document import Key, owner
from flowrt.filters import matches
from flowrt.store.catalog import Catalog

Filter = Mapping[str, Any]


def hidden(catalog: Catalog, keys: Iterable[Key], filter: Filter) -> set[Key]:
    """The keys that have a live document, which a search with this filter cannot find."""
    shards = catalog.shards_holding("chunks") or catalog.shards_holding("documents")
    found = set()
    for key, (version, *_) in catalog.ledger.entries(list(keys)).items():
        if version:
            stored = shards[owner(key, len(shards))].documents([version]) if shards else {}
            if version not in stored or not matches(filter, stored[version].tags):
                found.add(key)
    return found


def keys_matching(workspace: Path, filter: Filter, collection: str | None) -> list[Key]:
    with Catalog(workspace) as catalog:
        return catalog.keys_matching(filter, collection)
