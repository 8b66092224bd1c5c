"""A run's events, in order. Its log is the events of kind `log`."""

import asyncio
import json
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

from sqlalchemy import Connection, Text, bindparam, func, select

from planrunner.db import clock, wakeups
from planrunner.db.database import Database
from planrunner.db.rows import few_at_a_time, find
from planrunner.db.schema import events, runs
from planrunner.db.wakeups import Wakeup
from planrunner.model import Event, State
from planrunner.runtime.loops import nap, repeating
from planrunner.text.notes import note

_MOST_EVENTS = 100
_MOST_BYTES = 64 * 1024
_FEW = 4
_READERS_AT_ONCE = 4
_NEXT = select(func.coalesce(func.max(events.c.number), 0) + 1).filter_by(run_id=bindparam("id"))
_APPEND = events.insert().values(number=_NEXT.scalar_subquery()).inline()
_LAST_OF_EACH = select(
    runs.c.id,
    select(func.max(events.c.number)).where(events.c.run_id == runs.c.id).scalar_subquery(),
).where(runs.c.id.in_(bindparam("ids", expanding=True)))

_POLL_INTERVAL = 0.25
_LEAST_INTERVAL = 0.1  # a follower must not slow down a plan of many quick steps


def append(conn: Connection, run_id: str, kind: str, data: dict[str, Any]) -> None:
    row = {"run_id": run_id, "kind": kind, "data": data, "created_at": clock.now(conn)}
    conn.execute(_APPEND, row | {"id": run_id})
    wakeups.send(conn, Wakeup.EVENTS)


def append_state(conn: Connection, run_id: str, state: State) -> None:
    append(conn, run_id, "state", {"state": state})


def append_log(conn: Connection, run_id: str, text: str) -> None:
    """Add whole lines to the run's log."""
    append(conn, run_id, "log", {"text": text})


def append_note(conn: Connection, run_id: str, text: str) -> None:
    """Add a line of the service's own to the run's log."""
    append_log(conn, run_id, note(text))


def erase_log(conn: Connection, run_id: str, why: str) -> None:
    """Empty the log. Its events stay, so that their numbers have no gaps."""
    own = events.update().where(events.c.run_id == run_id, events.c.kind == "log")
    if conn.execute(own.values(data={"text": ""})).rowcount:
        append_note(conn, run_id, why)


def after(conn: Connection, run_id: str, number: int) -> list[Event]:
    """Return the next page of events. It ends with the event that fills it."""
    query = select(events.c.number, events.c.kind, events.c.data.cast(Text).label("text"))
    query = query.where(events.c.run_id == run_id, events.c.number > number)
    page, size = [], 0
    for row in few_at_a_time(conn, query, events.c.number, _FEW):
        page.append(Event(number=row.number, kind=row.kind, data=json.loads(row.text)))
        size += len(row.text)
        if len(page) == _MOST_EVENTS or size >= _MOST_BYTES:
            break
    return page


def log_text(conn: Connection, run_id: str) -> str:
    """Return a run's whole log, whose size is capped."""
    found = find(conn, events, "data", run_id=run_id, kind="log")
    return "".join(data["text"] for data in found.scalars())


def last_numbers(conn: Connection, run_ids: Collection[str]) -> dict[str, int]:
    rows = conn.execute(_LAST_OF_EACH, {"ids": list(run_ids)})
    return {run_id: number or 0 for run_id, number in rows}


class Feed:
    """Lets followers wait for their runs' next events. One query serves all of them."""

    def __init__(self, database: Database) -> None:
        self.reading = asyncio.Semaphore(_READERS_AT_ONCE)
        """Held for each page, so that any other read waits behind only a few followers."""
        self._database = database
        self._waiting: dict[asyncio.Event, tuple[str, int]] = {}
        self._wake = database.wakeups.listener(Wakeup.EVENTS)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with repeating(self._look, _POLL_INTERVAL, self._wake):
            yield

    async def wait(self, run_id: str, number: int, seconds: float) -> None:
        """Return when the run has an event after `number`, or else after so many seconds."""
        news = asyncio.Event()
        self._waiting[news] = run_id, number
        self._wake.set()  # one may have come since the follower read
        try:
            await nap(seconds, news)
        finally:
            del self._waiting[news]

    async def _look(self) -> None:
        if self._waiting:
            followed = {run_id for run_id, _ in self._waiting.values()}
            last = await self._database.read(last_numbers, followed)
            for news, (run_id, number) in self._waiting.items():
                if last.get(run_id, 0) > number:
                    news.set()
            await asyncio.sleep(_LEAST_INTERVAL)
