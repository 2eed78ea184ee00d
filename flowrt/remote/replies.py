"""What a service answered, and what that means for the call."""

import contextlib
import email.utils
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from flowrt.errors import FlowrtError
from flowrt.remote.secrets import redact

_MAX_MESSAGE = 500
_SPENT = (
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
)


@dataclass
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes

    @cached_property
    def json(self) -> Any:
        """The body as JSON, or None if it is something else."""
        try:
            return orjson.loads(self.body)
        except orjson.JSONDecodeError:
            return None

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def error(self) -> dict[str, Any]:
        """The error object of the body, whether it is nested or flat."""
        if not isinstance(body := self.json, dict):
            return {}
        found = body.get("error") or body.get("errors") or body
        found = found[0] if isinstance(found, list) else found
        return found if isinstance(found, dict) else {"message": found}

    @property
    def retry_after(self) -> float:
        """Seconds that the service asks to be left alone."""
        value = self.headers.get("retry-after", "")
        with contextlib.suppress(ValueError):
            return max(0.0, float(self.headers.get("retry-after-ms", "")) / 1000)
        with contextlib.suppress(ValueError):
            return max(0.0, float(value))
        with contextlib.suppress(ValueError):
            return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
        return 0.0

    @property
    def is_out_of_quota(self) -> bool:
        return self.status == 402 or any(self.error.get(key) in _SPENT for key in ("type", "code"))

    @property
    def is_too_large(self) -> bool:
        # llama.cpp says so under status 500.
        return self.status == 413 or (self.status == 500 and b"too large" in self.body)

    @property
    def may_pass_later(self) -> bool:
        if (advice := self.headers.get("x-should-retry")) in ("true", "false"):
            return advice == "true"
        passing = self.status in (408, 424, 429) or (self.status >= 500 and self.status != 501)
        return passing and not self.is_too_large

    def describe(self) -> str:
        said = self.error.get("message") or self.error.get("reason")
        text = redact(str(said or self.body.decode(errors="replace")))
        return f"status {self.status}: {' '.join(text[:_MAX_MESSAGE].split())}".removesuffix(": ")


class RemoteError(FlowrtError):
    """A call failed for good. `smaller_may_pass` says that its size or one item may be why."""

    def __init__(
        self, message: str, reply: Reply | None = None, smaller_may_pass: bool = False
    ) -> None:
        super().__init__(redact(message))
        self.reply, self.smaller_may_pass = reply, smaller_may_pass
