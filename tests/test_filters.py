import datetime

import pytest

from flowrt import Query
from flowrt.errors import UsageError
from flowrt.filters import MAX_CONDITIONS, MAX_NESTING, MAX_VALUES, check_filter, matches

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
