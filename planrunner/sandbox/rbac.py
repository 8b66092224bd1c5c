"""The PE simulator's users and tokens."""

import re
import secrets
import time
from typing import Any, NamedTuple

from planrunner.sandbox.replies import ApiError

_UNITS = {"y": 365 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}
DEFAULT_LIFETIME = 3600
TEN_YEARS = 10 * _UNITS["y"]


class _Grant(NamedTuple):
    login: str
    expires: float


class Rbac:
    def __init__(self) -> None:
        self.passwords: dict[str, str] = {}
        self._grants: dict[str, _Grant] = {}

    def issue(
        self, login: str, lifetime: float = DEFAULT_LIFETIME, token: str | None = None
    ) -> str:
        token = token or secrets.token_urlsafe(32)
        self._grants[token] = _Grant(login, time.time() + lifetime)
        return token

    def expire_tokens(self) -> None:
        """Expire the tokens issued so far."""
        self._grants = {token: grant._replace(expires=0) for token, grant in self._grants.items()}

    def log_in(self, body: Any) -> dict[str, str]:
        fields = body if isinstance(body, dict) else {}
        login, password = fields.get("login"), fields.get("password")
        lifetime = re.fullmatch(r"(\d+)([ydhms]?)", str(fields.get("lifetime", DEFAULT_LIFETIME)))
        if not (isinstance(login, str) and isinstance(password, str) and lifetime):
            raise ApiError(400, "rbac/schema-violation", "send login, password and maybe lifetime")
        if self.passwords.get(login) != password:
            raise ApiError(401, "rbac/authentication-failed", "Authentication failed.")
        return {
            "token": self.issue(login, int(lifetime[1]) * _UNITS[lifetime[2] or "s"] or TEN_YEARS)
        }

    def login_of(self, token: str | None, *, expired: bool) -> str:
        if token is None:
            raise ApiError(401, "rbac/user-unauthenticated", "Route requires authentication")
        if token not in self._grants:
            raise ApiError(401, "rbac/invalid-token", "Authentication token is invalid.")
        if expired or self._grants[token].expires <= time.time():
            raise ApiError(401, "rbac/token-expired", "Authentication token has expired.")
        return self._grants[token].login
