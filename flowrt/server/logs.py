"""The server's log, as text or as JSON Lines."""

import datetime as dt
import logging

import orjson


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": dt.datetime.fromtimestamp(record.created, dt.UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().encode(errors="backslashreplace").decode(),
            **(record.args if isinstance(record.args, dict) else {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps(line, default=str).decode()


def set_up(as_json: bool) -> None:
    """Send uvicorn's warnings where flowrt's go. JSON logs also hold a line per request."""
    own, uvicorn = logging.getLogger("flowrt"), logging.getLogger("uvicorn")
    uvicorn.handlers, uvicorn.propagate = own.handlers, False
    logging.getLogger("flowrt.server").setLevel(logging.INFO)
    if as_json:
        logging.getLogger("flowrt.http").setLevel(logging.INFO)
        for handler in own.handlers:
            handler.setFormatter(JsonLines())
