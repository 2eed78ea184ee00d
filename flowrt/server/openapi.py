"""The parts of the OpenAPI file that FastAPI cannot derive. Replies are not checked as they go."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from flowrt.runtime.writes import Status
from flowrt.server.wire import SEARCH_PATH


class Problem(BaseModel):
    message: str
    field: str


class ErrorReply(BaseModel):
    error: Problem


class Score(BaseModel):
    value: float | None


class Chunk(BaseModel):
    id: str
    text: str
    tags: dict[str, Any]
    score: Score


class Match(Chunk):
    collection: str
    uri: str
    mimeType: str
    chunks: list[Chunk]


class FacetValue(BaseModel):
    value: str | float | bool | None
    count: int


class Answer(BaseModel):
    id: str
    text: str
    uri: str
    mimeType: str
    matches: list[Match]
    facets: dict[str, list[FacetValue]] = {}


class Answers(BaseModel):
    docs: list[Answer]


class Hop(BaseModel):
    pod: str
    waited_ms: float
    ms: float


class SearchReply(BaseModel):
    search: Answers
    hints: list[Problem] = []
    trace: list[list[Hop]] = []


class Written(BaseModel):
    id: str
    collection: str
    status: Status
    pod: str
    error: str


class Writes(BaseModel):
    docs: list[Written]
    counts: dict[str, int]


class IndexReply(BaseModel):
    index: Writes


class DeleteReply(BaseModel):
    delete: Writes
    hints: list[Problem] = []


ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "The request is refused. `field` says where."},
    "5XX": {"model": ErrorReply, "description": "A pod failed, or the server is overloaded."},
}


def describe(app: FastAPI, needs_token: bool) -> dict[str, Any]:
    document: dict[str, Any] = _with_filters(FastAPI.openapi(app))
    document["components"]["schemas"] |= _filter_grammar()
    for parameter in document["paths"][SEARCH_PATH]["get"]["parameters"]:
        if parameter["name"] == "filter":
            del parameter["schema"]
            parameter["content"] = {"application/json": {"schema": _ref("Filter")}}
    if needs_token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in ("/health", "/ready") else [{"token": []}]
    return document


def _with_filters(schema: Any) -> Any:
    if schema == {"title": "Filter"}:
        return _ref("Filter")
    if isinstance(schema, dict):
        return {name: _with_filters(value) for name, value in schema.items()}
    return list(map(_with_filters, schema)) if isinstance(schema, list) else schema


def _ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _filter_grammar() -> dict[str, Any]:
    value = {"type": ["string", "number", "boolean", "null"]}

    def level(name: str, operators: dict[str, Any], example: object) -> dict[str, Any]:
        several = {"type": "array", "minItems": 1, "items": _ref(name), "examples": [[example]]}
        return {
            "examples": [example],
            "type": "object",
            "properties": {"$and": several, "$or": several, "$not": _ref(name), **operators},
            "patternProperties": {"^[^$]": {"anyOf": [value, _ref("Condition")]}},
            "additionalProperties": False,
        }

    operators = {
        **dict.fromkeys(("$eq", "$ne"), value),
        **{name: {"type": ["string", "number"]} for name in ("$gt", "$gte", "$lt", "$lte")},
        **{name: {"type": "array", "items": value} for name in ("$in", "$nin")},
        "$exists": {"type": "boolean"},
    }
    return {
        "Filter": level("Filter", {}, {"year": {"$gte": 2020}}),
        "Condition": level("Condition", operators, {"$gte": 2020}) | {"minProperties": 1},
    }
