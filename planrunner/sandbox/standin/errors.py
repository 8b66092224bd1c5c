"""The Bolt stand-in's errors, in Bolt's shape."""

from typing import Any


class PlanError(Exception):
    def __init__(self, kind: str, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.value = {"kind": kind, "msg": message, "details": details or {}}


class UnsupportedError(PlanError):
    def __init__(self, what: str) -> None:
        message = f"the Bolt stand-in does not support {what}; this needs real Bolt"
        super().__init__("stand-in/unsupported", message)
