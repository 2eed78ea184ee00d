import pytest

from flowrt.errors import UsageError
from flowrt.sources.inputs import SCHEMES
from flowrt.sources.places import Feed


class Trees(Feed):
    """A whole kind of source: `trees://ash,elm` gives a record for each name."""

    def writes(self, intake):
        names = self.address.removeprefix("trees://").split(",")
        return intake.objects({"key": name, "text": f"{name}.", "size": "12"} for name in names)


def test_a_new_source_is_a_class_and_an_entry(synced, monkeypatch):
    monkeypatch.setitem(SCHEMES, "trees", Trees)
    settings = {"id_field": "key", "types": {"size": "number"}, "prune": True}
    with synced.open() as flow:
        assert flow.sync(["wood=trees://me:secret@ash,elm,oak"], **settings).indexed == 3
        report = flow.sync(["wood=trees://ash,elm,yew"], **settings)
    assert (report.indexed, report.unchanged, report.deleted) == (1, 2, 1)
    assert {id: (doc.text, doc.tags) for id, doc in synced.documents().items()} == {
        name: (f"{name}.", {"size": 12}) for name in ("ash", "elm", "yew")
    }


def test_only_the_manual_has_flowrts_own_scheme(passing):
    with pytest.raises(UsageError, match="Try flowrt://manual"):
        passing.read(["flowrt://docs"])
