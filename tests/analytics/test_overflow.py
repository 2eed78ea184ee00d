"""The search for integers that overflow misses none, and does no more work than it must."""

import random
import sqlite3

import pytest

from flowrt import Document, Flow
from flowrt.analytics import shard_reader, tables
from flowrt.analytics.session import Session
from flowrt.errors import UsageError
from flowrt.spec.schema import SqlOptions
from support import Project

COUNT = 200
VALUES = [
    "a + b", "a - b", "a * b", "-a * 1000", "a / 3 * b", "a % 1000 * b", "abs(a) * 100000",
    "coalesce(nullif(a, 0), b) * 1000", "CASE WHEN a > b THEN 1 ELSE a END * 1000", "b", "a",
]  # fmt: skip
STEPS = [
    "SELECT {} AS a, b FROM ({}) t",
    "SELECT b AS a, {} AS b FROM ({}) t",
    "SELECT sum({}) AS a, b FROM ({}) t GROUP BY b",
    "SELECT count(*) AS a, max({}) AS b FROM ({}) t",
    "SELECT sum({}) OVER () AS a, b FROM ({}) t",
    "SELECT 1 AS a, 1 AS b UNION ALL SELECT {} AS b, b AS a FROM ({}) t",
    "SELECT {} AS a, b FROM ({}) t, (SELECT n FROM documents WHERE n < 3) u",
]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    with Flow.load(project.index_flow, project.workspace, {"SHARDS": 2}) as flow:
        flow.index(Document(id=str(n), text="word " * 20, tags={"n": n}) for n in range(COUNT))
    with Session(SqlOptions(), project.workspace) as session:
        yield session


def values(session, query):
    with session.query(query).reading() as batches:
        return [tuple(row.values()) for row in batches.read_all().to_pylist()]


def test_no_chain_of_steps_hides_an_overflow(session):
    rng, db, refused = random.Random(3), sqlite3.connect(":memory:"), 0
    db.execute("CREATE TABLE documents (n)")
    db.executemany("INSERT INTO documents VALUES (?)", zip(range(COUNT)))
    for _ in range(60):
        query = f"SELECT n * {10 ** rng.randrange(16)} AS a, 7 - n AS b FROM documents"
        for step in rng.choices(STEPS, k=3):
            query = step.format(rng.choice(VALUES), query)
        try:
            found = values(session, query)
        except UsageError as error:
            assert "overflow" in str(error), query
            refused += 1
        else:
            # SQLite goes over to floats, or raises, where an integer would overflow.
            assert sorted(found) == sorted(db.execute(query)), query
    db.close()
    assert 5 < refused < 40


def test_a_limit_is_checked_on_the_rows_that_it_returns(session, monkeypatch):
    """Pages with text hold fewer rows than those that the check reads."""
    monkeypatch.setattr(shard_reader, "PAGE_BYTES", 2000)
    first = ", ".join(str(n) for (n,) in values(session, "SELECT n FROM documents LIMIT 60"))
    value = f"CASE WHEN n IN ({first}) THEN 1 ELSE {1 << 62} END * 2"
    for query in (
        f"SELECT {value}, text FROM documents LIMIT 60",
        f"SELECT {value}, text FROM documents WHERE {value} <> 0 LIMIT 60",
    ):
        assert [row[0] for row in values(session, query)] == [2] * 60


def test_a_limit_ends_the_check_too(session):
    query = f"SELECT value * 2 FROM generate_series(1, {1 << 60}) WHERE value + 1 > 3 LIMIT 2"
    assert values(session, query) == [(6,), (8,)]


@pytest.mark.parametrize("condition", ["< 0 LIMIT 1", "> 0 LIMIT 150", "> 0 LIMIT 1 OFFSET 150"])
def test_a_limit_hides_no_overflow_that_decides_its_rows(session, condition):
    with pytest.raises(UsageError, match="overflows"):
        values(session, f"SELECT id FROM documents WHERE n * {10**17} {condition}")


def test_pairs_that_the_query_rules_out_are_not_tried(session):
    query = f"""SELECT count(*) FROM documents a JOIN documents b ON a.n * b.n * {10**16} > 0
                WHERE a.n = 1"""
    assert values(session, query) == [(COUNT - 1,)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT sum(n * n - 1) FROM documents WHERE length(text) > 5",
        "SELECT sum(length(text)), max(length(text) + 1) FROM documents",
        "SELECT count(*) FROM documents a JOIN documents b ON a.n - b.n > length(b.text)",
        "SELECT sum(n) OVER (ORDER BY text) * 100 FROM documents",
    ],
)
def test_small_integers_cost_no_second_pass_over_other_columns(session, query, monkeypatch):
    scanned, scan = [], tables.ShardTable.scan

    def watched(table, columns, *rest):
        scanned.extend(columns)
        return scan(table, columns, *rest)

    monkeypatch.setattr(tables.ShardTable, "scan", watched)
    values(session, query)
    assert scanned.count("text") == 1


def test_a_difference_of_ranks_is_answered_as_the_refusal_advises(session):
    query = "SELECT min({} - {}) FROM (SELECT rank() OVER (ORDER BY n) AS up, "
    query += "rank() OVER (ORDER BY n DESC) AS down FROM documents)"
    with pytest.raises(UsageError, match="AS BIGINT"):
        values(session, query.format("up", "down"))
    signed = query.format("CAST(up AS BIGINT)", "CAST(down AS BIGINT)")
    assert values(session, signed) == [(1 - COUNT,)]
