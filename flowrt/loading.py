"""Find executor classes and build them, the same way in the gateway and in a worker."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, UnionType
from typing import Any, Union, get_args, get_origin

from flowrt.errors import UsageError, nearest, suggest
from flowrt.executor import Encoder, Executor

_UNIONS = (Union, UnionType)
_WORK = ("process", "process_batch", "search", "index", "delete", "delete_documents")
_loaded: dict[tuple[Path, bytes], ModuleType] = {}


@dataclass(frozen=True)
class Recipe:
    """How to build an executor, as plain data.

    `module` is a module's name or a Python file's path. `typed` names the arguments, such as
    paths and enums, that must be rebuilt from their plain form.
    """

    module: str
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    typed: tuple[str, ...] = ()
    py_modules: tuple[str, ...] = ()

    def build(self) -> Executor:
        for path in self.py_modules:
            load_module(path)
        cls = load_class(self.module, self.name)
        arguments = dict(self.arguments)
        if self.typed:
            hints = parameters(cls)
            arguments |= {n: _rebuild(hints[n].annotation, arguments[n]) for n in self.typed}
        return cls(**arguments)


def takes_path(annotation: Any) -> bool:
    return annotation is Path or (
        get_origin(annotation) in _UNIONS and Path in get_args(annotation)
    )


def _rebuild(annotation: Any, plain: Any) -> Any:
    if takes_path(annotation) and isinstance(plain, str):
        return Path(plain)
    from pydantic import TypeAdapter

    return TypeAdapter(annotation).validate_python(plain)


def load_class(module: str, name: str) -> type[Executor]:
    classes = executors_in(loaded := load_module(module))
    if name not in classes:
        is_class = isinstance(vars(loaded).get(name), type)
        fix = f"Write `class {name}(flowrt.Executor)`." if is_class else suggest(name, classes)
        raise UsageError(f"{Path(module).name} has no Executor subclass `{name}`. {fix}")
    check_class(classes[name])
    return classes[name]


def check_class(cls: type[Executor]) -> None:
    """Refuse a class that would fail on every document, or let every one pass unchanged."""
    _check_attributes(cls)
    for name, method in inspect.getmembers(Encoder if issubclass(cls, Encoder) else Executor):
        if inspect.isroutine(method) and not name.startswith("_"):
            _check_override(cls, name, method)
    _check_that_it_works(cls)


def _check_attributes(cls: type[Executor]) -> None:
    if cls.level not in ("documents", "chunks"):
        raise UsageError(f'{cls.__name__}.level must be "documents" or "chunks"')
    for name, value in (("media_types", cls.media_types), ("tuning", cls.tuning)):
        # As of `frozenset("key")`.
        if len(value) > 2 and all(len(each) == 1 for each in value):
            raise UsageError(f'{cls.__name__}.{name} must hold whole names, as in `("name",)`')


def _check_override(cls: type[Executor], name: str, base: Callable[..., Any]) -> None:
    own = getattr(cls, name)
    if not (inspect.isfunction(own) or inspect.ismethod(own)):
        return
    if name in _WORK and (inspect.isgeneratorfunction(own) or inspect.isasyncgenfunction(own)):
        raise UsageError(
            f"{cls.__name__}.{name} must not yield. Change documents in place, and set "
            "`doc.chunks` to make several of one."
        )
    declared = [
        n for n, each in inspect.signature(base).parameters.items() if each.default is each.empty
    ]
    given = [each for each in declared if each != "self"]
    is_plain = inspect.isfunction(inspect.getattr_static(cls, name))
    takes_self = is_plain and "self" in declared
    try:
        inspect.signature(own, follow_wrapped=False).bind(*given, *["self"] * takes_self)
    except TypeError:
        first, mark = ("self", "") if "self" in declared else ("cls", "@classmethod ")
        wanted = f"{mark}def {name}({', '.join([first, *given])})"
        raise UsageError(f"{cls.__name__}.{name} must be written `{wanted}`") from None


def _check_that_it_works(cls: type[Executor]) -> None:
    is_bare = issubclass(cls, Encoder) and cls.encode is Encoder.encode
    if is_bare and cls.process_batch is Encoder.process_batch and cls.search is Encoder.search:
        raise UsageError(f"{cls.__name__} must define `encode(self, docs, queries)`")
    if any(map(cls.overrides, _WORK)):
        return
    for name, _ in inspect.getmembers(cls, inspect.isfunction):
        if name.startswith("_") or hasattr(Executor, name):
            continue
        # It may only be a helper of `open`.
        if nearest(name, _WORK) or not cls.overrides("open"):
            advice = "Subclass `Encoder`." if name == "encode" else suggest(name, _WORK)
            raise UsageError(
                f"{cls.__name__} defines `{name}`, but no method that gets documents. {advice}"
            )


def executors_in(module: ModuleType) -> dict[str, type[Executor]]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type)
        and issubclass(value, Executor)
        and value.__module__ != Executor.__module__
    }


def load_module(module: str) -> ModuleType:
    if not module.endswith(".py"):
        return importlib.import_module(module)
    path = Path(module)
    source = path.read_bytes()
    if (path, source) not in _loaded:
        _loaded[path, source] = _run_file(path, source)
    return _loaded[path, source]


def _run_file(path: Path, source: bytes) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # The file's own name lets process pools import it, unless another module has that name.
    name = path.stem.replace(".", "_")
    found = None if name in sys.modules else importlib.util.find_spec(name)
    if found is None or found.origin != str(path):
        name = f"_flowrt_{len(_loaded)}_{name}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def parameters(cls: type[Executor]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(cls, eval_str=True).parameters)
    except NameError:
        # An annotation names something that is imported only for type checkers.
        found = inspect.signature(cls).parameters
        return {name: each.replace(annotation=Any) for name, each in found.items()}
