"""Find executor classes and build them, the same way in the gateway and in a worker."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, UnionType
from typing import Any, Union, get_args, get_origin

from flowrt.errors import UsageError, nearest, suggest
from flowrt.executor import Executor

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
    classes = executors_in(load_module(module))
    if name not in classes:
        where = Path(module).name
        raise UsageError(f"{where} has no Executor subclass `{name}`. {suggest(name, classes)}")
    check_hooks(classes[name])
    return classes[name]


def check_hooks(cls: type[Executor]) -> None:
    """Refuse a class whose code would never run, and so let every document pass unchanged."""
    for hook in _WORK:
        if inspect.isgeneratorfunction(method := getattr(cls, hook)) or inspect.isasyncgenfunction(
            method
        ):
            raise UsageError(
                f"{cls.__name__}.{hook} must not yield. Change documents in place, and set "
                "`doc.chunks` to make several of one."
            )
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
