"""Reduce several versions of the same documents, from branches or shards, to one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flowrt import codec
from flowrt.batch import NESTED, Batch, same_bytes
from flowrt.document import FIELDS, Document, Key
from flowrt.filters import in_order, sort_value
from flowrt.query import DEPTH, Query

ChildKey = tuple[Key, int]


def merge(base: Batch, parts: Sequence[Batch], cut: bool) -> Batch:
    """Apply each part's changes to `base`, row by row. On a conflict the later part wins.

    With `cut`, the parts come from shards, and only the best matches stay.
    """
    changed = [part for part in parts if not _same_batch(base, part)]
    if len(changed) <= 1 and not cut:
        return changed[0] if changed else base
    columns, children, disputed = base.columns.copy(), base.children.copy(), []
    for name, authors in _changes(base, changed).items():
        if name == "parameters" and len(authors) > 1:
            # Shards answer a search this way, so it is done without making any document.
            rows = zip(base.column(name), *[part.column(name) for part in authors])
            columns[name] = codec.dumps([_merge_dicts(old, new) for old, *new in rows])
        elif len(authors) > 1 or (cut and name in NESTED):
            disputed.append(name)
        else:
            _copy_item(authors[0].columns, columns, name)
            _copy_item(authors[0].children, children, name)
    merged = Batch.sealed(base.size, columns, children)
    if not (disputed or cut):
        return merged
    docs = merged.documents()
    for doc, *versions in zip(docs, *(part.documents() for part in changed)):
        before = [match.key for match in doc.matches] if cut else []
        _apply(doc, versions, disputed, cut)
        # Shards that only fill in earlier matches leave their order alone.
        if cut and (not before or before != [match.key for match in doc.matches]):
            keep_best(doc)
    return Batch.of(docs)


def _copy_item(source: dict[str, Any], target: dict[str, Any], name: str) -> None:
    if name in source:
        target[name] = source[name]
    else:
        target.pop(name, None)


def keep_best(query: Document) -> None:
    """Sort the matches of a query and of its chunks, and cut them to the depth it needs."""
    options = Query.of(query)
    depth = query.parameters.get(DEPTH) or options.end
    for chunk in query.chunks:
        chunk.matches = best_first(chunk.matches)[:depth]
    if options.sort and options.sorts_all(query):
        query.matches = in_tag_order(query.matches, options.sort)[:depth]
    else:
        query.matches = best_first(query.matches)[:depth]


def in_tag_order(matches: list[Document], sort: str) -> list[Document]:
    by_key = sorted(matches, key=lambda match: match.key)
    return in_order(((sort_value(match.tags, sort), match) for match in by_key), sort)


def best_first(matches: list[Document]) -> list[Document]:
    return sorted(matches, key=lambda match: (-match.score, match.collection, match.id))


def _changes(base: Batch, parts: Sequence[Batch]) -> dict[str, list[Batch]]:
    """Each field that has changed, with the parts that changed it."""
    changes: dict[str, list[Batch]] = {}
    for part in parts:
        for name in base.columns | part.columns:
            if not _same_field(base, part, name):
                changes.setdefault(name, []).append(part)
    return changes


def _same_field(a: Batch, b: Batch, name: str) -> bool:
    if not same_bytes(a.columns.get(name, b""), b.columns.get(name, b"")):
        return False
    return name not in a.children or _same_batch(a.children[name], b.children[name])


def _same_batch(a: Batch, b: Batch) -> bool:
    if a is b:
        return True
    if a.nbytes != b.nbytes or a.columns.keys() != b.columns.keys():
        return False
    return all(_same_field(a, b, name) for name in a.columns)


def _apply(doc: Document, versions: Sequence[Document], names: Sequence[str], cut: bool) -> None:
    for name in names:
        old = getattr(doc, name)
        values = [getattr(version, name) for version in versions]
        if name in NESTED:
            if old or any(values):
                setattr(doc, name, _merge_children(old, values, name == "matches", cut))
        elif isinstance(old, dict):
            setattr(doc, name, _merge_dicts(old, values))
        else:
            for value in values:
                if not _equal(old, value):
                    setattr(doc, name, value)


def _merge_dicts(old: dict[str, Any], versions: list[dict[str, Any]]) -> dict[str, Any]:
    merged = dict(old)
    for version in versions:
        for name in old.keys() - version.keys():
            merged.pop(name, None)
        for name, value in version.items():
            if name not in old:
                merged[name] = value
            elif isinstance(value, dict) and isinstance(old[name], dict):
                if isinstance(merged.get(name), dict):
                    merged[name] = _merge_dicts(old[name], [merged[name], value])
            elif not _equal(old[name], value):
                merged[name] = value
    return merged


def _merge_children(
    old: list[Document], lists: list[list[Document]], are_matches: bool, cut: bool
) -> list[Document]:
    """Children are paired by key. One that any part removed stays removed."""
    known = dict(_keyed(old, are_matches))
    versions: dict[ChildKey, list[Document]] = {key: [] for key in known}
    added: dict[ChildKey, Document] = {}
    for number, children in enumerate(lists):
        for key, child in _keyed(children, are_matches):
            if key in known:
                versions[key].append(child)
            elif (twin := added.setdefault(key, child)) is child:
                continue
            elif are_matches and child.id:
                added[key] = max(twin, child, key=lambda match: match.score)
            elif child.text == twin.text and _equal(child.blob, twin.blob):
                blank = Document()
                _apply(blank, [twin, child], list(FIELDS), cut)
                added[key] = blank
            else:
                # Two segmenters number their chunks alike, and both sets must survive.
                child.id = f"{child.id}.{number}.{len(added)}"
                added[child.key, 0] = child
    kept = {key: child for key, child in known.items() if len(versions[key]) >= len(lists)}
    names = _fields_present([*old, *(child for children in lists for child in children)])
    for key, child in kept.items():
        _apply(child, versions[key], names, cut)
    merged = kept | added
    if not cut:
        # The one branch that rearranged them decides, as it does when it alone changes a batch.
        orders = [[key for key, _ in _keyed(children, are_matches)] for children in lists]
        if len(changed := [order for order in orders if order != list(known)]) == 1:
            merged = {key: merged[key] for key in changed[0] if key in merged} | merged
    return list(merged.values())


def _keyed(children: list[Document], are_matches: bool) -> Iterator[tuple[ChildKey, Document]]:
    """Children that share an id, or have none, are told apart by their order."""
    seen: dict[Key, int] = {}
    for child in children:
        key = child.key
        seen[key] = 0 if are_matches and child.id else seen.get(key, -1) + 1
        yield (key, seen[key]), child


def _fields_present(docs: list[Document]) -> list[str]:
    sources: set[Any] = {doc._columns for doc in docs}
    if None in sources:
        return list(FIELDS)
    return list({name for source in sources for name in source.batch.columns})


def _equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return type(a) is type(b) and np.array_equal(a, b)
    return type(a) is type(b) and (a == b if not isinstance(a, list) else _equal_lists(a, b))


def _equal_lists(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(_equal, a, b))
