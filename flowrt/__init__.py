"""A dataflow runtime for indexing and search."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flowrt.errors import (
    DocumentError,
    FatalError,
    FlowError,
    FlowrtError,
    PermanentError,
    RunError,
    TransientError,
    UsageError,
    WorkspaceError,
)

if TYPE_CHECKING:
    from flowrt.document import Document
    from flowrt.executor import Context, Encoder, Executor
    from flowrt.flow import Flow
    from flowrt.query import Query

__all__ = [
    "Context",
    "Document",
    "DocumentError",
    "Encoder",
    "Executor",
    "FatalError",
    "Flow",
    "FlowError",
    "FlowrtError",
    "PermanentError",
    "Query",
    "RunError",
    "TransientError",
    "UsageError",
    "WorkspaceError",
]

# Loaded on first use, so that `flowrt --help` and the workers import only what they need.
_MODULES = {
    "Context": "executor",
    "Document": "document",
    "Encoder": "executor",
    "Executor": "executor",
    "Flow": "flow",
    "Query": "query",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'flowrt' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"flowrt.{_MODULES[name]}"), name)
        return value
