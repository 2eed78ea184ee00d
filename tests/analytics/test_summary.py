"""Groupings that the coordinator finishes, and the plans that it keeps for them."""

import random
from collections import Counter

import pyarrow as pa
import pytest

from flowrt import Document, Flow
from flowrt.analytics import summary, wire
from flowrt.analytics.engines import Engines, QueryError, TimeLimitError
from flowrt.analytics.fields import Measure
from flowrt.analytics.session import Session
from flowrt.analytics.summary import Order, Summary
from flowrt.spec.schema import SqlOptions

COUNT = Measure("count")
PAGE = pa.schema({"k": pa.float64(), "n": pa.int64()})


@pytest.mark.parametrize("seed", range(40))
def test_the_commonest_may_lead_on_no_shard(seed, monkeypatch):
    rng, pages, totals = random.Random(seed), [], Counter()
    monkeypatch.setattr(summary, "_MERGE_BYTES", rng.choice([1, 1 << 20]))
    for _ in range(rng.randrange(1, 7)):
        shares = [(key, 1 + int(rng.expovariate(0.1))) for key in rng.sample(range(99), 9)]
        shares = [*sorted([*shares, (50.5, 15)]), (None, rng.randrange(1, 25))]
        # A shard that does not group sends a one for each row.
        shares = [(101, 1), (7, 1)] * 30 if rng.random() < 0.1 else shares
        for key, count in shares:
            totals[key] += count
        pages.append(wire.pack_batch(pa.record_batch(list(map(list, zip(*shares))), PAGE)))
    order, limit = [Order([COUNT.name], descending=True)], rng.randrange(1, 4)
    top = Summary("", ["k"], [COUNT], [["k"], [COUNT.name]], order, limit=limit)
    found = zip(*(each.to_pylist() for each in top.finish(pages, PAGE)))
    assert (
        list(found)
        == sorted(totals.items(), key=lambda each: (-each[1], each[0] is None, each[0]))[:limit]
    )


@pytest.mark.parametrize("kind", ["bool", "int64", "double", "string", "date32", "timestamp[us]"])
def test_keys_of_every_type_are_pruned(kind):
    keys = pa.array([0, 1, None], "int32" if kind == "date32" else "int64").cast(kind)
    batches = [pa.record_batch({"k": keys, "n": n}) for n in ([1, 30, 2], [9, 3, 1])]
    order = [Order([COUNT.name], descending=True)]
    top = Summary("", ["k"], [COUNT], [["k"], [COUNT.name]], order, limit=1)
    found = top.finish(map(wire.pack_batch, batches), batches[0].schema)
    assert found == [keys[1:2], pa.array([33])]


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
