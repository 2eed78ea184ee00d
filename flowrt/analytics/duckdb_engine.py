"""DuckDB. Its own parser says which tables a query names, and what shards can aggregate."""

import contextlib
import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from flowrt.analytics.engine import READ_ONLY, Engine, LazyTable, Tables
from flowrt.analytics.fields import Measure, quoted

Node = dict[str, Any]

_BATCH_ROWS = 2048
# Other table functions read files, or change the connection for later queries.
_TABLE_FUNCTIONS = ("search", "unnest", "range", "generate_series", "json_each", "json_tree")
# With only these, a row's part in the result depends on nothing but the columns that are named.
_PLAIN = {"COLUMN_REF", "CONSTANT", "FUNCTION", "COMPARISON", "CONJUNCTION", "OPERATOR"}
_PLAIN |= {"CAST", "CASE", "BETWEEN", "TYPE"}


class DuckDBEngine(Engine):
    def __init__(self, memory: int, spill: Path, threads: int) -> None:
        settings: dict[str, Any] = {
            "memory_limit": f"{memory}B",
            "temp_directory": str(spill),
            "threads": threads,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
        self._db = duckdb.connect(config=settings)
        # Without it, a spilled sort merges 122,880 rows at once, however long they are.
        self._db.execute("PRAGMA verify_parallelism")
        self._db.execute(
            "SET TimeZone = 'UTC'; SET enable_progress_bar = false;"
            "SET enable_external_access = false; SET lock_configuration = true"
        )
        sql = """
            SELECT function_name FROM duckdb_functions() GROUP BY 1
            HAVING bool_and(function_type = 'scalar' AND stability <> 'VOLATILE')
        """
        self._row_functions = {name for (name,) in self._db.execute(sql).fetchall()}
        self._registered: dict[str, LazyTable] = {}

    @contextlib.contextmanager
    def run(self, query: str, tables: Tables) -> Iterator[pa.RecordBatchReader]:
        try:
            tree = self._parsed(query)
            if self._open_tables(tree, tables):
                query = self._text(tree)
            relation = self._db.sql(query)
            names = relation.columns
            if self._move_to_shards(tree):
                with contextlib.suppress(duckdb.Error):
                    moved = self._db.sql(self._text(tree))
                    relation = moved if moved.types == relation.types else relation
            with relation.to_arrow_reader(_BATCH_ROWS) as reader:
                schema = pa.schema(zip(names, reader.schema.types))
                batches = (batch.rename_columns(names) for batch in reader)
                yield pa.RecordBatchReader.from_batches(schema, batches)
        finally:
            while self._registered:
                self._db.unregister(self._registered.popitem()[0])

    def _value(self, function: str, argument: str) -> Any:
        return self._db.execute(f"SELECT {function}(?)", [argument]).fetchall()[0][0]

    def _parsed(self, query: str) -> Node:
        tree: Node = json.loads(self._value("json_serialize_sql", query))
        if tree["error"] and tree["error_type"] == "parser":
            raise ValueError(tree["error_message"])
        if tree["error"] or len(tree["statements"]) != 1:
            raise ValueError(READ_ONLY)
        return tree

    def _text(self, tree: Node) -> str:
        return str(self._value("json_deserialize_sql", json.dumps(tree)))

    def _register(self, name: str, table: LazyTable) -> None:
        self._db.register(name, table)
        self._registered[name] = table

    def _stand_in(self, node: Node, table: LazyTable, alias: str) -> None:
        name = f"#{len(self._registered)}"
        self._register(name, table)
        new = self._parsed(f'FROM "{name}"')["statements"][0]["node"]["from_table"]
        new |= {key: node[key] for key in ("sample", "column_name_alias")}
        new["alias"] = node["alias"] or alias
        node.clear()
        node.update(new)

    def _open_tables(self, tree: Node, tables: Tables) -> bool:
        """Returns whether the tree has changed."""
        changed, own = False, _own_tables(tree)
        for node in list(_nodes(tree)):
            if node.get("type") in ("BASE_TABLE", "SHOW_REF"):
                name = node["table_name"].strip('"').lower()
                if name not in self._registered and (table := tables.named(name)) is not None:
                    self._register(name, table)
                elif node["type"] == "BASE_TABLE" and name not in (*self._registered, *own):
                    raise ValueError(f"table '{node['table_name']}' not found")
            elif node.get("type") == "TABLE_FUNCTION":
                name = node["function"].get("function_name", "").lower()
                if name not in _TABLE_FUNCTIONS:
                    raise ValueError(f"table function '{name}' not found")
                if name == "search":
                    arguments = list(map(_literal, node["function"]["arguments"]))
                    self._stand_in(node, tables.search(arguments), name)
                    changed = True
        return changed

    def _move_to_shards(self, tree: Node) -> bool:
        """Change each SELECT that can, so that it computes its aggregates from measures."""
        changed, own = False, _own_tables(tree)
        for select in [node for node in _nodes(tree) if node.get("type") == "SELECT_NODE"]:
            source = select["from_table"]
            name = source.get("table_name", "").lower()
            if source["type"] != "BASE_TABLE" or name in own or name not in self._registered:
                continue
            table, alias = self._registered[name], (source["alias"] or name).lower()
            is_whole = not (select["sample"] or source["sample"] or source["column_name_alias"])
            if is_whole and (calls := self._aggregates(select, table, alias)):
                for call, measures in calls:
                    new = self._parsed(f"SELECT {_finished(measures)}")["statements"][0]["node"]
                    replacement = copy.deepcopy(new["select_list"][0]) | {"alias": call["alias"]}
                    call.clear()
                    call.update(replacement)
                measures = [each for _, measures in calls for each in measures]
                self._stand_in(source, table.with_measures(measures), name)
                changed = True
        return changed

    def _aggregates(
        self, select: Node, table: LazyTable, alias: str
    ) -> list[tuple[Node, list[Measure]]]:
        """Every aggregate of a SELECT, or none if anything in it needs single rows."""
        calls, columns = [], {name.lower(): name for name in table.schema.names}
        parts = [part for key, part in select.items() if key not in ("from_table", "cte_map")]
        for node in (each for each in _nodes(parts) if "class" in each):
            if node["class"] not in _PLAIN or _path(node) == [alias]:
                return []
            if node["class"] != "FUNCTION" or node["function_name"] in self._row_functions:
                continue
            paths = [_path(each["expression"]) for each in node["arguments"]]
            measures = None
            if node["function_name"] == "count_star":
                measures = table.measures_for("count", None)
            elif len(paths) == 1 and paths[0] and paths[0][:-1] in ([], [alias]):
                measures = table.measures_for(node["function_name"], columns.get(paths[0][-1], ""))
            if not measures or node["distinct"] or node["filter"] or node["order_bys"]["orders"]:
                return []
            calls.append((node, measures))
        return calls


def _nodes(value: object) -> Iterator[Node]:
    pending = [value]
    for each in pending:
        if isinstance(each, dict):
            pending += each.values()
            yield each
        elif isinstance(each, list):
            pending += each


def _own_tables(tree: Node) -> set[str]:
    """The names that WITH defines."""
    maps = (node["cte_map"]["map"] for node in _nodes(tree) if "cte_map" in node)
    return {entry["key"].lower() for entries in maps for entry in entries}


def _path(node: Node) -> list[str]:
    return [name.lower() for name in node.get("column_names", ())]


def _literal(argument: Node) -> object:
    literal = argument["expression"].get("literal", {})
    if argument["name"] or literal.get("kind") not in ("STRING", "INTEGER"):
        return None
    return int(literal["text"]) if literal["kind"] == "INTEGER" else literal["text"]


def _finished(measures: list[Measure]) -> str:
    first, *rest = (quoted(each.name) for each in measures)
    if rest:
        return f"sum({first}) / sum({rest[0]})"
    if measures[0].operation == "count":
        return f"CAST(coalesce(sum({first}), 0) AS BIGINT)"
    return f"{measures[0].operation}({first})"
