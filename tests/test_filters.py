import datetime
import random

import pytest
from searching import shard_of, slice_of

from flowrt import Query
from flowrt.errors import UsageError
from flowrt.filters import (
    MAX_CONDITIONS,
    MAX_NESTING,
    MAX_VALUES,
    check_filter,
    matches,
    parse,
    passes,
)

TAGS = {
    "year": 2020,
    "big": 2**63 + 1,
    "open": True,
    "code": "7",
    "topics": ["oil", "gas"],
    "at": "2020-12-31T23:30:00-02:00",
    "author": {"name": "Ada", "born": 1815},
    "parts": [{"size": 1}, {"size": 5}],
    "nothing": None,
}


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ({}, True),
        ({"year": 2020.0}, True),
        ({"year": "2020"}, False),
        ({"code": 7}, False),
        ({"open": 1}, False),
        ({"open": True}, True),
        ({"big": 2**63}, False),
        ({"big": {"$gt": float(2**63)}}, True),
        ({"year": {"$gte": 2020, "$lt": 2021}}, True),
        ({"topics": "gas"}, True),
        ({"topics": {"$ne": "gas"}}, False),
        ({"topics": {"$nin": ["tin"]}}, True),
        ({"topics": {"$in": []}}, False),
        ({"author.name": "Ada"}, True),
        ({"author": {"born": {"$lt": 1900}}}, True),
        ({"author": {"$exists": True}}, True),
        ({"parts.size": {"$gt": 4}}, True),
        ({"nothing": {"$exists": True}}, False),
        ({"nothing": None, "absent": None}, True),
        ({"absent": {"$ne": 1}}, True),
        ({"at": "2021-01-01T01:30Z"}, True),
        ({"at": "2021-01-01"}, True),
        ({"at": {"$lte": "2020-12-31"}}, False),
        ({"at": {"$lte": datetime.date(2021, 1, 1)}}, True),
        ({"at": {"$gt": "2021-01"}}, False),
        ({"at": {"$gt": "2021-01-01 03:29:59.999+02:00"}}, True),
        ({"$or": [{"year": 1}, {"$not": {"open": False}}]}, True),
        ({"year": {"$not": {"$gt": 2000}}}, False),
    ],
)
def test_meaning(filter, expected):
    assert matches(filter, TAGS) is expected


def nested(depth):
    return {"$not": nested(depth - 1)} if depth > 1 else {"a": 1}


@pytest.mark.parametrize(
    ("filter", "message"),
    [
        ([], "expected an object"),
        ({"a": {"$gtee": 1}}, r"Did you mean `\$gte`"),
        ({"$gt": 1}, "belongs inside a tag"),
        ({"a": [1]}, r"use `\$in`"),
        ({"a": {"$in": 1}}, "takes a list"),
        ({"a": {"$lt": None}}, "takes a number"),
        ({"a": {"$exists": 1}}, "true or false"),
        ({"a": {}}, "is empty"),
        ({"a": {"lt": 100}}, r"`\$lt` to compare, or `a.lt`"),
        ({"a": {"gte": "2020-01-31"}}, r"`\$gte`"),
        ({"$or": []}, "one or more"),
        ({"a": float("nan")}, "NaN"),
        ({"a": 2**64}, "64 bits"),
        ({"a": "\ud800"}, "not valid Unicode"),
        (nested(MAX_NESTING + 1), "nested"),
        ({"$or": [{"a": 1}] * MAX_CONDITIONS}, "conditions"),
        ({"a": {"$in": [1] * (MAX_VALUES + 1)}}, "values"),
    ],
)
def test_a_wrong_filter_is_refused_with_its_cause(filter, message):
    with pytest.raises(UsageError, match=f"`filter`: .*{message}"):
        check_filter(filter)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", 0),
        ("offset", True),
        ("retrieval", "dens"),
        ("scope", {"$no": 1}),
        ("collection", 3),
        ("sort", "-"),
        ("fields", "text"),
        ("fields", ["title"]),
        ("min_score", float("inf")),
    ],
)
def test_a_wrong_option_is_named(name, value):
    with pytest.raises(UsageError, match=f"`{name}`"):
        Query.checked(**{name: value})


KEYS = [*TAGS, "author.name", "name", "size", "", ".", "$", "$x", "\ud800", "\0", 1, None]
OPERATORS = ["$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "$in", "$nin", "$exists"]
OPERATORS += ["$and", "$or", "$not"]
SCALARS = [0, -1, 2020, 2**63, 2**64, -(2**70), 0.5, float("inf"), float("nan"), True, False, None]
SCALARS += ["", "oil", "7", "\udfff", b"x", datetime.date.max, datetime.datetime.min, {1}, object]
SCALARS += ["2020-12", "2020-13", "0000-01", "9999-12", "2021-01-01", "0001-01-01T00:00+23:59"]


def anything(rng, depth):
    if depth and (kind := rng.random()) < 0.7:
        size = rng.choice([0, 1, 1, 1, 1, 1, 2, 3])
        if kind < 0.2:
            return [anything(rng, depth - 1) for _ in range(size)]
        names = [rng.choice(rng.choice([KEYS, OPERATORS])) for _ in range(size)]
        return {name: anything(rng, depth - 1) for name in names}
    return rng.choice(SCALARS)


def test_any_value_is_refused_or_means_the_same_to_the_index(tmp_path):
    rng = random.Random(0)
    storable = [each for each in SCALARS[:15] if each not in (2**64, -(2**70))] + SCALARS[-6:]
    tags = [TAGS, {}, *({name: rng.choice(storable) for name in TAGS} for _ in range(12))]
    shard, accepted = shard_of(tmp_path, tags), 0
    columns = slice_of(shard).segment.columns
    shard.close()
    for _ in range(8000):
        filter = {rng.choice([*KEYS, "$and", "$or", "$not"]): anything(rng, 3)}
        try:
            node = parse(filter)
        except UsageError as error:
            assert str(error).encode().startswith(b"`filter`: "), filter
            continue
        accepted += 1
        expected = [passes(node, each) for each in tags]
        assert columns.passing(node).tolist() == expected, filter
        assert [not matches({"$not": filter}, each) for each in tags[:2]] == expected[:2], filter
    assert accepted > 1000
