"""The PE simulator's errors, in PE's shape."""

from typing import Any


class ApiError(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"kind": f"puppetlabs.{kind}", "msg": message, "details": {}}


def required(body: Any, key: str, kind: type) -> Any:
    value = body.get(key) if isinstance(body, dict) else None
    if not isinstance(value, kind):
        raise ApiError(400, "orchestrator/validation-error", f"{key} must be a {kind.__name__}")
    return value
