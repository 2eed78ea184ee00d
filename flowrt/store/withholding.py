"""What a manifest leaves out, since it is shown, copied and put into snapshots."""

import hashlib
import re
from typing import Any

_SECRET_NAME = re.compile(
    "KEY(?!WORD)|(?<!MAX_)TOKEN(?!IZ)|SECRET|PASS(?!AGE)|AUTH(?!OR(?!I))|CREDENTIAL|DSN",
    re.IGNORECASE,
)
# A URL with a user or a query.
_SECRET_VALUE = re.compile(r"://(?:[^/\s]*[:@]\S*@|[^/\s]*@|\S*\?\S*=)")
_HIDDEN = "<hidden "


def is_secret(variable: str, value: str) -> bool:
    is_url = "URL" in variable.upper()
    return is_url or bool(_SECRET_NAME.search(variable) or _SECRET_VALUE.search(value))


def concealed(value: Any, name: str = "") -> Any:
    """Settings in which a short hash stands for each secret, so that they still compare."""
    if isinstance(value, dict):
        return {key: concealed(each, f"{name} {key}") for key, each in value.items()}
    if isinstance(value, list):
        return [concealed(each, name) for each in value]
    if not isinstance(value, str) or not value or value.startswith(_HIDDEN):
        return value
    if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value):
        return f"{_HIDDEN}{hashlib.sha256(value.encode()).hexdigest()[:6]}>"
    return value
