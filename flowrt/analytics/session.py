"""The coordinator of SQL: it gives a query to an engine, and feeds that engine rows."""

import contextlib
import os
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import pyarrow as pa

from flowrt import codec
from flowrt.analytics import facets, wire
from flowrt.analytics.catalog import Catalog, Sources
from flowrt.analytics.catalog import Workers as Workers
from flowrt.analytics.engines import EngineProcess, Engines, QueryError, TimeLimitError, too_large
from flowrt.analytics.fields import Measure
from flowrt.analytics.kept import Kept
from flowrt.analytics.limits import MAX_SQL_CHARACTERS
from flowrt.analytics.summary import NeedsEngineError, Summary
from flowrt.document import Document
from flowrt.errors import RunError
from flowrt.query import Query
from flowrt.spec.schema import SqlOptions

# Groups that take more than this are finished by the engine, which can spill.
MAX_SUMMARY_BYTES = 8 << 20

_KEPT_PLANS = 128
# An engine knows only the tables that a query names.
_SHOW_TABLES = re.compile(r"\s*show\s+tables[\s;]*", re.IGNORECASE)
# Advice that cannot be followed here, and excerpts of a query that has been rewritten.
_NOISE = re.compile(r'\n(Valid fields are|Column names are case|\nLINE \d+: [^\n]*"#).*', re.DOTALL)
# The names of an engine's inner layers, ahead of the message itself.
_LAYERS = re.compile(
    r"\A(.*\ncaused by\n|(DataFusion|SQL|Arrow|Schema|Execution|Compute|Cast|External) error: "
    r"|Error during planning: |(Binder|Catalog|Conversion|Invalid Input) Error: )+"
)
_SYNTAX = re.compile(r'ParserError\("(.*)"\)|TokenizerError\("(.*)"\)')


class Plan(NamedTuple):
    """A summary holds for as long as its table has the same columns."""

    summary: Summary
    table: pa.Schema
    result: pa.Schema


class Session(Sources):
    """Safe to share between threads. Without `workers`, it reads the workspace's files itself."""

    def __init__(
        self, options: SqlOptions, workspace: Path, workers: Workers | None = None
    ) -> None:
        super().__init__(options, workspace, workers)
        self.engines = Engines(options)
        # By the text of their queries.
        self.plans: Kept[Plan] = Kept(_KEPT_PLANS)

    def close(self) -> None:
        """Queries end before their tables do."""
        self.engines.close()
        super().__exit__(None, None, None)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def facets(
        self, doc: Document, query: Query, commit: int, tags: Sequence[str], size: int
    ) -> facets.Facets:
        facets.check(tags, size)
        if best := facets.best_of(doc, query):
            return facets.among(self.search(doc, best, commit), tags, size)
        return facets.among_all(self.shards(), doc, query, commit, tags, size)

    def query(
        self,
        text: str,
        tables: Mapping[str, str | os.PathLike[str]] | None = None,
        scope: dict[str, Any] | None = None,
    ) -> "Run":
        if len(text) > MAX_SQL_CHARACTERS:
            raise QueryError(f"a query may hold at most {MAX_SQL_CHARACTERS} characters")
        return Run(self, text, {n: os.fspath(path) for n, path in (tables or {}).items()}, scope)


class Run:
    """One query."""

    def __init__(
        self, session: Session, text: str, paths: Mapping[str, str], scope: dict[str, Any] | None
    ) -> None:
        self._session, self._text = session, text
        self._catalog = Catalog(session, paths, scope, self._check_alive)
        self._process: EngineProcess | None = None
        self._started, self._is_cancelled = 0.0, False

    def cancel(self) -> None:
        """From any thread."""
        self._is_cancelled = True

    @contextlib.contextmanager
    def reading(self) -> Iterator[pa.RecordBatchReader]:
        """The query goes on only as fast as its batches are taken, and ends with the block."""
        self._started = monotonic()
        with self._catalog, contextlib.closing(self._results()) as results:
            yield pa.RecordBatchReader.from_batches(next(results), filter(len, results))

    def _results(self) -> Generator[Any, None, None]:
        """The schema, then the batches."""
        self._check_alive()
        if _SHOW_TABLES.fullmatch(self._text):
            batch = pa.record_batch({"name": self._catalog.names})
            yield from (batch.schema, batch)
        elif plan := self._kept_plan() or (yield from self._in_engine(takes_summary=True)):
            table = self._catalog.opened[plan.summary.table]
            try:
                columns = plan.summary.computed(table.scan, table.schema, MAX_SUMMARY_BYTES)
            except NeedsEngineError:
                yield from self._in_engine(takes_summary=False)
            else:
                yield from (plan.result, pa.record_batch(columns, plan.result))

    def _kept_plan(self) -> Plan | None:
        plan = self._session.plans.get(self._text)
        table = plan and self._catalog.named(plan.summary.table)
        return plan if plan and table and table.aggregates and table.schema == plan.table else None

    def _in_engine(self, takes_summary: bool) -> Generator[Any, None, Plan | None]:
        """Yields the result, or returns a plan. The messages are those of engine_process.py."""
        engines, kind, plan = self._session.engines, "", None
        process = self._process = engines.take(self._check_alive)
        scans: list[Iterator[bytes]] = []
        try:
            process.send(codec.dumps([self._text.encode(errors="replace"), takes_summary]))
            while kind != "end":
                kind, first, *rest = process.receive()
                if kind == "schema":
                    yield (schema := wire.unpack_schema(first))
                elif kind == "rows":
                    yield wire.unpack_batch(first, schema)
                elif kind == "summary":
                    summary = Summary.unpacked(first)
                    table = self._catalog.opened[summary.table]
                    plan = Plan(summary, table.schema, wire.unpack_schema(rest[0]))
                    self._session.plans.put(self._text, plan)
                elif kind != "end":
                    process.send(codec.dumps(self._answer(scans, kind, first, *rest)))
                elif first is not None:
                    raise QueryError(self._explained(first, process.memory))
        finally:
            self._process = None
            engines.give_back(process, is_between_queries=kind == "end")
        return plan

    def _answer(self, scans: list[Iterator[bytes]], kind: str, first: Any, *rest: Any) -> Any:
        if kind == "next":
            return next(scans[first], None)
        if kind == "scan":
            columns, measures, where, in_order = rest
            table, measures = self._catalog.opened[first], [Measure(*each) for each in measures]
            scans.append(table.scan(columns, measures, where, in_order))
            return len(scans) - 1, next(scans[-1], None)
        name = self._catalog.search(first) if kind == "search" else first
        found = self._catalog.named(name)
        return found and (name, wire.pack_schema(found.schema), found.aggregates)

    def _check_alive(self) -> None:
        if self._is_cancelled:
            raise RunError("the query was cancelled")
        if 0 <= (seconds := self._session.options.timeout) < monotonic() - self._started:
            raise TimeLimitError(f"the query took more than {seconds:g} s")
        if (process := self._process) and process.error:
            raise process.error

    def _explained(self, message: str, memory: int) -> str:
        """An engine's own words, and what the query could have said instead."""
        if re.search("Resources exhausted|Out of Memory", message):
            return too_large(memory)
        message = _NOISE.sub("", _LAYERS.sub("", message))[:2000].rstrip()
        if found := _SYNTAX.fullmatch(message):
            return "syntax error: " + re.sub(r"\\(.)", r"\1", found[1] or found[2])
        lines = [message]
        if re.search(r"\btable (function )?'.*' not found", message):
            lines.append(f"The tables are: {', '.join(self._catalog.names)}, search('text').")
        elif re.search(r"operation List\(|destination type \w+\[\]", message):
            lines.append("For a list, use array_has(column, value) or unnest(column).")
        elif "null_aware" in message:
            lines.append("Write NOT EXISTS (SELECT 1 FROM ... WHERE a = b) in place of NOT IN.")
        elif re.search("column|field|referenced table", message, re.IGNORECASE):
            lines += self._catalog.described()
        return "\n".join(lines)
