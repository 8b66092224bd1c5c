"""Which workers live, and which of them does the background work."""

import time

from sqlalchemy import Connection, select

from planrunner.store.rows import put
from planrunner.store.schema import leases, workers

LEASE = 15.0
"""Seconds for which a heartbeat vouches for a worker."""

_BACKGROUND = "background"


def heartbeat(conn: Connection, worker: str) -> bool:
    """Renew a worker's lease, and tell whether the background work is now its own."""
    now = time.time()
    conn.execute(workers.delete().where(workers.c.expires_at < now - 3600))
    put(conn, workers, {"id": worker}, {"expires_at": now + LEASE})
    holder = conn.scalar(select(leases.c.worker).where(leases.c.name == _BACKGROUND))
    if holder in living(conn):
        return bool(holder == worker)
    put(conn, leases, {"name": _BACKGROUND}, {"worker": worker})
    return True


def retire(conn: Connection, worker: str) -> None:
    conn.execute(workers.delete().where(workers.c.id == worker))


def living(conn: Connection) -> set[str]:
    return set(conn.scalars(select(workers.c.id).where(workers.c.expires_at > time.time())))
