"""Giving a final state to the runs of workers that have vanished."""

import time
from collections.abc import Awaitable, Callable

import structlog
from sqlalchemy import Connection

from planrunner.model import RunError, State, Verdict
from planrunner.store import queue, workers
from planrunner.store.database import Database

log = structlog.get_logger()

PAUSE = 2.0
LOST = Verdict(
    state=State.LOST,
    error=RunError(
        kind="planrunner/lost",
        msg="the run's worker vanished; it will not be started again, so check its nodes",
    ),
)


class Reaper:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._up_since: float | None = None
        self._last_step = 0.0

    async def step(self, on_duty: Callable[[], Awaitable[bool]]) -> None:
        """Reap, once the database has taken writes for a whole lease.

        After an outage every heartbeat is old, and healthy workers need that long to show it. So
        too after a gap between steps: the whole machine may have been suspended.
        """
        up_since, self._up_since = self._up_since, None
        await self._database.write(workers.prove_writable)
        if up_since is None or time.time() - self._last_step > workers.LEASE * 2 / 3:
            up_since = time.monotonic()
        self._last_step = time.time()
        if time.monotonic() - up_since >= workers.LEASE and await on_duty():
            for run_id in await self._database.write(_reap):
                log.error("run_lost", run_id=run_id)
        self._up_since = up_since


def _reap(conn: Connection) -> list[str]:
    living = workers.living(conn)
    orphans = [run_id for run_id, worker in queue.running(conn).items() if worker not in living]
    return [run_id for run_id in orphans if queue.finish(conn, run_id, LOST)]
