"""The jobs that runs send to the orchestrator."""

import time
from collections.abc import Mapping

from sqlalchemy import Connection, select

from planrunner.model import Job, JobState, Outcome, State
from planrunner.store import nodes
from planrunner.store.rows import put
from planrunner.store.schema import jobs, runs


def intend(
    conn: Connection, run_id: str, worker: str, job: Job, outcomes: Mapping[str, Outcome]
) -> bool:
    """Record a job before it is sent. False means do not send it: the run is lost or cancelled."""
    still_ours = select(runs.c.id).where(
        runs.c.id == run_id,
        runs.c.state == State.RUNNING,
        runs.c.worker == worker,
        runs.c.cancelled_by.is_(None),
    )
    if conn.scalar(still_ours) is None:
        return False
    record(conn, run_id, job, outcomes)
    return True


def record(conn: Connection, run_id: str, job: Job, outcomes: Mapping[str, Outcome]) -> None:
    """Store what is known of a job, with the node outcomes of the run that it changes."""
    key = {"run_id": run_id, "number": job.number}
    put(conn, jobs, key, job.model_dump(mode="json"), {"created_at": time.time()})
    nodes.record(conn, run_id, outcomes)


def abandon(conn: Connection, run_id: str) -> None:
    """Nobody watches the run any longer: whatever was under way is unknown from here on."""
    under_way = jobs.c.state.in_([JobState.SENDING, JobState.RUNNING])
    for row in conn.execute(select(jobs).where(jobs.c.run_id == run_id, under_way)).all():
        job = Job.model_validate(row._asdict())
        unknown = {"state": JobState.UNKNOWN, "nodes": job.nodes | _unknown(job.nodes)}
        record(conn, run_id, job.model_copy(update=unknown), {})
    nodes.record(conn, run_id, _unknown(nodes.of_run(conn, run_id)))


def of_run(conn: Connection, run_id: str) -> list[Job]:
    query = select(jobs).where(jobs.c.run_id == run_id).order_by(jobs.c.number)
    return [Job.model_validate(row) for row in conn.execute(query).mappings()]


def _unknown(outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    return {node: Outcome.UNKNOWN for node, was in outcomes.items() if was is Outcome.RUNNING}
