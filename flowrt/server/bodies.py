"""What a request may hold, and the documents that it stands for."""

import base64
import binascii
import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    WithJsonSchema,
    model_validator,
)

from flowrt.analytics.limits import MAX_FACET_SIZE, MAX_FACETS
from flowrt.document import DEFAULT_COLLECTION, Document
from flowrt.query import MATCH_FIELDS, MAX_DEPTH, MAX_FIELDS, MAX_NAME, Retrieval
from flowrt.server.uploads import uploaded
from flowrt.server.wire import OBJECT_ITEM, TEXT_ITEM, malformed

MAX_QUERIES = 100
MAX_QUERY_CHARACTERS = 20_000
MAX_TOP_K = 1000
# Queries times the depth of their page, which a reply's size and cost follow.
MAX_MATCHES = 20_000
# Several queries times the bytes of their filter, of which each carries a copy.
MAX_FILTER_COPIES = 2 << 20
MAX_DOCUMENTS = 10_000
MAX_DIMENSIONS = 16_384
MAX_ID_CHARACTERS = 4096

_MIME_TYPE = r"[A-Za-z0-9.+-]{1,60}/[A-Za-z0-9.+-]{1,120}"
_DATA_URI = re.compile(rf"data:({_MIME_TYPE})(?:;[^;,]{{1,100}}){{0,8}};base64,", re.IGNORECASE)
_CHARSET = re.compile(r';\s*charset="?([^;"]+)', re.IGNORECASE)
_FLOAT32 = 3.4e38

T = TypeVar("T")


def _kind(item: object) -> str | None:
    return TEXT_ITEM if isinstance(item, str) else OBJECT_ITEM if isinstance(item, dict) else None


def _whole(number: object) -> object:
    """JSON has one kind of number, so 10.0 is an integer."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _as_id(id: object) -> object:
    return str(_whole(id)) if type(_whole(id)) is int else id


TextOr = Annotated[
    Annotated[str, Tag(TEXT_ITEM)] | Annotated[T, Tag(OBJECT_ITEM)],
    Discriminator(
        _kind, custom_error_type="item", custom_error_message="Input should be text or an object"
    ),
]
_TextId = Annotated[str, Field(min_length=1, max_length=MAX_ID_CHARACTERS)]
Id = Annotated[_TextId, BeforeValidator(_as_id, _TextId | int)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]
# These patterns are only for the OpenAPI file: Query says in words what is wrong.
Sort = Annotated[
    str, Field(max_length=MAX_NAME, json_schema_extra={"pattern": r"^(?:[^-]|-[\s\S])"})
]
_FIELD_NAME = rf"^(?:{'|'.join(MATCH_FIELDS)}|tags\.[\s\S]+)$"
FieldName = Annotated[str, Field(max_length=MAX_NAME, json_schema_extra={"pattern": _FIELD_NAME})]
TopK = Annotated[int, Field(ge=1, le=MAX_TOP_K), BeforeValidator(_whole)]
Offset = Annotated[int, Field(ge=0, le=MAX_DEPTH - MAX_TOP_K), BeforeValidator(_whole)]
Facets = Annotated[list[Name], Field(max_length=MAX_FACETS, description="Tags to count values of.")]
FacetSize = Annotated[int, Field(ge=1, le=MAX_FACET_SIZE), BeforeValidator(_whole)]
Number = Annotated[float, Field(ge=-_FLOAT32, le=_FLOAT32)]
Embedding = Annotated[list[Number], Field(min_length=1, max_length=MAX_DIMENSIONS, fail_fast=True)]
# Stands for the grammar in openapi.py, which flowrt.filters checks.
Filter = Annotated[dict[str, Any], WithJsonSchema({"title": "Filter"})]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class QueryItem(Body):
    """A query by text, by a data URI, by a vector or, with `id` alone, by a stored document."""

    id: Id | None = None
    collection: Name | None = Field(None, description="Where the document `id` is.")
    text: str = ""
    uri: str = Field("", description="A data URI. Anything else is only text.")
    embedding: Embedding | None = None


class SearchOptions(BaseModel):
    """Those that a body and a link spell alike."""

    top_k: TopK = 10
    offset: Offset = 0
    retrieval: Retrieval = "hybrid"
    collection: Name | None = None
    fields: Annotated[list[FieldName], Field(max_length=MAX_FIELDS, fail_fast=True)] | None = None
    sort: Sort | None = Field(None, description="A tag's name; `-year` descends.")
    min_score: Number | None = None
    facets: Facets = []
    facet_size: FacetSize = 10
    trace: bool = Field(False, description="Add the route, with the time in each pod.")


class SearchBody(SearchOptions, Body):
    data: list[TextOr[QueryItem]] = Field(
        min_length=1,
        max_length=MAX_QUERIES,
        fail_fast=True,
        description=f"The queries. Text may hold {MAX_QUERY_CHARACTERS} characters.",
        examples=[["oil prices"]],
    )
    filter: Filter | None = None
    mode: Literal["search"] = Field("search", description="Sent by Jinabox, and ignored.")


class SearchParameters(SearchOptions):
    model_config = ConfigDict(extra="forbid")

    q: str = Field(
        max_length=MAX_QUERY_CHARACTERS, description="The query, as text.", examples=["oil prices"]
    )
    filter: str | None = Field(None, description="A filter, as JSON.")


class IndexItem(Body):
    id: Id | None = Field(None, description="By default, a hash of the content.")
    collection: Name | None = None
    text: str = ""
    uri: str = Field("", description="A data URI. Anything else is kept as the tag `uri`.")
    tags: dict[str, Any] = {}
    embedding: Embedding | None = None


class IndexBody(Body):
    data: list[TextOr[IndexItem]] = Field(
        min_length=1,
        max_length=MAX_DOCUMENTS,
        fail_fast=True,
        examples=[[{"id": "a1", "text": "Oil prices rose.", "tags": {"year": 2020}}]],
    )
    collection: Name = Field(DEFAULT_COLLECTION, description="For documents that name none.")
    mode: Literal["index"] = Field("index", description="Sent by Jina's clients, and ignored.")


class DeleteBody(Body):
    """Either `ids` or `filter`."""

    model_config = ConfigDict(
        json_schema_extra={
            "oneOf": [
                {"required": ["ids"], "properties": {"ids": {"type": "array"}}},
                {"required": ["filter"], "properties": {"filter": {"type": "object"}}},
            ],
        }
    )

    ids: Annotated[list[Id], Field(max_length=MAX_DOCUMENTS, fail_fast=True)] | None = Field(
        None, validation_alias=AliasChoices("ids", "data"), examples=[["a1"]]
    )
    filter: Filter | None = None
    collection: Name | None = Field(
        None, description="By default `default` for `ids`, and all collections for `filter`."
    )

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.ids is None) == (self.filter is None):
            raise ValueError("give either `ids` or `filter`")
        return self


def query_document(item: str | QueryItem, collection: str | None, field: str) -> Document:
    if isinstance(item, str):
        return _media(item, field) or Document(text=item)
    doc = _media(item.uri, f"{field}.uri") or Document(text=item.uri)
    return doc.copy(
        id=item.id,
        collection=item.collection or collection or DEFAULT_COLLECTION,
        text=_text(item, doc),
        embedding=item.embedding,
    )


def _text(item: QueryItem | IndexItem, from_uri: Document) -> str:
    is_own = Document(text=item.text).has_text
    return item.text if is_own else from_uri.text or item.text


def new_document(item: str | IndexItem, collection: str, field: str) -> Document:
    """Its `uri` is never set, so that nothing later takes a client's word for a file's name."""
    if isinstance(item, str):
        doc = _media(item, field) or Document(text=item, mime_type="text/plain")
        return doc.copy(collection=collection)
    media = _media(item.uri, f"{field}.uri")
    doc = media or Document(mime_type="text/plain")
    return doc.copy(
        id=item.id,
        collection=item.collection or collection,
        text=_text(item, doc),
        tags={"uri": item.uri} | item.tags if item.uri and not media else item.tags,
        embedding=item.embedding,
    )


def _media(text: str, field: str) -> Document | None:
    if not (found := _DATA_URI.match(text)):
        return None
    try:
        blob = base64.b64decode(text[found.end() :], validate=True)
    except (binascii.Error, ValueError):
        raise malformed(field, "the data URI does not hold valid base64") from None
    charset = _CHARSET.search(found[0])
    return uploaded(blob, found[1].lower(), charset[1] if charset else "", field)
