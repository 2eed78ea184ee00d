"""A snapshot's files, in a folder or at an fsspec URL: Parquet parts, and a manifest."""

import contextlib
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import repeat
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel, Field, StringConstraints, ValidationError, field_validator

from flowrt import extras
from flowrt.errors import FlowrtError, RunError, UsageError
from flowrt.runtime.cores import usable_cores
from flowrt.snapshots import tables
from flowrt.snapshots.background import ahead
from flowrt.snapshots.slices import Columns, Slice
from flowrt.sources.places import without_secrets
from flowrt.store.database import sync
from flowrt.store.manifest import Manifest
from flowrt.store.trust import other_owner

FORMAT = 1
MANIFEST_FILE = "snapshot.json"

# A restore opens every shard, and a reader keeps a byte for each version number.
_MAX_SHARDS, _MAX_VERSION = 4096, 1 << 34
_MAX_MANIFEST_BYTES = 1 << 28
# Floats and hashes hardly shrink, and trying takes most of the time.
_INCOMPRESSIBLE = ("vector", "embedding", "digest", "content", "blob")


class Part(BaseModel):
    rows: int
    bytes: int
    sha256: str


class Contents(BaseModel):
    """The manifest. `source` is the stamp of the workspace's ledger."""

    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern=r"^\w{1,64}$")
    taken: str = Field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")
    source: int
    workspace: Manifest
    documents: int = 0
    last_version: int = Field(default=0, ge=0, le=_MAX_VERSION)
    tables: dict[Annotated[str, StringConstraints(pattern=r"^\w+$")], list[Part]] = {}

    @field_validator("workspace")
    @classmethod
    def _names_no_path(cls, manifest: Manifest) -> Manifest:
        for name, store in manifest.stores.items():
            if re.search(r"[/\0]", name) or store.holds not in ("chunks", "documents"):
                raise ValueError(f"{name!r} is no indexer's name")
            if not 0 < store.shards <= _MAX_SHARDS:
                raise ValueError(f"{name!r} must have from 1 to {_MAX_SHARDS} shards")
        return manifest


def part_name(table: str, number: int) -> str:
    return f"{table}/{number:06d}.parquet"


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class _Place:
    def __init__(self, address: str) -> None:
        self.name = without_secrets(address) if "://" in address else address
        with self._reaching(UsageError):
            try:
                self._system, root = url_to_fs(address)
            except ImportError:
                if re.match("s3a?://", address):
                    raise UsageError(f"S3 {extras.needs('s3')}") from None
                raise
        self._root = root.rstrip("/")

    @property
    def folder(self) -> Path | None:
        return Path(self._root) if isinstance(self._system, LocalFileSystem) else None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextlib.contextmanager
    def _reaching(self, kind: type[FlowrtError] = RunError) -> Iterator[None]:
        """Each file system has exceptions of its own."""
        try:
            yield
        except FlowrtError:
            raise
        except Exception as error:
            raise kind(f"{self.name}: {without_secrets(str(error) or repr(error))}") from error


class Draft(_Place):
    """A snapshot being written. It is one only once `finish` has written the manifest."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._tables: dict[str, list[Part]] = {}
        with self._reaching(UsageError):
            if self._system.isfile(self._root) or (
                self._system.exists(self._root) and self._system.ls(self._root)
            ):
                raise UsageError(
                    f"{self.name} is not empty, and a snapshot overwrites nothing. Name another."
                )

    def add(self, parts: Mapping[str, pa.Table]) -> None:
        """The next part of each of some tables."""
        for name, table in parts.items():
            self._add(name, table)

    def _add(self, name: str, table: pa.Table) -> None:
        parts, buffer = self._tables.setdefault(name, []), pa.BufferOutputStream()
        pq.write_table(
            table,
            buffer,
            compression={
                each: "zstd" for each in table.column_names if each not in _INCOMPRESSIBLE
            },
            use_dictionary=["collection", "mime_type", "input", "file", "stamp"],
            write_statistics=["collection", "id", "version"],
            write_page_checksum=True,
            # Each float counts as a value, and the usual 1,024 at a time take nearly twice as long.
            write_batch_size=1 << 16,
        )
        data = memoryview(buffer.getvalue())
        self._create(part_name(name, len(parts)), data)
        parts.append(
            Part(rows=len(table), bytes=len(data), sha256=hashlib.sha256(data).hexdigest())
        )

    def finish(self, contents: Contents) -> None:
        contents.tables = self._tables
        fields = contents.model_dump(mode="json")
        text = json.dumps(fields | {"checksum": _checksum(fields)}, indent=1) + "\n"
        self._create(MANIFEST_FILE, text.encode())

    def _create(self, name: str, data: bytes | memoryview) -> None:
        path = self._path(name)
        with self._reaching():
            if not self.folder:
                self._system.pipe_file(path, bytes(data), mode="create")
                return
            os.makedirs(folder := Path(path).parent, exist_ok=True)
            with open(path, "xb") as file:
                file.write(data)
            for each in (Path(path), folder, folder.parent):
                sync(each)


class Snapshot(_Place):
    """Opening it checks every part, so that nothing is built from half a snapshot."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        with self._reaching(UsageError):
            self.contents = self._read_manifest()
            self.manifest = self.contents.workspace
            if self.folder and (author := other_owner(self.folder / MANIFEST_FILE)):
                self.manifest.author = author
            self._names = tables.table_names(self.manifest.stores)
            self._check_parts()

    def _read_manifest(self) -> Contents:
        try:
            if self._size(MANIFEST_FILE) > _MAX_MANIFEST_BYTES:
                raise ValueError("it is too large")
            fields = json.loads(self._system.cat_file(self._path(MANIFEST_FILE)))
            if fields["format"] > FORMAT:
                raise UsageError(
                    f"{self.name}/{MANIFEST_FILE} has format {fields['format']}, but this flowrt "
                    f"reads only up to {FORMAT}. Upgrade flowrt."
                )
            if fields.pop("checksum") != _checksum(fields):
                raise ValueError("its checksum differs")
            return Contents.model_validate(fields)
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(
                f"{self.name} has no {MANIFEST_FILE}: it is no snapshot, or one that was never "
                "finished. Take one with `flowrt snapshot`."
            ) from None
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise self._damaged(MANIFEST_FILE, problem) from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise self._damaged(MANIFEST_FILE, f"is damaged: {error}") from None

    def _damaged(self, name: str, problem: str) -> UsageError:
        return UsageError(f"{self.name}/{name} {problem}. Use another copy of the snapshot.")

    def _size(self, name: str) -> int:
        """Reading a pipe or a device could take for ever."""
        path = self._path(name)
        found = self._system.info(os.path.realpath(path) if self.folder else path)
        if found["type"] != "file":
            raise self._damaged(name, "is no regular file")
        return int(found["size"] or 0)

    def _check_parts(self) -> None:
        listed, sliced = self.contents.tables, tables.schemas_of(self._names)
        for table, schema in (sliced | tables.BOOKS).items():
            parts = listed.get(table, [])
            if not parts or (table in sliced and len(parts) != len(listed["ledger"])):
                raise self._damaged(MANIFEST_FILE, f"does not list every part of `{table}`")
            names = [part_name(table, number) for number in range(len(parts))]
            with ThreadPoolExecutor(usable_cores()) as threads:
                list(threads.map(self._check_part, names, parts, repeat(schema)))

    def _check_part(self, name: str, part: Part, schema: pa.Schema) -> None:
        try:
            if (size := self._size(name)) != part.bytes:
                raise self._damaged(name, f"is damaged: its size is {size:,}, not {part.bytes:,}")
            with self._system.open(self._path(name), "rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != part.sha256:
                    raise self._damaged(name, "is damaged: its checksum differs")
                if pq.read_schema(file) != schema:
                    raise self._damaged(name, "is damaged: it has other columns")
        except FileNotFoundError:
            raise self._damaged(name, "is missing") from None
        except pa.ArrowInvalid:
            raise self._damaged(name, "is no Parquet file") from None

    def _read(self, table: str, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        path = self._path(part_name(table, number))
        with self._reaching(), self._system.open(path, "rb", cache_type="none") as file:
            part = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
            return part.read(columns, use_threads=False)

    def parts(self, table: str, columns: Sequence[str] | None = None) -> Iterator[Columns]:
        for number in range(len(self.contents.tables[table])):
            yield tables.columns_of(self._read(table, number, columns))

    def rows(self, table: str) -> Iterator[tuple[Any, ...]]:
        for columns in self.parts(table):
            yield from zip(*columns.values())

    def slices(self, stores: Sequence[str]) -> Iterator[Slice]:
        """It reads the parts of these stores, and no other's."""
        names = {store: self._names[store] for store in stores}
        read = (
            {table: self._read(table, number) for table in tables.schemas_of(names)}
            for number in range(len(self.contents.tables["ledger"]))
        )
        for number, parts in enumerate(ahead(read)):
            yield self._slice(number, parts, names)

    def _slice(self, number: int, parts: dict[str, pa.Table], names: tables.Names) -> Slice:
        piece = Slice(tables.columns_of(parts["ledger"]), {})
        versions = parts["ledger"]["version"].to_numpy()
        if not (np.diff(versions, prepend=0, append=self.contents.last_version) >= 0).all():
            raise self._damaged(part_name("ledger", number), "has a wrong version number")
        key = ["collection", "id", "version"]
        live = parts["ledger"].select(key).slice(int(versions.searchsorted(1)))
        records = tables.records_of(parts, names)
        for store, (own, _) in names.items():
            with contextlib.suppress(ValueError, TypeError):
                if parts[own].select(key) == live:
                    piece.records[store] = next(records)
            if store not in piece.records:
                raise self._damaged(part_name(own, number), "does not hold what the ledger lists")
        return piece
