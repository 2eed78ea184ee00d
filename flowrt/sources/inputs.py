"""From what a user names to the inputs of a run."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from pydantic import ValidationError

from flowrt.errors import UsageError, suggest
from flowrt.sources.local_files import Folder, local_place
from flowrt.sources.places import Place
from flowrt.sources.remote_place import RemotePlace
from flowrt.sources.search_index import SearchIndex
from flowrt.spec.schema import InputSpec
from flowrt.spec.source import explain
from flowrt.spec.waves import waves_of


def _manual(url: str) -> Place:
    if url != "flowrt://manual":
        raise UsageError(f"the input {url} does not exist. Try flowrt://manual.")
    return Folder(str(files("flowrt_manual")), "*.md")


# The kinds of source, by how their URLs start. Any other scheme is left to fsspec.
SCHEMES: dict[str, Callable[[str], Place]] = {
    "flowrt": _manual,
    **dict.fromkeys(("opensearch", "opensearch+http", "opensearch+https"), SearchIndex),
    **dict.fromkeys(("elasticsearch", "elasticsearch+http", "elasticsearch+https"), SearchIndex),
}


@dataclass(frozen=True, eq=False)
class Input:
    """The ledger knows it by `name`. A file's id is `prefix` and its path below the place."""

    name: str
    prefix: str
    spec: InputSpec
    place: Place


def resolve_inputs(
    given: Sequence[str], declared: Mapping[str, InputSpec], settings: Mapping[str, Any]
) -> list[Input]:
    """Each of `given` is a source, `NAME=SOURCE`, or the name of one of the flow's inputs.

    `settings` are keys of InputSpec, and hold for every input.
    """
    if not given and not declared:
        raise UsageError("name a file or folder to read, or add `inputs` to the flow")
    if isinstance(given, str):
        given = [given]
    named = [_named(os.fspath(each), declared) for each in given] or list(declared.items())
    inputs: dict[str, Input] = {}
    for name, spec in named:
        if spec.pods and settings.get("collection", spec.collection) != spec.collection:
            raise UsageError(f"`{name}` has pods of its own, so only the flow sets its collection")
        new = make_input(name, _with_settings(spec, settings))
        first = inputs.setdefault(new.name, new)
        if not name and "://" in spec.source and first.spec.source != spec.source:
            raise UsageError(
                f"two inputs have the address {new.name}, since a query or password is no part "
                "of it. Give each a name, as in NAME=URL."
            )
        if (first.place.address, first.place.url) != (new.place.address, new.place.url):
            raise UsageError(f"two inputs are named `{new.name}`; give each a name of its own")
    wave = {name: number for number, names in enumerate(waves_of(declared)) for name in names}
    return sorted(inputs.values(), key=lambda each: wave.get(each.name, 0))


def _named(written: str, declared: Mapping[str, InputSpec]) -> tuple[str, InputSpec]:
    found = re.fullmatch(r"([\w-]+)=(.+)", written)
    if found and not os.path.exists(written):
        name, source = found[1], found[2]
        return name, declared.get(name, InputSpec(source="-")).model_copy(update={"source": source})
    if written in declared:
        spec = declared[written]
        if not os.path.exists(written) or os.path.realpath(written) == spec.source:
            return written, spec
    return "", InputSpec.model_construct(source=written)


def _with_settings(spec: InputSpec, settings: Mapping[str, Any]) -> InputSpec:
    if not settings:
        return spec
    for name in settings.keys() - InputSpec.model_fields.keys():
        raise UsageError(f"an input has no `{name}`. {suggest(name, InputSpec.model_fields)}")
    try:
        checked = InputSpec.model_validate({**settings, "source": "-"})
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"`{first['loc'][0]}` is {first['input']!r}: {explain([first])}") from None
    changes = {name: getattr(checked, name) for name in settings}
    changes["types"] = spec.types | checked.types
    if checked.text_fields:
        changes["template"] = None
    if checked.tags_from and "://" not in checked.tags_from:
        changes["tags_from"] = os.path.realpath(checked.tags_from)
    return spec.model_copy(update=changes)


def make_input(name: str, spec: InputSpec) -> Input:
    """An input with no name goes by its address."""
    scheme, is_url, _ = spec.source.partition("://")
    if is_url:
        place = SCHEMES.get(scheme, RemotePlace)(spec.source)
    else:
        place = local_place(spec.source, spec.follow_links)
    return Input(name or place.name, name or place.root_name, spec, place)
