import pytest

from flowrt.sources.inputs import Input
from flowrt.sources.places import Found, Place
from flowrt.sources.selection import Selection
from flowrt.spec.schema import InputSpec


class Shelf(Place):
    def __init__(self, name):
        self.name = name

    def files(self, *_):
        yield Found(f"it's/{self.name}", b"/caf\xe9/" + self.name.encode(), 12, 1.5, "15 16")


@pytest.mark.parametrize(
    ("name", "stamp"),
    [("a.md", "14d561c9cce7b0b208f7516fd82b"), ("a.csv", "14d561c9cce7d6f8370a8dbb2e76")],
)
def test_stamps_are_those_of_released_workspaces(passing, name, stamp):
    """If they change, every file is read again, and every paid reader is called again."""
    source = Input("in", "in", InputSpec(source="in", tags_from="tags.csv"), Shelf(name))
    selection = Selection(source, passing.spec, "shape", passing.workspace)
    [file] = selection.files(lambda path: {"né": [1, "a"]})
    assert file.stamp.hex() == stamp
