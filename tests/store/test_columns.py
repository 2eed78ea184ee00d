import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from flowrt.filters import in_order, matches, parse, sort_value
from flowrt.store.arrays import MappedArrays, save_arrays
from flowrt.store.columns import Columns

NUMBERS = [0, 1, 1.0, -2.5, 7, 2**53, 2**53 + 1, float(2**53), 2**64 - 1, -(2**63), float("inf")]
TEXTS = ["", "1", "a", "a\0", "é", "😀", "2020", "2020-13-01"]
DATES = ["2020-03", "2020-03-01", "2020-03-01T02:00+02:00", "2020-02-29 23:59:59.5", "2020-03-31"]

orderable = st.sampled_from(NUMBERS + TEXTS + DATES)
scalars = orderable | st.booleans() | st.none()
names = st.sampled_from(["a", "b", "a.b"])
values = st.recursive(
    scalars | st.sampled_from([float("nan"), b"x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)
documents = st.lists(st.dictionaries(names, values), min_size=1, max_size=12)
conditions = st.one_of(
    scalars,
    st.dictionaries(st.sampled_from(["$gt", "$gte", "$lt", "$lte", "$ne"]), orderable, min_size=1),
    st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(scalars, max_size=4), min_size=1),
    st.fixed_dictionaries({"$exists": st.booleans()}),
)
filters = st.recursive(
    st.dictionaries(names, conditions, min_size=1, max_size=1),
    lambda inner: (
        st.fixed_dictionaries({"$not": inner})
        | st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(inner, min_size=1, max_size=2))
    ),
    max_leaves=3,
)


@settings(max_examples=250)
@given(documents, st.lists(filters, min_size=3, max_size=6))
def test_columns_answer_as_each_document_would(tags, several):
    columns = Columns(Columns.build(tags), len(tags))
    for filter in several:
        assert columns.passing(parse(filter)).tolist() == [matches(filter, each) for each in tags]
    for sort in ("a", "-a", "a.b", "-b"):
        expected = in_order(((sort_value(each, sort), n) for n, each in enumerate(tags)), sort)
        assert columns.order(sort)[0].argsort(kind="stable").tolist() == expected


def test_every_value_meets_every_operand():
    tags = [{"a": value} for value in (*NUMBERS, *TEXTS, *DATES, True, False)]
    tags += [{"a": f"word{n}"} for n in range(40)]
    columns = Columns(Columns.build(tags), len(tags))
    for operator in ("$eq", "$gt", "$gte", "$lt", "$lte"):
        for operand in NUMBERS + TEXTS + DATES:
            filter = {"a": {operator: operand}}
            expected = [matches(filter, each) for each in tags]
            assert columns.passing(parse(filter)).tolist() == expected, filter


def test_five_hundred_columns_from_a_file(tmp_path):
    tags = [
        {f"c{n}": f"v{row % (n + 1)}" if n % 2 else row for n in range(500)} for row in range(9)
    ]
    save_arrays(tmp_path / "file", Columns.build(tags))
    columns = Columns(MappedArrays(tmp_path / "file", verify=True), len(tags))
    assert len(columns.paths) == 500
    assert np.flatnonzero(columns.passing(parse({"c3": "v1", "c498": {"$gt": 1}}))).tolist() == [5]
    column = columns.get("c1")
    assert [column.value(code) for code in column.codes[:3]] == ["v0", "v1", "v0"]
