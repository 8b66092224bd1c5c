"""A run's events, in order. Its log is the events of kind `log`."""

import time
from typing import Any

from sqlalchemy import Connection, func, select

from planrunner.model import Event
from planrunner.store.schema import events

PAGE = 100


def append(conn: Connection, run_id: str, kind: str, data: dict[str, Any]) -> None:
    last = conn.scalar(select(func.max(events.c.number)).where(events.c.run_id == run_id))
    conn.execute(
        events.insert().values(
            run_id=run_id, number=(last or 0) + 1, kind=kind, data=data, created_at=time.time()
        )
    )


def append_log(conn: Connection, run_id: str, text: str) -> None:
    """Add whole lines to the run's log."""
    append(conn, run_id, "log", {"text": text})


def note(text: str) -> str:
    """Return a log line in which the service speaks, and not the plan."""
    return f"planrunner: {text}\n"


def after(conn: Connection, run_id: str, number: int) -> list[Event]:
    """Return the next page of events."""
    query = (
        select(events.c.number, events.c.kind, events.c.data)
        .where(events.c.run_id == run_id, events.c.number > number)
        .order_by(events.c.number)
        .limit(PAGE)
    )
    return [Event.model_validate(row) for row in conn.execute(query).mappings()]
