"""A run's way from queued to final. Every change of state is a conditional update."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, select

from planrunner import metrics
from planrunner.model import TRANSITIONS, Claim, Outcome, State, Terms, Verdict
from planrunner.store import events, jobs, nodes, tallies
from planrunner.store.schema import runs


@dataclass(frozen=True)
class NewRun:
    wrapper: str
    requester: str
    environment: str
    reason: str | None
    params: dict[str, Any]
    nodes: Sequence[str]
    terms: Terms
    sealed_input: str
    idempotency_key: str | None = None
    request_digest: str | None = None


def add(conn: Connection, run: NewRun, revision: str) -> str:
    """Queue a run, and return its id."""
    run_id = secrets.token_hex(8)
    values = {name: value for name, value in vars(run).items() if name in runs.c}
    values |= {"terms": run.terms.model_dump(), "revision": revision, "created_at": time.time()}
    conn.execute(runs.insert().values(id=run_id, state=State.QUEUED, **values))
    events.append(conn, run_id, "state", {"state": State.QUEUED})
    nodes.record(conn, run_id, dict.fromkeys(run.nodes, Outcome.UNTOUCHED))
    return run_id


def claim(conn: Connection, worker: str, most: int) -> list[Claim]:
    """Give the oldest queued runs to `worker`. Once this commits, nobody else can start them."""
    query = select(runs).where(runs.c.state == State.QUEUED).order_by(runs.c.position).limit(most)
    claims = []
    for row in conn.execute(query).all():
        now = time.time()
        if _move(conn, row.id, State.RUNNING, worker=worker, started_at=now):
            events.append(conn, row.id, "state", {"state": State.RUNNING})
            tallies.add(conn, metrics.run_started(row.wrapper, now - row.created_at))
            claims.append(Claim.model_validate(row._asdict()))
    return claims


def finish(conn: Connection, run_id: str, verdict: Verdict) -> bool:
    """End a run, and erase its secrets. False means that it cannot end so from where it stands."""
    now = time.time()
    error = verdict.error.model_dump() if verdict.error else None
    ending = {"finished_at": now, "result": verdict.result, "error": error, "sealed_input": None}
    if not _move(conn, run_id, verdict.state, **ending):
        return False
    jobs.abandon(conn, run_id)
    nodes.record(conn, run_id, verdict.nodes)
    # Followers stop at this event, so it comes last.
    events.append(conn, run_id, "state", {"state": verdict.state})
    row = conn.execute(select(runs.c.wrapper, runs.c.started_at).where(runs.c.id == run_id)).one()
    duration = None if row.started_at is None else now - row.started_at
    tallies.add(conn, metrics.run_finished(row.wrapper, verdict.state, duration))
    return True


def attach_late(conn: Connection, run_id: str, verdict: Verdict) -> None:
    """Keep what a worker found out after its run was called lost. The run stays lost."""
    error = conn.scalar(select(runs.c.error).where(runs.c.id == run_id, _is(State.LOST)))
    if error is not None:
        error["details"]["late"] = verdict.model_dump(mode="json", include={"state", "error"})
        conn.execute(
            runs.update().where(runs.c.id == run_id).values(result=verdict.result, error=error)
        )
        jobs.abandon(conn, run_id)
        nodes.record(conn, run_id, verdict.nodes)


def request_cancel(conn: Connection, run_id: str, user: str) -> None:
    """Note who wants the run ended. The first to ask is kept."""
    unasked = runs.c.cancelled_by.is_(None)
    conn.execute(runs.update().where(runs.c.id == run_id, unasked).values(cancelled_by=user))


def has_queued(conn: Connection) -> bool:
    return conn.scalar(select(runs.c.id).where(_is(State.QUEUED)).limit(1)) is not None


def held_by(conn: Connection, worker: str) -> dict[str, str | None]:
    """Map each run that the worker is running to whoever asked to cancel it."""
    query = select(runs.c.id, runs.c.cancelled_by).where(
        _is(State.RUNNING), runs.c.worker == worker
    )
    return {row.id: row.cancelled_by for row in conn.execute(query)}


def running(conn: Connection) -> dict[str, str]:
    """Map each running run to its worker."""
    query = select(runs.c.id, runs.c.worker).where(_is(State.RUNNING))
    return {row.id: row.worker for row in conn.execute(query)}


def pinned_revisions(conn: Connection) -> set[str]:
    """Return the revisions of the runs that have not ended."""
    return set(conn.scalars(select(runs.c.revision).where(_is(*TRANSITIONS)).distinct()))


def _is(*states: State) -> ColumnElement[bool]:
    return runs.c.state.in_(states)


def _move(conn: Connection, run_id: str, state: State, **values: Any) -> bool:
    sources = [source for source, targets in TRANSITIONS.items() if state in targets]
    update = runs.update().where(runs.c.id == run_id, _is(*sources)).values(state=state, **values)
    return conn.execute(update).rowcount == 1
