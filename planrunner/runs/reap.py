"""Giving a final state to the runs of workers that have vanished."""

import structlog
from sqlalchemy import Connection

from planrunner.model import RunError, State, Verdict
from planrunner.store import queue, uptime, workers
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


async def reap(database: Database, *, on_duty: bool) -> None:
    """Reap, once the database has taken writes for a whole lease.

    After an outage every heartbeat is old, and healthy workers need that long to show it.
    """

    def write(conn: Connection) -> list[str]:
        if uptime.renew(conn) < workers.LEASE or not on_duty:
            return []
        living = workers.living(conn)
        orphans = [run_id for run_id, worker in queue.running(conn).items() if worker not in living]
        return [run_id for run_id in orphans if queue.finish(conn, run_id, LOST)]

    for run_id in await database.write(write):
        log.error("run_lost", run_id=run_id)
