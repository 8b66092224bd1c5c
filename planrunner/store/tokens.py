"""API tokens. Only a hash is kept; 256 random bits need no salt or stretching."""

import hashlib
import secrets
import time

from sqlalchemy import Connection, select

from planrunner.store.schema import tokens


def create(conn: Connection, user: str) -> str:
    token = "prt_" + secrets.token_urlsafe(32)
    conn.execute(
        tokens.insert().values(digest=_digest(token), user_name=user, created_at=time.time())
    )
    return token


def user_of(conn: Connection, token: str) -> str | None:
    user: str | None = conn.scalar(
        select(tokens.c.user_name).where(tokens.c.digest == _digest(token))
    )
    return user


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
