"""The runs that have not ended, without reading them all: as counts, or a page at a time."""

from collections.abc import AsyncIterator, Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, case, func, select

from planrunner.db import clock
from planrunner.db.database import Database
from planrunner.db.schema import lanes, runs
from planrunner.model import State
from planrunner.policy.queue import frozen
from planrunner.policy.timing import KnownWindows
from planrunner.store import freezes

PAGE = 500


class Brief(NamedTuple):
    """Enough of a run to tell who may see it, and which freezes cover it."""

    position: int
    id: str
    state: State
    requester: str
    wrapper: str
    environment: str
    approver_role: str | None
    roles: Sequence[str]
    parent: str | None
    is_rollout: bool
    cancelled_by: str | None


class Group(NamedTuple):
    """Some runs that are queued or await approval, and how many they are."""

    state: State
    requester: str
    wrapper: str
    environment: str
    size: int


class Ages(NamedTuple):
    """The most seconds that a run has been queued."""

    oldest: float = 0
    ready: float = 0
    """With no time or freeze to hold it."""


def waiting(conn: Connection) -> list[Group]:
    """Count the waiting runs, from the sizes that are kept as they come and go."""
    alike = lanes.c["state", "requester", "wrapper", "environment"]
    found = conn.execute(select(*alike, func.sum(lanes.c.size)).group_by(*alike))
    return [Group._make(row)._replace(state=State(row.state)) for row in found]


def running(conn: Connection) -> list[Brief]:
    """List the running runs and rollouts, oldest first."""
    return after(conn, [State.RUNNING], 0, most=None)


def after(
    conn: Connection, states: Collection[State], position: int, most: int | None = PAGE
) -> list[Brief]:
    """Return the next runs in some states, oldest first."""
    query = select(*runs.c[Brief._fields]).where(runs.c.position > position)
    query = query.order_by(runs.c.position).limit(most)
    found = [
        Brief(*row)._replace(state=state)
        for state in states  # one at a time, since the index has each in order
        for row in conn.execute(query.where(runs.c.state == state))
    ]
    return sorted(found)[:most]


async def pages(database: Database, states: Collection[State]) -> AsyncIterator[list[Brief]]:
    """Yield the runs in some states, oldest first, with a transaction for each page."""
    position = 0
    while page := await database.read(after, states, position):
        yield page
        if len(page) < PAGE:
            return
        position = page[-1].position


async def queue_ages(database: Database, windows: KnownWindows) -> Ages:
    """Find how long runs have waited, with a transaction for each page."""
    found, position = Ages(), 0
    while page := await database.read(_ages_after, position, windows):
        ages, position = page
        found = Ages(max(found.oldest, ages.oldest), max(found.ready, ages.ready))
    return found


def _ages_after(conn: Connection, position: int, windows: KnownWindows) -> tuple[Ages, int] | None:
    """Return the ages of the next queued runs, if there are any, and the last one's position."""
    since = case((runs.c.held_until > runs.c.queued_at, runs.c.held_until), else_=runs.c.queued_at)
    alike = "wrapper", "environment", "window"
    query = select(*runs.c[("position", "queued_at", *alike)], since.label("since"))
    query = query.where(runs.c.state == State.QUEUED, runs.c.position > position)
    page = query.order_by(runs.c.position).limit(PAGE).subquery().c
    sums = (
        func.max(page.position).label("last"),
        func.min(page.queued_at).label("queued_at"),
        func.min(page.since).label("since"),
    )
    if not (groups := conn.execute(select(*sums, *page[alike]).group_by(*page[alike])).all()):
        return None
    now, current, ready = clock.now(conn), freezes.current(conn), [0.0]
    for row in groups:
        if frozen(current, row.wrapper, row.environment):
            continue
        if row.window is None:
            ready.append(now - row.since)
        elif (window := windows.get(row.window)) and window.next_open(now) <= now:
            ready.append(window.open_seconds(row.since, now))
    oldest = now - min(row.queued_at for row in groups)
    return Ages(oldest, max(ready)), max(row.last for row in groups)


def record_thaw(conn: Connection, run_ids: Collection[str]) -> None:
    """Note that some queued runs were held until now."""
    now = clock.now(conn)
    earlier = func.coalesce(runs.c.held_until, 0) < now
    conn.execute(runs.update().where(runs.c.id.in_(run_ids), earlier).values(held_until=now))


def last_position(conn: Connection) -> int:
    return conn.scalar(select(func.max(runs.c.position))) or 0
