"""The columns of a shard's tables, and the rule that gives each tag a type."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntFlag, auto
from typing import NamedTuple

import pyarrow as pa

MAX_TAG_COLUMNS = 2000
DAY_LENGTH = len("2000-01-01")

_TYPES = {
    "integer": pa.int64(),
    "float": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "text": pa.string(),
    # A facet's value: text whose first character tells a string from a number or a boolean.
    "marked": pa.string(),
}


class Kind(IntFlag):
    """What is found among the values of a tag."""

    INTEGER = auto()
    FLOAT = auto()
    BOOLEAN = auto()
    DAY = auto()
    MOMENT = auto()
    TEXT = auto()
    SEVERAL = auto()


# The first that covers every kind found is the tag's type. If none does, it is text.
_COVERS = {
    "integer": Kind.INTEGER,
    "float": Kind.INTEGER | Kind.FLOAT,
    "boolean": Kind.BOOLEAN,
    "date": Kind.DAY,
    "timestamp": Kind.DAY | Kind.MOMENT,
}

# By a tag's path: its kinds, and how many values it has.
Census = dict[str, tuple[int, int]]


class Field(NamedTuple):
    """`tag` is a tag's path, or None for a built-in column, which is known by its name."""

    name: str
    type: str = "text"
    tag: str | None = None
    is_list: bool = False

    @property
    def value_type(self) -> pa.DataType:
        return _TYPES[self.type]

    @property
    def arrow(self) -> pa.Field:
        return pa.field(self.name, pa.list_(self.value_type) if self.is_list else self.value_type)


class Measure(NamedTuple):
    """One group's share of an aggregate. `total` is a sum of floats; no column counts rows.

    `cutoff` lets a page leave out groups whose count is far below that of its `top` commonest.
    Its value, the same in each row of the page, is the highest count that may be left out.
    """

    operation: str
    column: str = ""
    top: int = 0

    @property
    def name(self) -> str:
        return f"#{self.operation}:{self.column}"

    @property
    def merged_by(self) -> str:
        """The aggregate that makes one share of several."""
        return self.operation if self.operation in ("min", "max") else "sum"

    def arrow(self, schema: pa.Schema) -> pa.Field:
        kind = {"count": pa.int64(), "cutoff": pa.int64(), "total": pa.float64()}.get(
            self.operation
        )
        return pa.field(self.name, kind or schema.field(self.column).type)


KEY = COLLECTION, ID = Field("collection"), Field("id")
OF_DOCUMENT = Field("text"), Field("uri"), Field("mime_type")
CHUNK_NUMBER = Field("chunk_number", "integer")
OF_CHUNK = Field("chunk_id"), Field("text"), Field("chunk_tags")
OF_HIT = Field("rank", "integer"), Field("score", "float")

BUILT_IN = {
    "documents": (*KEY, *OF_DOCUMENT),
    "chunks": (*KEY, CHUNK_NUMBER, *OF_CHUNK),
    "hits": (*OF_HIT, *KEY, *OF_DOCUMENT),
}


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def combined(parts: Iterable[Mapping[str, Sequence[int]]]) -> Census:
    census: Census = {}
    for part in parts:
        for path, (kinds, count) in part.items():
            before = census.get(path, (0, 0))
            census[path] = before[0] | kinds, before[1] + count
    return census


def type_of(kinds: int) -> str:
    kinds &= ~Kind.SEVERAL.value
    return next((each for each, covered in _COVERS.items() if kinds | covered == covered), "text")


def fields_of(built_in: Sequence[Field], census: Census) -> list[Field]:
    fields = list(built_in)
    # An engine may ignore case.
    taken = {each.name.lower() for each in fields}
    commonest = sorted(census, key=lambda path: (-census[path][1], path))[:MAX_TAG_COLUMNS]
    for path in sorted(commonest, key=lambda path: (path.lower(), path.swapcase())):
        name = path.replace("\0", " ")
        while not name or name.lower() in taken:
            name = f"tags.{name}"
        taken.add(name.lower())
        kinds = census[path][0]
        fields.append(Field(name, type_of(kinds), path, bool(kinds & Kind.SEVERAL)))
    return fields
