"""Read a flow file, and report all of its mistakes at once."""

import glob
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flowrt.errors import FlowError, Problem, UsageError, nearest, suggest
from flowrt.spec import dialect, gql_ingest, waves, wiring
from flowrt.spec.arguments import located
from flowrt.spec.model import GATEWAY, RAY_VARIABLE, ExecutorSpec, FlowSpec, PodSpec, ReaderSpec
from flowrt.spec.parsing import parse
from flowrt.spec.schema import (
    MAX_PODS,
    MAX_WORKERS_OF_A_POD,
    ExecutorFile,
    FlowFile,
    FlowOptions,
    InputSpec,
    Placement,
    PodDefaults,
    PodOptions,
    ReaderOptions,
    Resources,
    SqlOptions,
)
from flowrt.spec.source import Place, keys_of, shown
from flowrt.spec.uses import python_files, resolve
from flowrt.spec.variables import Variables
from flowrt.store.indexer import Indexer

log = logging.getLogger("flowrt")

# These are checked key by key, so that each mistake gets its own line.
_SECTIONS = ("with", "inputs", "readers", "sql")
_EXECUTOR_KEYS = keys_of(ExecutorFile).keys()
_CACHE_FIELDS = ("id", "collection", "text", "blob", "uri", "mime_type", "tags", "embedding")


def load_spec(
    path: str | os.PathLike[str],
    variables: Mapping[str, object] | None = None,
    fallback: Mapping[str, str] | None = None,
    ray: str | None = None,
) -> FlowSpec:
    """A variable comes from `variables`, else the environment, else `fallback`."""
    if Path(path).is_dir():
        raise UsageError(f"{path} is a folder. Name a flow first, such as flows/index.yml.")
    if not Path(path).is_file():
        raise UsageError(f"the flow {path} does not exist. `flowrt init` creates the shipped ones.")
    problems: list[Problem] = []
    root = parse(Path(path), Variables(variables or {}, fallback or {}), problems)
    source = root.source
    if isinstance(source.value, dict):
        if source.value.get("jtype", "Flow") != "Flow" and source.value.keys() <= _EXECUTOR_KEYS:
            root.report("this is an executor's file, not a flow. Name it in a pod's `uses`")
            raise FlowError(problems)
        dialect.translate_flow(source.value, root)
        gql_ingest.translate_flow(source.value, root)
    if not isinstance(source.value, dict) or not source.value.get("pods"):
        if isinstance(source.value, dict):
            root.validate(FlowFile, source.value | {"pods": []})
        root["pods"].report(
            "a flow needs at least one pod under `pods`, as in `- uses: TextEncoder`"
        )
        raise FlowError(problems)
    file = root.validate(FlowFile, source.value | {"pods": []} | dict.fromkeys(_SECTIONS))
    options = root["with"].validate(FlowOptions, source.value.get("with"))
    entries = _entries(source.value["pods"], root["pods"], options)
    needs = wiring.wire(entries)
    modules = python_files(options.py_modules, root["with"]["py_modules"])
    pods = {name: _pods(name, *entries[name], needs[name], modules) for name in entries}
    order = wiring.in_order(entries, needs)
    inputs = {name: _input(name, value, place) for name, value, place in _section(root, "inputs")}
    waves.check_needs(inputs, root["inputs"])
    waves.check_pods(inputs, pods, root["inputs"])
    readers = [_reader(*each, modules) for each in _section(root, "readers")]
    sql = _sql(source.value.get("sql"), root["sql"])
    if problems:
        raise FlowError(problems)
    flat = _flatten([waves.assigned(name, pods[name], inputs, options) for name in order], order)
    wiring.check_order(flat, entries)
    if problems:
        raise FlowError(problems)
    _note_typos(source.variables)
    values = source.variables.values
    given = {name: values[name] for name in (*(fallback or ()), *source.variables.given)}
    ray, read = ray or os.environ.get(RAY_VARIABLE) or None, tuple(filter(None, readers))
    used = frozenset(source.variables.used)
    return FlowSpec(source.path, options, flat, inputs, file.env, given, read, sql, ray, used)


def _note_typos(variables: Variables) -> None:
    """An unused variable is no error, since it may be meant for the workspace's other flow."""
    for name in variables.given.keys() - variables.used:
        if close := nearest(name, variables.used - variables.given.keys()):
            log.warning("note: the flow has no variable `%s`. Did you mean `%s`?", name, close)


def _flatten(chains: list[list[PodSpec]], names: list[str]) -> tuple[PodSpec, ...]:
    """Whoever needs a pod takes the output of the end of its chain."""
    ends = {name: chain[-1].name for name, chain in zip(names, chains)}
    for chain in chains:
        chain[0] = replace(chain[0], needs=tuple(ends.get(each, each) for each in chain[0].needs))
    return tuple(pod for chain in chains for pod in chain)


def _section(root: Place, name: str) -> list[tuple[str, Any, Place]]:
    section = root.source.value.get(name) or {}
    if not isinstance(section, dict):
        root[name].report(f"`{name}` must be a mapping, with one `name: value` on each line")
        return []
    return [(key, value, root[name][key]) for key, value in section.items()]


def _input(name: str, value: Any, place: Place) -> InputSpec:
    keys = value if isinstance(value, dict) else {"source": value}
    spec = place.validate(InputSpec, keys, source="-")
    if spec.pods and "collection" not in spec.model_fields_set:
        spec = spec.model_copy(update={"collection": name})
    if spec.template and spec.text_fields:
        place["template"].report("give either `template` or `text_fields`, not both")
    paths = {
        key: _location(written, place)
        for key in ("source", "tags_from")
        if (written := getattr(spec, key))
    }
    return spec.model_copy(update=paths)


def _sql(value: Any, place: Place) -> SqlOptions:
    options = place.validate(SqlOptions, value)
    for name in options.tables.keys() & {"documents", "chunks"}:
        place["tables"][name].report(f"`{name}` is the workspace's own table; choose another name")
    for name in set(options.shared) - options.tables.keys():
        place["shared"].report(f"there is no table `{name}`. {suggest(name, options.tables)}")
    tables = {name: _location(path, place) for name, path in options.tables.items()}
    return options.model_copy(update={"tables": tables})


def _location(written: str, place: Place) -> str:
    if written == "-" or "://" in written:
        return written
    path = place.path(written)
    if glob.has_magic(written) and not path.exists():
        # Brackets in the name of the flow's own folder are no part of the pattern.
        return os.path.join(glob.escape(str(place.source.path.parent)), os.path.expanduser(written))
    return str(path)


def _reader(pattern: str, value: Any, place: Place, modules: list[str]) -> ReaderSpec | None:
    is_long = isinstance(value, dict) and "jtype" not in value
    options = place.validate(ReaderOptions, value if is_long else {"uses": value}, uses="_pass")
    arguments = located(options.with_, place["with"])
    executor = resolve(options.uses, place["uses"], arguments, modules, options.version)
    if options.uses in dialect.JOINS or (executor and executor.stateful):
        place["uses"].report("a reader is an executor whose `process` turns `blob` into `text`")
    return ReaderSpec(pattern, executor, options) if executor else None


def _entries(pods: Any, place: Place, flow: FlowOptions) -> wiring.Entries:
    if not isinstance(pods, list | dict) or (
        isinstance(pods, dict) and isinstance(pods.get("uses"), str)
    ):
        place.report("`pods` must be a list. Start each pod with `- `, as in `- uses: TextEncoder`")
        return {}
    if len(pods) > MAX_PODS:
        place.report(f"a flow may have at most {MAX_PODS} pods")
        return {}
    inherited = flow.model_fields_set & PodDefaults.model_fields.keys() - {"py_modules"}
    defaults = {name: value for name, value in flow if name in inherited}
    entries: dict[str, tuple[PodOptions, Place]] = {}
    for step, pod in pods.items() if isinstance(pods, dict) else enumerate(pods):
        here, keys = place[step], {"name": step} if isinstance(step, str) else {}
        if not isinstance(pod, dict | None):
            here.report(f"expected keys and values here, such as `uses: {shown(pod)}`")
        elif pod:
            keys |= pod
        if keys.get("uses", "") is None and here["uses"].trail not in here.source.written:
            here["uses"].report("`uses` is empty. Name an executor, or `_merge` for a plain join")
        options = here.validate(PodOptions, defaults | keys)
        # A name that was refused still counts, so that those who need it are not reported too.
        name = options.name or str(keys.get("name") or f"pod{len(entries)}")
        if name in entries or name == GATEWAY:
            here["name"].report(f"the name `{name}` is taken; give this pod another")
        else:
            entries[name] = options, here
    return entries


def _check_fit(options: PodOptions, executor: ExecutorSpec, place: Place) -> None:
    """Report the keys that this kind of executor cannot honour."""
    if (options.concurrency or 1) > 1 and not executor.cls.is_async():
        place["concurrency"].report(
            "`concurrency` needs an executor with `async def` methods; use `replicas` for this one"
        )
    if (
        options.replicas != "auto"
        and options.replicas * (options.shards or 1) > MAX_WORKERS_OF_A_POD
    ):
        place["replicas"].report(f"`shards` times `replicas` may be at most {MAX_WORKERS_OF_A_POD}")
    if options.cache and executor.stateful:
        place["cache"].report("`cache` works only on a stateless pod")
    for name in options.cache:
        if name not in _CACHE_FIELDS and not name.startswith("tags."):
            place["cache"].report(f"`{name}` is no field. {suggest(name, _CACHE_FIELDS)}")


def _check_placement(options: PodOptions, executor: ExecutorSpec, place: Place) -> None:
    placement = options.placement if isinstance(options.placement, Placement) else None
    if not placement:
        if options.resources.model_fields_set and (executor.stateful or options.placement):
            place["resources"].report(
                "this pod stays on the gateway's host, where Ray reserves nothing for it; "
                "remove `resources`"
            )
    elif issubclass(executor.cls, Indexer):
        if not placement.folder:
            place["placement"].report("name the `folder` on those nodes that is to hold the shards")
    elif executor.stateful:
        place["placement"].report("of stateful pods, only an indexer can leave the gateway's host")
    elif placement.folder or len(placement.labels) > 1:
        place["placement"].report("only an indexer takes a `folder`, or a list of `labels`")


def _pods(
    name: str, options: PodOptions, place: Place, needs: tuple[str, ...], modules: list[str]
) -> list[PodSpec]:
    """A pod, between its `uses_before` and `uses_after`."""
    modules = modules + python_files(options.py_modules, place["py_modules"])
    arguments = located(options.with_, place["with"])
    executor = resolve(options.uses, place["uses"], arguments, modules, options.version)
    if executor:
        _check_fit(options, executor, place)
        _check_placement(options, executor, place)
    is_home = options.placement == "gateway"
    single = options.model_copy(
        update={"shards": None, "replicas": 1, "polling": "ANY", "batch_size": None}
        | {"resources": Resources(), "placement": "gateway" if is_home else None}
    )
    before, after = (
        resolve(uses, place[key], {}, modules, options.version) if uses else None
        for key, uses in (("uses_before", options.uses_before), ("uses_after", options.uses_after))
    )
    pods = []
    if before:
        pods.append(PodSpec(f"{name}.before", needs, before, single, str(place)))
        needs = (f"{name}.before",)
    pods.append(PodSpec(name, needs, executor, options, str(place), after is not None))
    if after:
        pods.append(PodSpec(f"{name}.after", (name,), after, single, str(place)))
    return pods
