"""A token's filter, on the way in and on the way out."""

import pytest

from flowrt import Flow
from flowrt.filters import parse, passes_wholly

CARELESS_STORE = """
from flowrt import Document, Executor, Query

class Store(Executor):
    def search(self, docs):
        for doc in docs:
            for id, team in (("pay", "hr"), ("leads", "sales"), ("deals", "sales")):
                tags = {"team": team} if Query.of(doc).fields is None else {}
                doc.matches.append(Document(id=id, tags=tags))
            doc.chunks = [Document(matches=list(doc.matches))]
"""


def test_the_scope_binds_a_store_that_ignores_it(project):
    project.write("own.py", CARELESS_STORE)
    path = project.write("own.yml", '!Flow\npods: [{name: own, uses: "own.py:Store"}]')
    with Flow.load(path, project.workspace) as flow:
        for scope in ({"team": "sales"}, {"team": {"$ne": "hr"}}):
            [answer] = flow.search("x", scope=scope, fields=["text"], top_k=1)
            assert [(match.id, match.tags) for match in answer.matches] == [("leads", {})]
            assert [match.id for match in answer.chunks[0].matches] == ["leads", "deals"]


@pytest.mark.parametrize(
    ("scope", "tags", "expected"),
    [
        ({"team": "a"}, {"team": ["a", "b"]}, False),
        ({"team": "a"}, {"team": ["a"], "other": [1, 2]}, True),
        ({"org.team": "a"}, {"org": {"team": "a"}, "org.team": "b"}, False),
        ({"org.team": "a"}, {"org": [{"team": "a"}, {"team": "b"}]}, False),
        ({"$or": [{"team": "a"}, {"team": "b"}]}, {"team": ["a", "b"]}, True),
        ({"level": {"$gte": 1, "$lte": 3}}, {"level": [0, 9]}, False),
        ({"level": 1}, {"level": [1, True]}, False),
        ({"team": {"$ne": "b"}, "by": {"$exists": True}}, {"team": [1, 2], "by": {"x": 1}}, True),
    ],
)
def test_every_value_of_a_write_must_pass(scope, tags, expected):
    assert passes_wholly(parse(scope), tags) is expected
