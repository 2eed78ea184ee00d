"""The keys of a flow file. Validation, the JSON Schema and the reference page derive from it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from flowrt.spec import values
from flowrt.spec.values import AfterFailure, Environment, Memory, Names, Size, Uses

MAX_PODS = 200
MAX_WORKERS = 256
MAX_WORKERS_OF_A_POD = 1024
MAX_INPUTS_AT_ONCE = 64
DEFAULT_CONCURRENCY, MAX_CONCURRENCY = 16, 1000

Count = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
Rows = Annotated[int, Field(ge=1, le=MAX_CONCURRENCY)]


class Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    _strict_numbers = field_validator("*", mode="wrap")(values.no_boolean_as_number)


def key(default: Any, description: str, **more: Any) -> Any:
    return Field(default, description=description, **more)


class Resources(Keys):
    """What Ray reserves for each worker of a pod."""

    cpus: float | None = key(
        None, "Cores, which are also its threads. By default none is reserved.", ge=0.01
    )
    gpus: values.Cards = key(0, "Whole cards, or a share of one such as 0.25.")
    memory: Memory | None = key(
        None, "Memory, such as `4GB`. Only `memory_limit` enforces a limit."
    )


class Placement(Keys):
    """The nodes of a Ray cluster that a pod runs on."""

    labels: values.LabelSets = key(
        ..., "Labels that a node must have. An indexer's shards take a list of them in turn."
    )
    folder: values.RemotePath | None = key(
        None, "For an indexer: the folder on each node's own disk that holds its shards."
    )

    def labels_of(self, shard: int) -> dict[str, str]:
        return self.labels[shard % len(self.labels)]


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
    memory_limit: Memory | None = key(
        None, "Resident memory, such as `2GB`, above which a worker is replaced."
    )
    py_modules: Names = key([], "Python files to import before the executor loads.")


class PodOptions(PodDefaults):
    name: values.PodName | None = key(None, "The pod's name. By default `pod0`, `pod1` and so on.")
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
    replicas: Count | Literal["auto"] = key(
        1, "Workers per shard. `auto` is one per core, or what the executor asks for."
    )
    polling: values.Polling = key(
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
    batch_tokens: int | None = key(
        None, "Most tokens in one call, as the executor counts them.", ge=1
    )
    batch_bytes: Size | None = key(
        None, "Most bytes of text, blobs and tags in one call, such as `2MB`."
    )
    batch_wait: float | None = key(
        None,
        "Seconds to wait for a batch to fill while other pods work. By default 0.2 for a pod "
        "that writes, else 0.",
        ge=0,
    )
    concurrency: Rows | None = key(
        None,
        "Calls that each worker of an `async` executor has under way at once. By default "
        "the executor's choice, else 16, or 1 if it is stateful.",
    )
    cache: Names = key(
        [], "Fields, such as `text` or `tags.sku`, by which the pod's output is kept and reused."
    )
    version: str | None = key(
        None, "Stands in for the executor's source when flowrt decides what to redo."
    )
    env: Environment = key({}, "Environment variables for this pod's workers.")
    resources: Resources = Field(
        default_factory=Resources, description="On Ray: what is reserved for each worker."
    )
    placement: Placement | Literal["gateway"] | None = key(
        None, "On Ray: the nodes that it runs on, or `gateway` for the host of the command."
    )


class FlowOptions(PodDefaults):
    prefetch: int = key(
        32,
        "Requests in flight at once. By default 32, or as many as keep every pod busy.",
        ge=1,
    )
    prefetch_on_recv: int = key(
        1, "Accepted for Jina's flows. A reply always frees one request's credit.", ge=1
    )
    prefetch_bytes: Size = key(64 << 20, "Bytes of input in flight at once, such as `64MiB`.")
    request_size: int = key(100, "Most documents in one request.", ge=1)
    read_timeout: float = key(
        60, "Seconds that reading a file may go on without progress; -1 for no limit.", ge=-1
    )
    inputs_at_once: int = key(
        1, "Named inputs of one wave that run side by side.", ge=1, le=MAX_INPUTS_AT_ONCE
    )
    input_concurrency: Rows | None = key(
        None, "Rows of one input in flight. By default as many as `prefetch` allows."
    )
    preserve_order: bool = key(False, "End each row of an input before starting the next.")
    after_failure: AfterFailure = key(
        "try", "Whether to `try` or `skip` an input that needs one with a failed row."
    )
    port_expose: int | None = key(None, "The HTTP port. By default 45678.", ge=0, le=65535)


class InputSpec(Keys):
    source: str = key(
        ...,
        "A file, a folder, a glob, an fsspec URL, `opensearch://host:port/index`, or `-` for "
        "standard input.",
    )
    collection: str = key(
        "default", "The collection that its documents go to. With `pods`, its name.", min_length=1
    )
    needs: Names = key([], "The inputs whose rows must have ended before this one starts.")
    pods: Names = key([], "Pods that take only the inputs which name them here.")
    concurrency: Rows | None = key(None, "Its rows in flight. By default `input_concurrency`.")
    preserve_order: bool | None = key(None, "The flow's `preserve_order`, for this input.")
    after_failure: AfterFailure | None = key(None, "The flow's `after_failure`, for this input.")
    include: Names = key([], "Patterns of the files to read. By default all of a known type.")
    exclude: Names = key([], "Patterns of the files and folders to leave out.")
    follow_links: bool = key(False, "Follow symbolic links that lead out of the folder.")
    records: Names = key([], "Patterns of the files in a folder that hold one document per row.")
    tags_from: str | None = key(None, "A table whose `path` column gives files further tags.")
    prune: bool = key(False, "Delete the records that have left a file that is named directly.")
    id_field: str | None = key(None, "The field with a record's id. By default `id` or `_id`.")
    text_fields: Names | None = key(
        None, "The fields with a record's text. By default `title` and `text`."
    )
    template: values.Template | None = key(
        None, "A record's text, with its fields in braces: `{name}: {summary}`."
    )
    types: dict[str, values.ColumnType] = key(
        {}, "Per field: `string`, `number`, `boolean`, `date`, or a format such as `%d/%m/%Y`."
    )
    columns: Names = key([], "The names of the columns of a table that has no header.")
    delimiter: values.Delimiter | None = key(
        None, "The character between cells. By default detected."
    )
    decimal: Literal[".", ","] | None = key(None, "The decimal mark. By default detected.")
    sheet: str | None = key(None, "The sheet of a workbook that holds the records.")
    encoding: values.Encoding | None = key(
        None, "The code page of text that is not Unicode. By default it is detected."
    )


class ReaderOptions(Keys):
    uses: Uses = key(..., "An executor that turns a file's bytes, in `blob`, into `text`.")
    with_: dict[str, Any] = key({}, "Arguments of its constructor.", alias="with")
    replicas: Count | Literal["auto"] = key(1, "Workers; `auto` is one per core.")
    timeout: float | None = key(
        None, "Seconds that it may go on without progress. By default `read_timeout`.", ge=-1
    )
    version: str | None = key(
        None, "Stands in for the executor's source when flowrt decides what to redo."
    )


# By the name of its library: an engine's class, and the extra that installs the library.
SQL_ENGINES = {
    "datafusion": ("flowrt.analytics.datafusion_engine:DataFusionEngine", "sql"),
    "duckdb": ("flowrt.analytics.duckdb_engine:DuckDBEngine", "duckdb"),
}


class SqlOptions(Keys):
    engine: Literal[*SQL_ENGINES] = key(  # type: ignore[valid-type]
        "datafusion", " or ".join(f"`{name}`" for name in SQL_ENGINES) + "."
    )
    memory: Size = key(1 << 30, "What one query may hold before it spills to disk.", ge=64 << 20)
    timeout: float = key(300, "Seconds that one query may take; -1 for no limit.", ge=-1)
    concurrency: int = key(2, "Queries that a server runs at once.", ge=1, le=16)
    tables: dict[values.TableName, str] = key(
        {}, "Further tables by name: a workspace, a snapshot, or Parquet or CSV files."
    )
    shared: Names = key([], "The tables of files that a token with a filter may read, in full.")


class FlowFile(Keys):
    jtype: Literal["Flow"] = key("Flow", "The same as the tag `!Flow`.")
    version: Literal[1, "1", "1.0"] = key(1, "The version of this format.")
    with_: FlowOptions = key({}, "Settings of the whole flow.", alias="with")
    pods: list[PodOptions] | dict[str, PodOptions | None] = key(
        ..., "The steps, as a list or as a mapping by name."
    )
    inputs: dict[str, str | InputSpec] = key(
        {}, "Sources by name, for `flowrt index` to read when given none."
    )
    readers: dict[str, str | ReaderOptions] = key(
        {}, "Executors that read the files of a pattern, such as `*.pdf`. The first match counts."
    )
    env: Environment = key({}, "Environment variables for every worker.")
    sql: SqlOptions = key({}, "The engine, limits and further tables of SQL.")


class ExecutorMetas(Keys):
    name: str | None = key(None, "A label. The pod's name is the one that counts.")
    py_modules: Names = key([], "Python files in which the executor's class may be defined.")


class ExecutorFile(Keys):
    jtype: str = key(..., "The executor's class, usually written as a tag: `!TextEncoder`.")
    with_: dict[str, Any] = key({}, "Arguments of its constructor.", alias="with")
    metas: ExecutorMetas = key(ExecutorMetas.model_construct(), "Its name and Python files.")
    py_modules: Names = key([], "The same as `metas.py_modules`.")


SECTIONS: dict[str, type[Keys]] = {
    "A flow file": FlowFile,
    "The flow's `with`": FlowOptions,
    "A pod": PodOptions,
    "A pod's `resources`": Resources,
    "A pod's `placement`": Placement,
    "An input": InputSpec,
    "A reader": ReaderOptions,
    "The flow's `sql`": SqlOptions,
    "An executor file": ExecutorFile,
}
