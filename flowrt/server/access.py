"""Who may call: tokens, and the hosts and origins that the server answers."""

import hashlib
import hmac
import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import orjson
import yaml
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from starlette.requests import Request

from flowrt.document import Key
from flowrt.errors import UsageError
from flowrt.filters import check_filter
from flowrt.server.wire import Refusal

TOKEN_VARIABLE = "FLOWRT_TOKEN"

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?", re.ASCII)
_ORIGIN = re.compile(rf"https?://{_HOST.pattern}", re.ASCII)


class Token(BaseModel):
    """One entry of a tokens file. A token that writes may also read."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    token: str = Field(min_length=16, pattern=r"^[!-~]+$", repr=False)
    access: Literal["read", "write"] = "read"
    filter: dict[str, Any] | None = Field(default=None, min_length=1)
    name: str = ""

    def require_writing(self) -> None:
        if self.access != "write":
            raise Refusal(403, "this token may only read", "Authorization")

    def require_everything(self) -> None:
        if self.filter is not None:
            message = "this covers the whole index, so it needs a token with no filter"
            raise Refusal(403, message, "Authorization")

    def sign(self, key: Key) -> str:
        """Lets a link stand in for this token, for one document: an <img> sends no header."""
        signature = hmac.digest(self.token.encode(), orjson.dumps(key), "sha256")
        return signature[:16].hex()


def caller(request: Request) -> Token:
    """The token that the guard accepted for this request."""
    token: Token = request.scope["auth"]
    return token


def load_tokens(path: Path | None) -> list[Token]:
    """Those of a file, and the one in the environment, which workers must not inherit."""
    tokens = []
    if secret := os.environ.pop(TOKEN_VARIABLE, ""):
        tokens += _checked([{"token": secret, "access": "write"}], TOKEN_VARIABLE)
    if path:
        try:
            tokens += _checked(yaml.safe_load(path.read_bytes()), str(path))
        except yaml.YAMLError as error:
            # The error's own text quotes the line, which may hold a token.
            mark = getattr(error, "problem_mark", None)
            raise UsageError(f"{path}:{mark.line + 1 if mark else 1}: invalid YAML") from None
    if len({each.token for each in tokens}) < len(tokens):
        raise UsageError(f"{path}: two entries have the same token; give each its own")
    return tokens


def _checked(entries: object, source: str) -> list[Token]:
    if not entries or not isinstance(entries, list):
        raise UsageError(f"{source}: expected a list, such as `- {{token: ..., access: read}}`")
    try:
        tokens = TypeAdapter(list[Token]).validate_python(entries)
    except ValidationError as error:
        first = error.errors()[0]
        number, *field = first["loc"]
        name = f"`{field[0]}`: " if field else ""
        raise UsageError(f"{source}: token {int(number) + 1}: {name}{first['msg']}") from None
    for number, (token, entry) in enumerate(zip(tokens, entries), 1):
        try:
            # An emptied `filter:` must not pass for no filter.
            if "filter" in entry:
                check_filter(token.filter)
        except UsageError as error:
            raise UsageError(f"{source}: token {number}: {error}") from None
    return tokens


@dataclass(frozen=True)
class Allowed:
    """Names besides this machine's own, and the other sites whose pages may call."""

    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()


class Access:
    def __init__(self, tokens: Sequence[Token], allowed: Allowed, bound: str) -> None:
        # By digest, so that the time of a look-up says nothing about a token.
        self._tokens = {_digest(each.token.encode()): each for each in tokens}
        self._anyone = None if tokens else Token(token=secrets.token_hex(), access="write")
        self._hosts = {"localhost", socket.gethostname().lower(), bound.lower()}
        for host in allowed.hosts:
            if not (found := _HOST.fullmatch(host.lower())):
                raise UsageError(f"--allow-host takes a name such as example.com, not {host!r}")
            self._hosts.add(found[1] or found[2])
        self._origins = {origin.lower().removesuffix("/") for origin in allowed.origins}
        for origin in self._origins:
            if not _ORIGIN.fullmatch(origin):
                raise UsageError(
                    f"--allow-origin takes one site such as https://example.com, not {origin!r}"
                )

    def check_host(self, host: str) -> None:
        """Another site can point its own name at this machine, but cannot own an address."""
        found = _HOST.fullmatch(host.lower())
        name = (found[1] or found[2]) if found else ""
        if name not in self._hosts:
            try:
                socket.inet_pton(socket.AF_INET6 if ":" in name else socket.AF_INET, name)
            except OSError:
                message = f"unknown Host {host[:200]!r}; start the server with --allow-host"
                raise Refusal(403, message, "Host") from None

    def is_other_site(self, origin: str, host: str) -> bool:
        """False for the server's own page, and true for an allowed site. Any other is refused."""
        if origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}"):
            return False
        if origin.lower() not in self._origins:
            message = f"unknown Origin {origin[:200]!r}; start the server with --allow-origin"
            raise Refusal(403, message, "Origin")
        return True

    def authenticate(self, authorization: bytes) -> Token:
        scheme, _, secret = authorization.partition(b" ")
        token = self._anyone or (
            self._tokens.get(_digest(secret.strip())) if scheme.lower() == b"bearer" else None
        )
        if token is None:
            problem = "the token is not valid" if authorization else "this server needs a token"
            message = f"{problem}; send `Authorization: Bearer TOKEN`"
            raise Refusal(401, message, "Authorization", {"www-authenticate": "Bearer"})
        return token

    def signer(self, key: Key, signature: str) -> Token:
        for token in [self._anyone] if self._anyone else self._tokens.values():
            if hmac.compare_digest(token.sign(key).encode(), signature.encode()):
                return token
        raise Refusal(403, "this link is no longer valid; search again", "signature")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()
