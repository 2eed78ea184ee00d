"""Secrets come from the environment, and are cut out of whatever a service says."""

import base64
import json
import os
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from flowrt.errors import UsageError

# Anything shorter would garble messages, and protects nothing.
_SHORTEST = 4
_known: set[str] = set()


def secret(variable: str) -> str:
    """The value of an environment variable. From now on no RemoteError shows it."""
    if value := os.environ.get(variable, "").strip():
        if not value.isprintable():
            raise UsageError(f"the environment variable {variable} holds a control character")
        hide([value])
        return value
    # Anything else may be the secret itself, put where its variable's name belongs.
    if re.fullmatch(r"[A-Z][A-Z0-9]{0,14}(_[A-Z0-9]{1,15})*", variable):
        raise UsageError(f"the environment variable {variable} is not set")
    raise UsageError(
        "an `_env` argument names no environment variable that is set. "
        "Give the variable's name, not its value."
    )


def hide(values: Iterable[str]) -> None:
    for value in values:
        if len(value) >= _SHORTEST:
            _known.update([value, quote(value, safe=""), json.dumps(value)[1:-1]])


def redact(text: str) -> str:
    for value in sorted(_known, key=len, reverse=True):
        text = text.replace(value, "***")
    return text


def basic_auth(user: str, password: str) -> str:
    """The value of an Authorization header."""
    token = base64.b64encode(f"{user}:{password}".encode()).decode()
    hide([password, token])
    return f"Basic {token}"


def public_url(url: str) -> str:
    """A URL without its credentials and its query, which may hold a key."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("`url` must look like http://host:port/path or https://host/path")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def split_credentials(url: str) -> tuple[str, dict[str, str]]:
    """The URL without a user and password, and the header that stands for them."""
    parts = urlsplit(url)
    hide(value for _, value in parse_qsl(parts.query))
    bare = public_url(url) + (f"?{parts.query}" if parts.query else "")
    if parts.username is None:
        return bare, {}
    header = basic_auth(unquote(parts.username), unquote(parts.password or ""))
    return bare, {"Authorization": header}
