"""The plan jobs under which PE lists a run's jobs. A restart of PE makes a run need another."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from planrunner.model import TRANSITIONS
from planrunner.store.schema import plan_jobs, runs


class LeftOpen(NamedTuple):
    run_id: str
    name: str


def add(conn: Connection, run_id: str, name: str) -> None:
    count = conn.scalar(select(func.count()).where(plan_jobs.c.run_id == run_id)) or 0
    conn.execute(plan_jobs.insert().values(run_id=run_id, number=count + 1, name=name, open=True))


def close(conn: Connection, run_id: str, name: str) -> None:
    named = plan_jobs.update().where(plan_jobs.c.run_id == run_id, plan_jobs.c.name == name)
    conn.execute(named.values(open=False))


def of_run(conn: Connection, run_id: str) -> list[str]:
    query = select(plan_jobs.c.name).where(plan_jobs.c.run_id == run_id)
    return list(conn.scalars(query.order_by(plan_jobs.c.number)))


def left_open(conn: Connection) -> list[LeftOpen]:
    """List those of ended runs that PE has not been told of."""
    query = select(plan_jobs.c.run_id, plan_jobs.c.name).join(runs)
    query = query.where(plan_jobs.c.open, runs.c.state.not_in(TRANSITIONS))
    return [LeftOpen(*row) for row in conn.execute(query)]
