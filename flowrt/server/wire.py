"""JSON in and out, and the one shape of an error."""

import re
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from flowrt.errors import suggest
from flowrt.json_text import to_json
from flowrt.store.hints import Hint

SEARCH_PATH = "/api/search"
RETRY_SOON = {"retry-after": "1"}

# The kinds of item in `data`. Pydantic puts them in an error's location, but they are no fields.
TEXT_ITEM, OBJECT_ITEM = "<text>", "<object>"
_ITEM_HINT = "A document keeps fields of your own in `tags`."


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content)


class Refusal(Exception):
    """Raised anywhere in a request, to answer it with an error."""

    def __init__(
        self, status: int, message: str, field: str = "", headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.field, self.headers = status, message, field, headers

    def response(self, path: str) -> Response:
        body: dict[str, Any] = {"error": {"message": self.message, "field": self.field}}
        if path == SEARCH_PATH:
            # Jinabox ignores the status, and throws without this.
            body["search"] = {"docs": []}
        return Json(body, self.status, self.headers)


def hints_field(hints: Sequence[Hint]) -> dict[str, Any]:
    """A hint has the shape of an error. A reply with none has no such field."""
    return {"hints": [hint._asdict() for hint in hints]} if hints else {}


def malformed(field: str, problem: str) -> Refusal:
    return Refusal(400, f"`{field}`: {problem}", field)


def invalid(error: Mapping[str, Any], known: Mapping[str, FieldInfo]) -> Refusal:
    """One of pydantic's errors. `known` holds the fields of the outermost object."""
    parts = [part for part in error["loc"] if part not in (TEXT_ITEM, OBJECT_ITEM)]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in parts)
    problem = error["msg"].removeprefix("Value error, ")
    problem = re.sub(r"^(Input|String|List) should", "it should", problem)
    if error["type"] == "missing":
        problem = "it is missing"
        if (field := known.get(parts[0])) and field.examples and len(parts) == 1:
            problem += f"; an example is {to_json(field.examples[0]).decode()}"
    if error["type"] == "extra_forbidden":
        hint = suggest(parts[0][:80], known) if len(parts) == 1 else _ITEM_HINT
        problem = f"there is no such field. {hint}"
    return malformed(place.removeprefix(".") or "body", problem)


class JsonRoute(APIRoute):
    """Calls `endpoint(request, body)` with the body parsed and checked in one pass.

    That is several times as fast as FastAPI's general way, and takes any content type.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        model: type[BaseModel] | None = get_type_hints(self.endpoint).get("body")
        if model is None:
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                body = model.model_validate_json(await request.body())
            except ValidationError as error:
                first = error.errors(include_input=False, include_url=False)[0]
                raise invalid(first, model.model_fields) from None
            response: Response = await self.endpoint(request, body)
            return response

        return handle
