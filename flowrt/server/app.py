"""The application: its groups of routes, behind the guard."""

from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Route

from flowrt.server import bulk, media, monitoring, openapi, page, searching, sql, writing
from flowrt.server.access import Access
from flowrt.server.bodies import SearchParameters
from flowrt.server.guard import Guard
from flowrt.server.service import Service
from flowrt.server.wire import JsonRoute, Refusal, invalid


def make_app(service: Service, access: Access, needs_token: bool) -> FastAPI:
    app = FastAPI(
        title="flowrt",
        version=version("flowrt"),
        # Their pages load scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses=openapi.ERRORS,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={HTTPException: _no_route, RequestValidationError: _bad_parameter},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    metrics = monitoring.Metrics(service)
    app.add_middleware(Guard, access=access, observe=metrics.observe)
    app.openapi = cache(lambda: openapi.describe(app, needs_token))  # type: ignore[method-assign]
    router = app.router
    router.route_class = JsonRoute

    # Routes are tried in this order. A new one needs a token unless guard.py lists it as public.
    searching.add_routes(router, service)
    sql.add_routes(router, service)
    bulk.add_routes(router, service, writing.add_routes(router, service))
    media.add_routes(router, service)
    monitoring.add_routes(router, service, metrics)
    page.add_routes(router)
    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    if error.status_code != 405:
        raise Refusal(error.status_code, "there is no such route; /openapi.json lists them", "path")
    path = request.scope["path"]
    routes = [route for route in request.app.routes if isinstance(route, Route)]
    methods = {
        name for each in routes if each.path_regex.match(path) for name in each.methods or ()
    }
    allowed = ", ".join(sorted(methods))
    raise Refusal(405, f"this path takes only {allowed}", "method", {"allow": allowed})


async def _bad_parameter(request: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    raise invalid(first | {"loc": first["loc"][1:]}, SearchParameters.model_fields)
