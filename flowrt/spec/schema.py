"""The keys of a flow file. Validation, the JSON Schema and the reference page derive from it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

MAX_PODS = 200
MAX_WORKERS = 256


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=list[str] | str)]
Count = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
Size = Annotated[ByteSize, Field(gt=0)]
Uses = str | dict[str, Any]
Polling = Annotated[Literal["ANY", "ALL", "ALL_ASYNC"], BeforeValidator(_upper)]


class Keys(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


def key(default: Any, description: str, **more: Any) -> Any:
    return Field(default, description=description, **more)


class PodDefaults(Keys):
    """Pod keys that may also stand in the flow's `with`, for every pod."""

    read_only: bool = key(False, "Refuse writes. It changes nothing on a stateless pod.")
    timeout: float | None = key(
        None,
        "Seconds that one executor call may take; -1 for no limit. Unless the executor says "
        "otherwise, 60.",
        ge=-1,
    )
    timeout_ready: int = key(
        600_000, "Milliseconds that a worker may take to start; -1 for no limit.", ge=-1
    )
    retries: int = key(3, "How often a call that raises `TransientError` is tried again.", ge=0)
    memory_limit: Size | None = key(
        None, "Resident memory, such as `2GB`, above which a worker is replaced."
    )
    py_modules: Names = key([], "Python files to import before the executor loads.")


class PodOptions(PodDefaults):
    name: str | None = key(
        None, "The pod's name. By default `pod0`, `pod1` and so on.", pattern=r"^[A-Za-z_]\w*$"
    )
    uses: Uses = key(
        "_pass",
        "`file.py:Class`, `package.module:Class`, a registered name, an executor file, an "
        "inline `!Tag`, or `_merge` for a plain join.",
    )
    with_: dict[str, Any] = key({}, "Arguments of the executor's constructor.", alias="with")
    needs: Names | None = key(
        None, "The pod or pods whose output this one takes. By default the one before it."
    )
    shards: Count | None = key(
        None,
        "Parts into which a stateful pod's data is split. By default the workspace's count, "
        "or 1. On a stateless pod it means replicas.",
    )
    replicas: Count | Literal["auto"] = key(1, "Workers per shard; `auto` is one per core.")
    polling: Polling = key(
        "ANY",
        "`ANY`: one idle worker takes a document. `ALL` or `ALL_ASYNC`: every shard does, and "
        "the parts are merged. A stateful pod always writes to one shard and searches all.",
    )
    uses_before: Uses | None = key(None, "An executor that runs once, ahead of the shards.")
    uses_after: Uses | None = key(
        None, "An executor that gets the matches of all shards, in place of the top-k cut."
    )
    batch_size: int | None = key(
        None, "Most documents, or chunks, in one call. By default the executor's choice.", ge=1
    )
    batch_wait: float | None = key(
        None,
        "Seconds to wait for a batch to fill while other pods work. By default 0.2 for a pod "
        "that writes, else 0.",
        ge=0,
    )
    concurrency: int | None = key(
        None, "Calls that each worker of an `async` executor has under way at once.", ge=1, le=1000
    )
    cache: Names = key(
        [], "Fields, such as `text` or `tags.sku`, by which the pod's output is kept and reused."
    )
    version: str | None = key(
        None, "Stands in for the executor's source when flowrt decides what to redo."
    )
    env: dict[str, str] = key({}, "Environment variables for this pod's workers.")


class FlowOptions(PodDefaults):
    prefetch: int = key(32, "Requests in flight at once.", ge=1)
    prefetch_on_recv: int = key(
        1, "Accepted for Jina's flows. A reply always frees one request's credit.", ge=1
    )
    prefetch_bytes: Size = key(64 << 20, "Bytes of input in flight at once, such as `64MiB`.")
    request_size: int = key(100, "Most documents in one request.", ge=1)
    port_expose: int | None = key(None, "The HTTP port. By default 45678.", ge=0, le=65535)


class FlowFile(Keys):
    jtype: Literal["Flow"] = key("Flow", "The same as the tag `!Flow`.")
    version: Literal[1, "1", "1.0"] = key(1, "The version of this format.")
    with_: FlowOptions = key({}, "Settings of the whole flow.", alias="with")
    pods: list[PodOptions] | dict[str, PodOptions | None] = key(
        ..., "The steps, as a list or as a mapping by name."
    )
    inputs: dict[str, str] = key({}, "Paths by name, for `flowrt index` to read when given none.")
    env: dict[str, str] = key({}, "Environment variables for every worker.")


class ExecutorMetas(Keys):
    name: str | None = key(None, "A label. The pod's name is the one that counts.")
    py_modules: Names = key([], "Python files in which the executor's class may be defined.")


class ExecutorFile(Keys):
    jtype: str = key(..., "The executor's class, usually written as a tag: `!TextEncoder`.")
    with_: dict[str, Any] = key({}, "Arguments of its constructor.", alias="with")
    metas: ExecutorMetas = key(ExecutorMetas.model_construct(), "Its name and Python files.")
    py_modules: Names = key([], "The same as `metas.py_modules`.")
