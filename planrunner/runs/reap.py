"""Giving a final state to the runs of workers that have vanished."""

import time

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
    def __init__(self, database: Database, *, only_without_workers: bool = False) -> None:
        self._database = database
        self._only_without_workers = only_without_workers
        self._up_since: float | None = None

    async def step(self) -> None:
        """Reap, once the database has taken writes for a whole lease.

        After an outage every heartbeat is old, and healthy workers need that long to show it.
        """
        up_since, self._up_since = self._up_since, None
        ripe = up_since is not None and time.monotonic() - up_since >= workers.LEASE
        for run_id in await self._database.write(self._reap, ripe):
            log.error("run_lost", run_id=run_id)
        self._up_since = time.monotonic() if up_since is None else up_since

    def _reap(self, conn: Connection, ripe: bool) -> list[str]:
        living = workers.living(conn)
        if not ripe or (living and self._only_without_workers):
            return []
        orphans = [run_id for run_id, worker in queue.running(conn).items() if worker not in living]
        return [run_id for run_id in orphans if queue.finish(conn, run_id, LOST)]
