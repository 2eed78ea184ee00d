"""Types of columns, outside tables, formats and refusals, on each engine."""

import csv
import datetime as dt
import io
import re
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowrt import Document, Flow
from flowrt.analytics import output
from flowrt.errors import UsageError
from support import FLOWRT, ROOT, Project

BIG = (1 << 63) - 1
FORMULAS = ["=1+1", "+1", "-1+cmd", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\n=1"]
# By tag: its values in two documents, then its column's name, type and values.
CASES = {
    "whole": ([1, BIG], "whole", pa.int64(), [1, BIG]),
    "same": ([BIG, BIG], "same", pa.int64(), [BIG, BIG]),
    "huge": ([1, BIG + 2], "huge", pa.string(), ["1", str(BIG + 2)]),
    "real": ([1, 0.5], "real", pa.float64(), [1.0, 0.5]),
    "flag": ([True, None], "flag", pa.bool_(), [True, None]),
    "born": (["1969-12-31", None], "born", pa.date32(), [dt.date(1969, 12, 31), None]),
    "seen": (
        ["2024-01-02", "2024-01-02T03:00:00+02:00"],
        "seen",
        pa.timestamp("us"),
        [dt.datetime(2024, 1, 2), dt.datetime(2024, 1, 2, 1)],
    ),
    "mixed": ([[7, True], "x"], "mixed", pa.list_(pa.string()), [["7", "true"], ["x"]]),
    "many": ([[2, 1, 2], []], "many", pa.list_(pa.int64()), [[1, 2], None]),
    "owner": ([{"name": "a"}, {}], "owner.name", pa.string(), ["a", None]),
    "uri": (["x", "y"], "tags.uri", pa.string(), ["x", "y"]),
    'Odd "one"': ([1, 2], 'Odd "one"', pa.int64(), [1, 2]),
}  # fmt: skip


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    tags = [{name: case[0][n] for name, case in CASES.items()} for n in (0, 1)]
    with Flow.load(project.index_flow, project.workspace) as flow:
        flow.index(Document(id=str(n), text="One. Two.", tags=tags[n]) for n in (0, 1))
    project.run("snapshot", "taken")
    return project


@pytest.fixture(scope="module")
def flow(built, engine, querying):
    with querying(built, engine=engine) as flow:
        yield flow


def values(flow, query, **tables):
    return [tuple(row.values()) for row in flow.sql(query, tables).to_pylist()]


def test_tags_become_typed_columns(flow):
    table = flow.sql("SELECT * FROM documents ORDER BY id")
    for _, name, kind, wanted in CASES.values():
        assert (table[name].type, table[name].to_pylist()) == (kind, wanted)
    assert values(flow, 'SELECT sum("Odd ""one""") FROM documents WHERE "Odd ""one""" > 1') == [
        (2,)
    ]
    assert values(flow, "SELECT max(whole), avg(same) FROM documents") == [(BIG, float(BIG))]
    query = "SELECT chunk_number, chunk_id, text FROM chunks WHERE id = '1' ORDER BY 1"
    assert [(n, id, text.strip(".")) for n, id, text in values(flow, query)] == [
        (0, "1#0", "One"),
        (1, "1#1", "Two"),
    ]


@pytest.mark.parametrize("source", ["documents", "documents JOIN (SELECT 1) x ON true"])
def test_a_sum_beyond_64_bits_is_never_wrong(flow, source):
    try:
        assert values(flow, f"SELECT sum(same) FROM {source}") == [(2 * BIG,)]
    except UsageError as error:
        assert "out of range" in str(error) or "overflow" in str(error).lower()
    assert values(flow, f"SELECT sum(CAST(same AS DECIMAL(38, 0))) FROM {source}") == [(2 * BIG,)]


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("SELECT whole - 1 + 1 FROM documents WHERE whole > 1", [BIG]),
        ("SELECT CAST(whole AS DECIMAL(38, 0)) * 2 FROM documents WHERE whole > 1", [2 * BIG]),
        ("SELECT whole * 2 FROM documents WHERE whole % 7 = 1", [2]),
        ("SELECT CASE WHEN whole < 9 THEN whole * 2 ELSE 0 END FROM documents", [0, 2]),
        ("SELECT 7 / (whole - 1) * 0 FROM documents WHERE whole % 7 <> 1", [0]),
        ("SELECT coalesce(whole, whole * 2) FROM documents", [1, BIG]),
        ("SELECT sum(whole) FILTER (WHERE whole < 9) FROM documents", [1]),
        ("SELECT (born - born) * 2 FROM documents WHERE flag", [0]),
        (
            "WITH RECURSIVE r AS (SELECT 0 AS n UNION ALL SELECT m + 1 FROM "
            "(SELECT DISTINCT unnest([n, n]) AS m FROM r) x WHERE m < 2) SELECT n FROM r",
            [0, 1, 2],
        ),
        ("SELECT whole FROM documents EXCEPT ALL SELECT same FROM documents", [1]),
        ("SELECT same FROM documents EXCEPT ALL SELECT same FROM documents", []),
        (
            "SELECT same FROM documents EXCEPT ALL SELECT whole FROM documents WHERE whole = 1",
            [BIG] * 2,
        ),
        ("SELECT same FROM documents INTERSECT ALL SELECT same FROM documents", [BIG] * 2),
        ("SELECT same FROM documents INTERSECT SELECT whole FROM documents", [BIG]),
    ],
)
def test_values_near_the_limits_are_answered(flow, query, wanted):
    assert sorted(value for (value,) in values(flow, query)) == wanted


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("SELECT whole + 1 FROM documents WHERE whole > 1", [BIG + 1]),
        ("SELECT -(-same - 1) FROM documents", [BIG + 1] * 2),
        ("SELECT CAST(2147483647 AS INT) + CAST(1 AS INT)", [1 << 31]),
        ("SELECT rank() OVER (ORDER BY same) - rank() OVER (ORDER BY id) FROM documents", [-1, 0]),
        ("SELECT count(*) FROM documents GROUP BY ROLLUP (same * 2)", [2, 2]),
        ("SELECT count(*) FROM documents GROUP BY GROUPING SETS ((same * 2))", [2]),
        (f"SELECT sum(CAST('9{'0' * 37}' AS DECIMAL(38, 0))) FROM documents", [18 * 10**37]),
        ("SELECT same FROM documents EXCEPT ALL SELECT whole FROM documents", [BIG]),
        ("SELECT same FROM documents INTERSECT ALL SELECT whole FROM documents", [BIG]),
    ],
)
def test_what_an_engine_cannot_compute_is_refused(flow, engine, query, wanted):
    try:
        found = values(flow, query)
    except UsageError as error:
        assert re.search("(?i)overflow|out of range|Leave out ALL", str(error))
    else:
        assert engine == "duckdb" and sorted(value for (value,) in found) == wanted


@pytest.mark.parametrize(("condition", "count"), [("true", 2), ("false", 0), ("NULL", 0)])
def test_a_constant_is_a_condition(flow, condition, count):
    for source in ("documents WHERE", "documents JOIN (SELECT 1) x ON"):
        assert values(flow, f"SELECT count(*) FROM {source} {condition}") == [(count,)]


def test_a_bare_name_finds_its_column_in_any_case(built, flow):
    lands = built.write("capitals.csv", "Land,Size\nPeru,3\n")
    for name in ("Land", "land", "LAND", '"Land"'):
        table = flow.sql(f"SELECT {name} FROM Lands WHERE Size = 3", {"lands": lands})
        assert table.to_pylist() == [{"Land": "Peru"}]
    assert values(flow, "show tables;", lands=lands) == [("chunks",), ("documents",), ("lands",)]


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (b"zip,n\n007,1\n123,2\n", {"zip": ["007", "123"], "n": [1, 2]}),
        ("a;b\r\nSão;1.234,5\r\n".encode("cp1252"), {"a": ["São"], "b": [1234.5]}),
        ("id\tday\n1\t31.01.2024\n".encode("utf-16"), {"id": [1], "day": [dt.date(2024, 1, 31)]}),
        (b"Report,,\na,b,c\n1,01/02/2024,true\n", {"a": [1], "b": ["01/02/2024"], "c": [True]}),
        (b"a,b,\n#DIV/0!,inf,\n2,1,\n", {"a": [None, 2], "b": [float("inf"), 1.0]}),
        (b",a\n0,x\n1,y\n", {"1": [0, 1], "a": ["x", "y"]}),
        (b"a\n%d\n" % BIG, {"a": [BIG]}),
        (b"a\n" + b"1.50\n" * 5000 + b"x\n", {"a": ["1.50"] * 5000 + ["x"]}),
        (b"a,b\n", {"a": [], "b": []}),
    ],
    ids=["code", "german", "utf-16", "title", "error", "index", "long", "late", "no rows"],
)
def test_csv_is_read_as_people_save_it(built, flow, content, wanted):
    (path := built.folder / "saved.csv").write_bytes(content)
    assert flow.sql("SELECT * FROM t", {"t": path}).to_pydict() == wanted


@pytest.mark.parametrize("place", ["workspace", "taken"])
def test_a_workspace_or_a_snapshot_is_two_tables(built, flow, place):
    for own, other in (("documents", "other"), ("chunks", "other_chunks")):
        query = "SELECT * FROM {} ORDER BY id, text"
        given = {"other": built.folder / place}
        assert flow.sql(query.format(other), given) == flow.sql(query.format(own))


def test_files_are_tables(built, flow):
    lands = built.write("lands.csv", 'code,land\n1,NA\n2,"two\nlines"\n3,\n')
    query = "SELECT land FROM lands WHERE code < 9 ORDER BY code"
    assert values(flow, query, lands=lands) == [("NA",), ("two\nlines",), (None,)]
    (parts := built.folder / "parts").mkdir(exist_ok=True)
    for n in (1, 2):
        pq.write_table(
            pa.table({"n": [n], "s": pa.array(["x"]).dictionary_encode()}), parts / f"{n}.parquet"
        )
    query = "SELECT id, s FROM documents JOIN p ON n = whole"
    assert values(flow, query, p=parts) == values(flow, query, p=f"{parts}/*") == [("0", "x")]
    assert values(flow, "SELECT count(*) FROM p", p=built.folder / "taken/chunks") == [(4,)]
    with pytest.raises(UsageError, match="`broken` cannot be read"):
        flow.sql("SELECT * FROM broken", {"broken": built.write("broken.parquet", "no")})
    with pytest.raises(UsageError, match=r"line 3 of ragged\.csv: it has 3 cells"):
        flow.sql("SELECT * FROM t", {"t": built.write("ragged.csv", "a,b\n1,2\n1,2,3\n4,5\n")})
    with pytest.raises(UsageError, match="is no table"):
        flow.sql("SELECT 1", {"gone": built.folder / "gone.csv"})


@pytest.mark.parametrize(
    "query",
    [
        "COPY (SELECT 1) TO '{new}'",
        "SELECT 1; COPY (SELECT 1) TO '{new}'",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO '{new}'",
        "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '{old}'",
        "CREATE TABLE t AS SELECT 1",
        "INSERT INTO documents (id) VALUES ('x')",
        "DELETE FROM documents",
        "DROP TABLE documents",
        "ATTACH '{new}'",
        "SET enable_external_access = true",
        "SET datafusion.execution.batch_size = 1",
        "SELECT * FROM '{old}'",
        "DESCRIBE '{old}'",
        "SELECT * FROM read_csv('{old}')",
        "SELECT (SELECT content FROM read_text('{old}'))",
        "SELECT * FROM query('FROM read_csv(''{old}'')')",
        "WITH t AS (WITH \"{old}\" AS (SELECT 1) SELECT 1) SELECT * FROM '{old}'",
        "",
    ],
)
def test_sql_reads_and_writes_no_file(built, flow, query):
    old, new = built.write("private.csv", "hidden\nhidden\n"), built.folder / "new.csv"
    with pytest.raises(UsageError) as refusal:
        flow.sql(query.format(old=old, new=new))
    assert "hidden" not in str(refusal.value) and not new.exists()
    assert values(flow, "SELECT count(*) FROM documents") == [(2,)]


def test_a_wrong_name_is_answered_with_the_right_ones(flow):
    for name in ("nope", "d.nope", "owner.name"):
        with pytest.raises(UsageError, match=r'columns of documents are: .*"owner.name", real'):
            flow.sql(f"SELECT {name} FROM documents d")
    with pytest.raises(UsageError, match="use array_has"):
        flow.sql("SELECT id FROM documents WHERE mixed = 'x'")
    with pytest.raises(UsageError, match="The tables are: chunks, documents"):
        flow.sql("SELECT * FROM nope")
    for arguments in ("", "1", "'a', 0", "'a', 5, 'nope'", "'a', 5.5"):
        with pytest.raises(UsageError, match="`search`"):
            flow.sql(f"SELECT * FROM search({arguments})")


@pytest.mark.parametrize(
    "query",
    ["SELEC 1", "SELECT 'a", 'SELECT 1 "a" "b"', "SELECT CAST('x' AS INT)", "SELECT nope(1)"],
)
def test_an_error_names_none_of_the_engines_layers(flow, query):
    with pytest.raises(UsageError) as refusal:
        flow.sql(query)
    assert not re.search(r"Error[(:]|(SQL|Arrow|Cast) error|caused by|\\", str(refusal.value))


def test_no_cell_of_csv_runs_as_a_formula():
    table = pa.table(
        {"=name": FORMULAS, "n": [-1.5] * len(FORMULAS), "s": ['a,"b"'] * len(FORMULAS)}
    )
    output.WRITERS["csv"](table.to_reader(), file := io.BytesIO())
    names, *rows = csv.reader(io.StringIO(file.getvalue().decode(), newline=""))
    assert names == ["'=name", "n", "s"]
    assert rows == [[f"'{each}", "-1.5", 'a,"b"'] for each in FORMULAS]


def test_the_command_prints_each_format(built):
    def run(query, *options):
        return subprocess.check_output([*FLOWRT, "sql", query, *options], cwd=built.folder)

    query = "SELECT id, born, many, '[b]' || chr(27) AS s FROM documents WHERE flag"
    assert run(query).decode().split()[-4:] == ["0", "1969-12-31", "[1,2]", "[b]"]
    assert run(query, "--format=csv") == b'id,born,many,s\r\n0,1969-12-31,"[1,2]",[b]\x1b\r\n'
    line = b'{"id":"0","born":"1969-12-31","many":[1,2],"s":"[b]\\u001b"}\n'
    assert run(query, "--format=json", "--engine=duckdb") == line
    table = pq.read_table(io.BytesIO(run(query, "--format=parquet")))
    assert table["many"].to_pylist() == [[1, 2]]
    assert (
        pa.ipc.open_stream(run(query, "--format=arrow")).read_all().to_pylist() == table.to_pylist()
    )
    assert "The columns of" in built.run("sql", "SELECT nope FROM chunks", status=2).stderr
    assert "--memory" in built.run("sql", "SELECT 1", "--memory=1", status=2).stderr


def test_the_manuals_example_runs_as_written(project, engine):
    page = (ROOT / "docs/sql.md").read_text()
    for name, text in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        project.write(name, text)
    project.run("index", "index.yml", "news.jsonl")
    arguments = "sql", "-", "--table", "places=places.csv", "--format", "csv", "--engine", engine
    done = project.run(*arguments, input=(project.folder / "topics.sql").read_text())
    assert done.stdout == re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
