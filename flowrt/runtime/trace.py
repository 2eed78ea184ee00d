"""Route traces in the log."""

import logging

from flowrt.routing.request import Request

log = logging.getLogger("flowrt.route")


def is_tracing() -> bool:
    return log.isEnabledFor(logging.INFO)


def log_routes(request: Request) -> None:
    if request.trace:
        routes = dict.fromkeys("▸".join(hop.name for hop in route) for route in request.routes)
        for route in routes:
            log.info("request %d: %s", request.number, route)
