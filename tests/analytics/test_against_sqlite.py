"""Seeded queries give SQLite's answer: on each engine, for 1 and 5 shards, pushed down or not."""

import csv
import datetime as dt
import random
import sqlite3
from collections import Counter
from decimal import Decimal

import pytest

from flowrt import Document, Flow, filters
from flowrt.analytics import groups, session, shard_reader, tables
from flowrt.analytics.session import Session
from flowrt.errors import UsageError
from flowrt.spec.schema import SqlOptions
from support import Project

COLOURS = ["red", "green", "blue", "Blue", "écru", "o'range", "", "grey"]
WORDS = ["oak", "elm", "ash", "fir", "yew"]
TAGS = ["colour", "size", "price", "day", "sold"]
CONDITIONS = [
    "size > {n}",
    "size BETWEEN {n} AND 15",
    "size IN (1, 2, 3, 5, {n})",
    "size NOT IN (1, 2, 3, 5, {n})",
    "size % 2 = 0",
    "size IS NULL",
    "price <= {n}.25",
    "price > size",
    "colour = 'o''range'",
    "colour <> 'red'",
    "colour NOT IN ('red', 'green', 'écru', 'none', 'grey')",
    "colour > 'c'",
    "colour IS NOT NULL",
    "day >= '2024-02-1{n}'",
    "sold",
    "collection = 'b'",
    "id < 'd{n}'",
    "text = 'oak elm.'",
    "length(text) > 1{n}",
]
KEYS = ["colour", "size", "day", "sold", "collection", "size % 3", "coalesce(colour, 'none')"]
AGGREGATES = [
    "count(*)", "count(price)", "count(id)", "sum(size)", "sum(price)", "avg(size)", "avg(price)",
    "min(size)", "max(price)", "min(colour)", "max(colour)", "max(day)", "sum(size) + count(*)",
]  # fmt: skip
NOT_ON_SHARDS = ["count(DISTINCT size)", "sum(size * 2)", "count(*) FILTER (WHERE sold)"]


def document(rng, number):
    tags = {
        "colour": rng.choice(COLOURS),
        "size": rng.randrange(-3, 20),
        # Quarters add up exactly in any order.
        "price": rng.randrange(80) / 4,
        "day": f"2024-0{rng.randrange(1, 4)}-{rng.randrange(10, 20)}",
        "sold": rng.random() < 0.5,
        "labels": rng.sample(WORDS, rng.randrange(4)),
    }
    text = " ".join(f"{' '.join(rng.sample(WORDS, 2))}." for _ in range(rng.randrange(1, 4)))
    kept = {name: value for name, value in tags.items() if rng.random() < 0.85}
    return Document(id=f"d{number}", collection="ab"[number % 2], text=text, tags=kept)


@pytest.fixture(scope="module", params=[1, 5], ids="{} shards".format)
def built(request, tmp_path_factory):
    """A project after inserts, updates and deletes, its live documents, and the same in SQLite."""
    project, rng, live = Project(tmp_path_factory.mktemp("project")), random.Random(1), {}
    with Flow.load(project.index_flow, project.workspace, {"SHARDS": request.param}) as flow:
        # A dead version with tags of other types must leave no trace.
        flow.index([Document(id="d0", collection="a", tags={"size": ["x", 1.5], "gone": 1})])
        for count in (400, 60, 10):
            docs = [document(rng, n) for n in {0, *rng.sample(range(450), count)}]
            live |= {doc.key: doc for doc in docs}
            assert flow.index(docs).failed == 0
            gone = [f"d{n}" for n in rng.sample(range(0, 450, 2), 15)]
            flow.delete(gone, "a")
            live = {key: doc for key, doc in live.items() if key[1] not in gone}
    db = sqlite3.connect(":memory:")
    db.execute(f"CREATE TABLE documents (collection, id, text, {', '.join(TAGS)})")
    db.execute("CREATE TABLE chunks (collection, id, chunk_number, size)")
    db.execute("CREATE TABLE shades (colour, warmth)")
    for doc in live.values():
        row = *doc.key, doc.text, *map(doc.tags.get, TAGS)
        db.execute("INSERT INTO documents VALUES (?,?,?,?,?,?,?,?)", row)
        chunks = [(*doc.key, n, doc.tags.get("size")) for n in range(doc.text.count("."))]
        db.executemany("INSERT INTO chunks VALUES (?,?,?,?)", chunks)
    shades = [("red", 9), ("red", 8), ("blue", 1), ("écru", 5), ("pink", 7)]
    db.executemany("INSERT INTO shades VALUES (?,?)", shades)
    with (project.folder / "shades.csv").open("w") as file:
        csv.writer(file).writerows([("colour", "warmth"), *shades])
    yield project, list(live.values()), db
    db.close()


@pytest.fixture(scope="module")
def flow(built, engine, querying):
    with querying(built[0], engine=engine, tables={"shades": f"{built[0].folder}/shades.csv"}) as f:
        yield f


@pytest.fixture
def scans(monkeypatch):
    """The measures of each scan of the shards."""
    seen, scan = [], tables.ShardTable.scan

    def watched(table, columns, measures, *rest):
        seen.append(measures)
        return scan(table, columns, measures, *rest)

    monkeypatch.setattr(tables.ShardTable, "scan", watched)
    return seen


def plain(value):
    if isinstance(value, dt.date):
        return value.isoformat()
    return round(float(value), 9) if isinstance(value, int | float | Decimal) else value


def rows(table):
    return [tuple(map(plain, row.values())) for row in table.to_pylist()]


def expected(db, query):
    return [tuple(map(plain, row)) for row in db.execute(query)]


def condition(rng, depth=0):
    if depth < 2 and rng.random() < 0.4:
        joined = rng.choice([" AND ", " OR "]).join(condition(rng, depth + 1) for _ in range(2))
        return f"{rng.choice(['', 'NOT '])}({joined})"
    return rng.choice(CONDITIONS).format(n=rng.randrange(10))


def ordered(count, rng):
    places = rng.sample(range(1, count + 1), count)
    return "ORDER BY " + ", ".join(f"{n} {rng.choice(['ASC', 'DESC'])} NULLS LAST" for n in places)


def grouping(rng, aggregates):
    keys = rng.sample(KEYS, rng.choice([0, 1, 1, 2]))
    columns = ", ".join(f"{each} AS c{n}" for n, each in enumerate([*keys, *aggregates]))
    rest = f"WHERE {condition(rng)}" * (rng.random() < 0.7)
    if keys:
        rest += f" GROUP BY {', '.join(keys)}" + " HAVING count(*) > 2" * (rng.random() < 0.3)
    limit = rng.choice(["", "LIMIT 7", "LIMIT 5 OFFSET 2"])
    return f"SELECT {columns} FROM {{}} {rest} {ordered(len(keys) + len(aggregates), rng)} {limit}"


def test_filters_and_ordering(built, flow):
    rng = random.Random(2)
    for where in [*(c.format(n=4) for c in CONDITIONS), *(condition(rng) for _ in range(15))]:
        columns = ", ".join(["id", *rng.sample([*TAGS, "text"], 2)])
        query = f"SELECT {columns} FROM documents WHERE {where} {ordered(3, rng)}"
        assert rows(flow.sql(query)) == expected(built[2], query), query


def test_the_shards_and_the_engine_agree_on_groups(built, flow, scans):
    rng, pushed = random.Random(3), 0
    for _ in range(40):
        query = grouping(rng, rng.sample(AGGREGATES, 3))
        wanted = expected(built[2], query.format("documents"))
        on_shards = flow.sql(query.format("documents"))
        assert rows(on_shards) == wanted, query
        # Only DataFusion's shield against its own NOT IN keeps a query from the shards.
        assert all(scans) or " IN " in query, query
        pushed += any(scans)
        scans.clear()
        in_engine = flow.sql(query.format("(SELECT * FROM documents) AS documents"))
        assert not any(scans)
        assert (rows(in_engine), in_engine.schema.types) == (wanted, on_shards.schema.types), query
        scans.clear()
    assert pushed > 25


@pytest.mark.parametrize("room", [1 << 20, 500], ids=["summary", "too many groups"])
def test_the_commonest_groups_are_exact(built, flow, monkeypatch, room):
    monkeypatch.setattr(session, "MAX_SUMMARY_BYTES", room)
    rng = random.Random(6)
    for _ in range(25):
        key = rng.choice(["colour", "size", "day", "price", "sold", "id", "text"])
        count, other = rng.choice(["count(*)", "count(sold)"]), rng.choice(AGGREGATES[:-1])
        query = f"""
            SELECT {key} AS k, {count} AS n, {other} AS x FROM documents
            WHERE {rng.choice(["true", "size > 2", "size > 17", condition(rng)])} GROUP BY {key}
            ORDER BY n DESC, k NULLS {rng.choice(["FIRST", "LAST"])}
            LIMIT {rng.randrange(5)} OFFSET {rng.randrange(2)}
        """
        # The second time, its plan may have been kept.
        assert rows(flow.sql(query)) == rows(flow.sql(query)) == expected(built[2], query), query


@pytest.mark.parametrize(
    "other",
    [
        "colour IN (SELECT colour FROM shades)",
        "size NOT IN (SELECT warmth FROM shades)",
        "size IN (SELECT size FROM documents WHERE price > 19)",
        "EXISTS (SELECT 1 FROM shades WHERE warmth = size)",
        "NOT EXISTS (SELECT 1 FROM shades)",
        "size > (SELECT avg(size) FROM documents)",
        "(sold OR size IN (SELECT warmth FROM shades))",
        "size = NULL",
        "(size = NULL OR sold)",
        "NOT (size = NULL AND sold)",
    ],
)
def test_no_part_of_a_condition_is_lost(built, flow, other):
    for where in (f"price > 3 AND {other}", f"{other} AND price > 3"):
        query = f"SELECT count(*) FROM documents WHERE {where}"
        assert rows(flow.sql(query)) == expected(built[2], query), query


def membership(rng, value):
    value = rng.choice(
        [
            value,
            value,
            f"{value} + 1",
            "3",
            "nullif(1, 1)",
            f"coalesce({value}, 0)",
            f"coalesce(3, {value})",
        ]
    )
    members = rng.choice(["warmth FROM shades", "nullif(warmth, 9) FROM shades"])
    where = rng.choice(
        ["true", "true", "warmth > 9", "shades.colour = documents.colour", "warmth > price"]
    )
    test = rng.choice(["{} IN ({})", "{} NOT IN ({})", "NOT ({} IN ({}))", "({} IN ({})) IS NULL"])
    return test.format(value, f"SELECT {members} WHERE {where}")


def test_in_a_subquery_is_right_or_refused(built, flow, engine):
    rng, refused = random.Random(7), 0
    for _ in range(70):
        test = rng.choice(["{}", "{} OR sold", "size = 5 AND {}", "NOT (sold AND {})"])
        test = test.format(membership(rng, "size"))
        query = rng.choice(
            [
                "SELECT count(*) FROM documents WHERE {}",
                "SELECT 0, (SELECT count(*) FROM documents WHERE {})",
                "SELECT count(*) FROM documents JOIN (SELECT 1) x ON {}",
            ]
        ).format(test)
        try:
            assert rows(flow.sql(query)) == expected(built[2], query), query
        except UsageError as error:
            assert engine == "datafusion" and "NOT EXISTS" in str(error), query
            refused += 1
    assert refused < 45


@pytest.mark.parametrize(
    "test",
    [
        "size IN (SELECT nullif(warmth, 9) FROM shades) OR sold",
        "size NOT IN (SELECT nullif(warmth, 9) FROM shades)",
        "size + 1 NOT IN (SELECT warmth FROM shades)",
        "size NOT IN (SELECT price FROM documents WHERE price > 9)",
        "lower(colour) NOT IN (SELECT nullif(colour, 'red') FROM shades)",
        "'b' NOT IN (SELECT collection FROM chunks WHERE chunks.id = documents.id)",
        "id NOT IN (SELECT colour FROM shades) OR sold",
        "(size NOT IN (SELECT warmth FROM shades) AND size IS NOT NULL) OR sold",
        "size IS NOT NULL AND (size NOT IN (SELECT warmth FROM shades) OR sold)",
        "size NOT IN (SELECT warmth FROM shades) OR size IS NULL",
        "NOT EXISTS (SELECT 1 FROM shades WHERE size = warmth) OR sold",
        "size <> ALL (SELECT warmth FROM shades) OR sold",
        "size <> ALL (SELECT nullif(warmth, 9) FROM shades) OR sold",
    ],
)
def test_harmless_nulls_and_the_advised_forms_are_answered(built, flow, test):
    query = f"SELECT count(*) FROM documents WHERE {test}"
    assert rows(flow.sql(query)) == expected(built[2], query.replace("<> ALL", "NOT IN"))


# SQLite goes over to floats where an integer would overflow, so its results are about right.
@pytest.mark.parametrize(
    "query",
    [
        "SELECT max(size * {}) FROM documents",
        "SELECT min(-size * {} - {}) FROM documents WHERE sold",
        "SELECT sum(coalesce(size * 0, 0) + {}) FROM documents",
        "SELECT sum(n) FROM (SELECT {} AS n) x, documents",
        "SELECT max(s) FROM (SELECT sum(abs(size) % 2 * {}) OVER () AS s FROM documents) x",
        "SELECT count(*) FROM documents WHERE size * {} > 0",
        "SELECT count(*) FROM documents WHERE size < {} * 10",
        "SELECT count(*) FILTER (WHERE size * {} > 0) FROM documents",
        "SELECT count(*) * {} FROM documents",
        "SELECT size FROM documents WHERE size > 0 ORDER BY size * {} DESC LIMIT 1",
        "SELECT size, rank() OVER (ORDER BY size * {}) FROM documents WHERE size > 0 ORDER BY 1",
        "SELECT count(*) FROM documents d JOIN shades s ON d.colour = s.colour AND "
        "warmth * size * {} > 0",
        "SELECT count(*) FROM shades WHERE EXISTS (SELECT 1 FROM documents WHERE "
        "size = warmth AND size * warmth * {} < 0)",
        "SELECT max(size + (SELECT max(warmth * {}) FROM shades)) FROM documents",
        "SELECT max(CASE WHEN size <> 0 THEN size / size * {} * 20 END) FROM documents",
        "SELECT max(CASE WHEN size > 9 THEN 0 ELSE size * {} END) FROM documents",
        "SELECT * FROM (VALUES ({} * 10)) x",
        "WITH RECURSIVE r AS (SELECT 1 AS n, {} AS x UNION ALL SELECT n + 1, x * 2 "
        "FROM r WHERE n < 6) SELECT max(x) FROM r",
        "WITH RECURSIVE r AS (SELECT 1 AS n, {} AS x UNION ALL SELECT n + 1, x * "
        "warmth FROM r JOIN shades ON colour = 'red' WHERE n < 3) SELECT max(x) FROM r",
        "WITH RECURSIVE r AS (SELECT {} AS x UNION ALL SELECT x * 2 FROM r) SELECT * "
        "FROM r LIMIT 6",
    ],
)  # fmt: skip
def test_integers_never_wrap_around(built, flow, query):
    for factor in (7, 10**18):
        text = query.replace("{}", f"CAST({factor} AS BIGINT)")
        try:
            found = rows(flow.sql(text))
        except UsageError as error:
            assert factor > 7 and "overflow" in str(error).lower(), text
        else:
            wanted = expected(built[2], query.replace("{}", f"{factor}.0"))
            assert found == [pytest.approx(row) for row in wanted], text


def test_a_key_may_be_named_twice(built, flow):
    query = "SELECT sold, sold AS again, count(*) FROM documents GROUP BY 1, 2 ORDER BY 3, 1"
    assert rows(flow.sql(query)) == expected(built[2], query)


def test_other_aggregates_stay_in_the_engine(built, flow, scans):
    rng = random.Random(4)
    for aggregate in NOT_ON_SHARDS:
        query = grouping(rng, [aggregate, "count(*)"]).format("documents")
        assert rows(flow.sql(query)) == expected(built[2], query), query
    flow.sql("SELECT count(*) FROM documents WHERE random() < 0.5")
    assert scans and not any(scans)


def test_joins_and_unions(built, flow):
    rng = random.Random(5)
    for query in [
        "SELECT id, warmth FROM {} d JOIN shades s ON d.colour = s.colour",
        "SELECT warmth, count(*) FROM {} d LEFT JOIN shades s ON d.colour = s.colour GROUP BY 1",
        "SELECT d.id, e.id AS other FROM {} d JOIN documents e ON d.size = e.size + 18",
        "SELECT d.id, sum(c.size + chunk_number) FROM {} d JOIN chunks c ON c.id = d.id GROUP BY 1",
        "SELECT colour, size FROM {} d UNION SELECT colour, warmth FROM shades",
        "SELECT id, size FROM {} d WHERE size > (SELECT avg(size) FROM documents)",
        "SELECT id, size FROM {} d WHERE colour IN (SELECT colour FROM shades)",
    ] * 2:
        query = query.format(f"(SELECT * FROM documents WHERE {condition(rng)})")
        query = f"SELECT * FROM ({query}) AS result {ordered(2, rng)}"
        assert rows(flow.sql(query)) == expected(built[2], query), query


def test_small_pages_and_a_scope_change_nothing_else(built, engine, monkeypatch):
    monkeypatch.setattr(shard_reader, "PAGE_BYTES", 300)
    monkeypatch.setattr(shard_reader, "BLOCK_SIZE", 1)
    monkeypatch.setattr(groups, "_RUN", 1)
    monkeypatch.setattr(groups, "_MAX_SLOTS", 5)
    with Session(SqlOptions(engine=engine), built[0].workspace) as session:
        for query in [
            "SELECT id, text, price FROM documents WHERE {} ORDER BY id",
            "SELECT colour, avg(price) FROM documents WHERE {} GROUP BY 1 ORDER BY 1 NULLS LAST",
            "SELECT id, chunk_number FROM chunks WHERE {} ORDER BY 1, 2",
            "SELECT count(*) FROM chunks WHERE {}",
        ]:
            with session.query(query.format("true"), scope={"size": {"$gt": 5}}).reading() as got:
                assert rows(got.read_all()) == expected(built[2], query.format("size > 5"))


def test_lists_and_facets_count_each_live_document(built, flow):
    def commonest(docs, tag):
        counts = Counter(v for doc in docs for v in filters.flatten(doc.tags).get(tag, ()))
        return {(each, type(each) is str): count for each, count in counts.items()}

    def facet(*arguments, **options):
        [values] = flow.facets(*arguments, size=1000, **options).values()
        assert [v["count"] for v in values] == sorted((v["count"] for v in values), reverse=True)
        return {(v["value"], type(v["value"]) is str): v["count"] for v in values}

    docs, big = built[1], {"size": {"$gt": 5}}
    query = "SELECT w, count(*) FROM (SELECT unnest(labels) AS w FROM documents) GROUP BY w"
    assert {(w, True): n for w, n in rows(flow.sql(query))} == commonest(docs, "labels")
    for tag in ("labels", "size", "price", "sold", "absent"):
        passing = [doc for doc in docs if filters.matches(big, doc.tags)]
        assert facet("", [tag], filter=big) == commonest(passing, tag)
        oaks = [doc for doc in passing if "oak" in doc.text and doc.collection == "b"]
        found = facet("oak", [tag], retrieval="keyword", scope=big, collection="b")
        assert found == commonest(oaks, tag)
    best = flow.search("oak elm", top_k=100)[0].matches
    assert facet("oak elm", ["colour"]) == commonest(best, "colour")


def test_a_search_is_a_table(flow):
    matches = flow.search("oak elm", top_k=30)[0].matches
    query = "SELECT rank, id, score, colour, text FROM search('oak elm', 30) ORDER BY rank"
    wanted = [
        (n, m.id, plain(m.score), m.tags.get("colour"), m.text) for n, m in enumerate(matches, 1)
    ]
    assert rows(flow.sql(query)) == wanted
    query = "SELECT count(*) FROM search('oak', 9, 'keyword') h JOIN documents d ON h.id = d.id"
    assert rows(flow.sql(query)) == [(9,)]
