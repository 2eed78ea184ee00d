"""Groupings that the coordinator finishes, and the plans that it keeps for them."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from flowrt import Document, Flow
from flowrt.analytics import summary, wire
from flowrt.analytics.coded import Coded
from flowrt.analytics.engines import Engines, QueryError, TimeLimitError
from flowrt.analytics.fields import Measure
from flowrt.analytics.groups import grouped
from flowrt.analytics.session import Session
from flowrt.analytics.summary import Order, Summary
from flowrt.spec.schema import SqlOptions


def commonest(pages, limit, column=""):
    """By the shards' own code: the groups with the highest counts, and how often it was asked."""

    def scan(keys, measures, where):
        asked.append(measures)
        for page in pages:
            columns = {}
            for name, values in zip(page.schema.names, page.columns):
                known = values.drop_null().unique().sort()
                codes = pc.index_in(values, known).fill_null(len(known)).to_numpy()
                columns[name] = Coded(pa.concat_arrays([known, pa.nulls(1, known.type)]), codes)
            found = grouped(columns, keys, measures, np.ones(len(page), bool))
            yield wire.pack_batch(pa.record_batch(found))

    count, asked = Measure("count", column), []
    top = Summary(
        "", ["k"], [count], [["k"], [count.name]], [Order([count.name], True)], limit=limit
    )
    return list(zip(*(each.to_pylist() for each in top.computed(scan, pages[0].schema)))), len(
        asked
    )


@pytest.mark.parametrize("seed", range(60))
def test_the_commonest_may_lead_on_no_shard(seed, monkeypatch):
    rng, pages, totals = random.Random(seed), [], Counter()
    monkeypatch.setattr(summary, "_MERGE_BYTES", rng.choice([1, 1 << 20]))
    column, limit = rng.choice(["", "v"]), rng.randrange(1, 4)
    for _ in range(rng.randrange(1, 9)):
        shares = [(key, 1 + int(rng.expovariate(0.05))) for key in rng.sample(range(60), 9)]
        shares += [(99, rng.randrange(8, 15)), (None, rng.randrange(1, 25))]
        rows = [{"k": key, "v": rng.choice([1, 1, None])} for key, n in shares for _ in range(n)]
        totals.update(row["k"] for row in rows if not column or row["v"])
        pages.append(pa.RecordBatch.from_pylist(rows))
    wanted = sorted(totals.items(), key=lambda each: (-each[1], each[0] is None, each[0]))
    assert commonest(pages, limit, column)[0] == wanted[:limit]


def test_shards_are_asked_again_only_if_a_rare_group_could_lead():
    def pages(leaders):
        return [pa.record_batch({"k": [leader] * 40 + ["rare"] * 9}) for leader in leaders]

    assert commonest(pages("aaaaa"), 1) == ([("a", 200)], 1)
    assert commonest(pages("abcde"), 1) == ([("rare", 45)], 2)


def test_a_kept_plan_follows_writes_types_scopes_and_limits(project, monkeypatch):
    def largest(scope=None):
        with session.query("SELECT max(n), count(*) FROM documents", scope=scope).reading() as got:
            return tuple(got.read_all().to_pylist()[0].values())

    with (
        Flow.load(project.index_flow, project.workspace) as flow,
        Session(SqlOptions(), project.workspace) as session,
    ):
        flow.index([Document(id="a", tags={"n": 9}), Document(id="b", tags={"other": 1})])
        assert largest() == (9, 2)
        flow.index([Document(id="c", tags={"n": 10})])
        with monkeypatch.context() as patched:
            patched.delattr(Engines, "take")
            assert largest() == (10, 3)
            patched.setattr(session, "options", SqlOptions(timeout=0))
            with pytest.raises(TimeLimitError):
                largest()
        with pytest.raises(QueryError, match="The columns of documents"):
            largest({"other": 1})
        flow.index([Document(id="d", tags={"n": "1st"})])
        assert largest() == ("9", 4)


def test_a_condition_on_the_clock_is_never_kept(project):
    with (
        Flow.load(project.index_flow, project.workspace) as flow,
        Session(SqlOptions(), project.workspace) as session,
    ):
        flow.index([Document(id="a", tags={"at": "2001-01-01T10:00:00"})])
        for bound in ("now()", "current_timestamp", "current_date", "today()", "'2002-01-01'"):
            query = f"SELECT count(*) AS n FROM documents WHERE at < {bound}"
            with session.query(query).reading() as got:
                assert got.read_all().to_pylist() == [{"n": 1}]
            assert bool(session.plans.get(query)) == bound.startswith("'")
