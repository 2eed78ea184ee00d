"""Calling remote services from an `async` executor. See docs/remote.md."""

from flowrt.remote.client import Remote, encode_json
from flowrt.remote.replies import RemoteError, Reply
from flowrt.remote.secrets import basic_auth, public_url, secret
from flowrt.remote.splitting import Splitter, together

__all__ = [
    "Remote",
    "RemoteError",
    "Reply",
    "Splitter",
    "basic_auth",
    "encode_json",
    "public_url",
    "secret",
    "together",
]
