"""Every change of a run's state: where a run is created, claimed and ended.

Each change is a conditional update that `model.TRANSITIONS` allows. All that follows from it, such
as locks, events, the audit record and the metrics, is written in the same transaction.
"""

import secrets
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

import structlog
from sqlalchemy import Connection

from planrunner.context import Context
from planrunner.db import clock, wakeups
from planrunner.db.wakeups import Wakeup
from planrunner.errors import some_of
from planrunner.metrics import series
from planrunner.model import TRANSITIONS, Claim, Job, Outcome, RunError, State, Verdict, Wait
from planrunner.policy.queue import FreeSlots
from planrunner.policy.suspicion import Timing, suspicion
from planrunner.policy.timing import KnownWindows, Times
from planrunner.runs import locks, steps
from planrunner.runs.jobs import abandon
from planrunner.runs.queries import Explainer
from planrunner.runtime.loops import for_each
from planrunner.runtime.vault import Vault
from planrunner.store import (
    audit,
    events,
    jobs,
    journals,
    nodes,
    queue,
    rollouts,
    runs,
    successes,
    tallies,
)
from planrunner.store.queue import QueueReader
from planrunner.store.runs import NewRun
from planrunner.text.duration import format_duration
from planrunner.text.times import with_zone

log = structlog.get_logger()

_EXPIRE_AT_ONCE = 200
_LOOK_AGAIN = 3600
"""How soon a run that waits for its window is looked at again, since the window may change."""

PLAIN_LAUNCHER = "it was started by the plain launcher"


def verdict_of(state: State, kind: str, message: str, **details: Any) -> Verdict:
    """Return a verdict whose error is planrunner's own, and not Bolt's."""
    error = RunError(kind=f"planrunner/{kind}", msg=message, details=details)
    return Verdict(state=state, error=error)


def lost(cause: str, why: str) -> Verdict:
    """Return the verdict on a run whose Bolt is gone, with why no other can carry it on."""
    message = f"{cause}, and it cannot be recovered: {why}; check its nodes"
    return verdict_of(State.LOST, "lost", message, unrecoverable=why)


def timed_out(timeout: float) -> Verdict:
    message = f"the run passed its timeout of {format_duration(timeout)}"
    return verdict_of(State.TIMED_OUT, "timed-out", message)


def create(conn: Connection, vault: Vault, run: NewRun) -> str:
    """Store a new run, queued or awaiting approval, and return its id."""
    run_id = secrets.token_hex(8)
    state = State.AWAITING_APPROVAL if run.approvals_needed else State.QUEUED
    runs.insert(conn, run_id, run, state, vault.seal(run.plan_input))
    _, lane = runs.state_and_lane(conn, run_id)
    queue.change_lane_size(conn, lane, state, 1)
    wakeups.send(conn, Wakeup.QUEUE)
    events.append_state(conn, run_id, state)
    nodes.record(conn, run_id, dict.fromkeys(run.nodes, Outcome.UNTOUCHED))
    details: dict[str, Any] = {
        "plan": run.terms.plan,
        "params": run.params,
        "reason": run.reason,
        "identity": run.identity.model_dump(exclude_defaults=True),
        "wrapper_sha256": run.wrapper_digest,
    }
    if run.selection:
        details["selection"] = run.selection.model_dump()
    details |= {name: value for name, value in run.times._asdict().items() if value}
    if run.retry_of:
        details["retry_of"] = run.retry_of
    if run.replays:
        details["from_failure"] = run.replays
    audit.of_run(conn, "request", run_id, details, nodes=run.nodes)
    if run.rollout:
        rollouts.add(conn, run_id, run.rollout, run.waves)
        if state is State.QUEUED and run.times == Times():
            begin_rollout(conn, run_id)
    return run_id


def enqueue(conn: Connection, run_id: str) -> None:
    """Queue a run that has its approvals."""
    if _move(conn, run_id, State.QUEUED, queued_at=clock.now(conn)):
        events.append_state(conn, run_id, State.QUEUED)
        if runs.row(conn, run_id, "is_rollout").is_rollout and runs.times(conn, run_id) == Times():
            begin_rollout(conn, run_id)


def begin_rollout(conn: Connection, run_id: str) -> None:
    """Start a queued rollout. It takes no slot; its waves do."""
    if _move(conn, run_id, State.RUNNING, started_at=clock.now(conn)):
        events.append_state(conn, run_id, State.RUNNING)


def claim(
    conn: Connection,
    reader: QueueReader,
    worker: str,
    slots: FreeSlots,
    vetted: Collection[str] | None = None,
    *,
    warm: bool = False,
) -> list[Claim]:
    """Give the next runs to a worker. Once this commits, nobody else can start them.

    With `vetted`, only those runs are given whose rights the worker has just checked again.
    Only a `warm` launcher can keep the journal that a recovery needs.
    """
    claims = []
    for run_id in reader.next_runs(conn, slots):
        now = clock.now(conn)
        allowed = vetted is None or run_id in vetted
        if allowed and _move(conn, run_id, State.RUNNING, worker=worker, started_at=now):
            run = runs.row(conn, run_id)
            if run.exclusive:
                locks.take(conn, run_id, nodes.of_run(conn, run_id))
            queue.record_turn(conn, run.requester)
            events.append_state(conn, run_id, State.RUNNING)
            audit.of_run(conn, "start", run_id, {"worker": worker}, nodes=())
            tallies.add(conn, series.QUEUE_WAIT.observation(now - run.queued_at, run.wrapper))
            _begin_journal(conn, run_id, recover=run.terms.get("recover", True), warm=warm)
            claims.append(runs.claim_of(conn, run_id))
    return claims


def finish(conn: Connection, run_id: str, verdict: Verdict) -> bool:
    """End a run, and erase its secrets. Returns False if its state does not allow that end.

    Its nodes are judged here, so a plan that returned is `partial` if any of them is not `ok`.
    """
    if verdict.state not in TRANSITIONS.get(runs.state_and_lane(conn, run_id)[0], ()):
        return False
    verdict = _settle_nodes(conn, run_id, verdict)
    now = clock.now(conn)
    error = verdict.error.model_dump() if verdict.error else None
    ending = {"finished_at": now, "result": verdict.result, "error": error, "sealed_input": None}
    _move(conn, run_id, verdict.state, **ending)
    its_jobs = jobs.of_run(conn, run_id)
    _end_journal(conn, run_id, verdict, its_jobs)
    if verdict.state is State.LOST and verdict.error:
        events.append_note(conn, run_id, f"the run is lost: {verdict.error.msg}")
    if busy := sorted({node for job in its_jobs for node in job.busy_nodes}):
        events.append_note(conn, run_id, f"these nodes may still be busy: {some_of(busy, 20)}")
    run, outcomes = runs.ended(conn, run_id), nodes.of_run(conn, run_id)
    duration = None if run.started_at is None or run.is_rollout else now - run.started_at
    if verdict.state is State.SUCCEEDED and run.parent is None:
        successes.set_last(conn, run.wrapper, run.environment, run_id, run.revision)
    if duration is not None and not run.replays:  # which did only a part of the work
        _check_speed(conn, run, verdict.state, duration, list(outcomes.values()))
    why = verdict.error.kind if verdict.error else None
    details = {"state": verdict.state, "error": why, "nodes": outcomes}
    if caught := runs.row(conn, run_id, "caught_failures").caught_failures:
        details["caught_failures"] = caught
    audit.of_run(conn, "end", run_id, details, nodes=outcomes)
    events.append_state(conn, run_id, verdict.state)  # last, since followers stop at it
    tallies.add(conn, series.run_finished(run.wrapper, verdict.state, duration))
    return True


def attach_late(conn: Connection, run_id: str, verdict: Verdict) -> None:
    """Keep what a worker found out after its run was called lost. The run stays lost."""
    run = runs.row(conn, run_id, "state", "error")
    if run.state == State.LOST:
        verdict = _settle_nodes(conn, run_id, verdict)
        run.error["details"]["late"] = verdict.model_dump(mode="json", include={"state", "error"})
        runs.update(conn, run_id, result=verdict.result, error=run.error)
        details = {"state": verdict.state, "nodes": nodes.of_run(conn, run_id)}
        audit.of_run(conn, "late_result", run_id, details)


def flag(conn: Connection, run_id: str, why: str) -> None:
    """Mark a run's success as suspicious."""
    runs.update(conn, run_id, suspicious=why)
    events.append_note(conn, run_id, f"suspicious: {why}")
    audit.of_run(conn, "suspicious", run_id, {"why": why}, nodes=())


async def expire_runs(context: Context) -> None:
    """End the runs that have waited past their queue timeout, or past their `not_after`."""

    def read(conn: Connection) -> dict[str, Wait | None]:
        explainer = Explainer(conn, context, None)
        return {run_id: explainer.wait_of(run_id) for run_id in runs.overdue(conn, _EXPIRE_AT_ONCE)}

    async def expire(run_id: str) -> None:
        if await context.database.write(_expire, run_id, context.policy.windows, waits[run_id]):
            log.warning("run_expired", run_id=run_id)

    waits = await context.database.read(read)
    await for_each(waits, expire)


def _begin_journal(conn: Connection, run_id: str, *, recover: bool, warm: bool) -> None:
    if not recover:
        runs.update(conn, run_id, unrecoverable="its wrapper says recover: false")
    elif not warm:
        runs.update(conn, run_id, unrecoverable=PLAIN_LAUNCHER)
    else:
        journals.begin(conn, run_id)


def _end_journal(conn: Connection, run_id: str, verdict: Verdict, its_jobs: list[Job]) -> None:
    """Erase the journal's exact copy, unless another run could go on from a failure in it."""
    failed_run = runs.row(conn, run_id, "replays").replays
    if verdict.state is State.FAILED and verdict.failed_step:
        runs.update(conn, run_id, failed_step=verdict.failed_step)
        if not any(job.busy_nodes for job in its_jobs):
            return
    elif failed_run and not its_jobs and verdict.error:
        journals.give_back(conn, run_id, failed_run)
    journals.erase(conn, run_id)


def _expire(conn: Connection, run_id: str, windows: KnownWindows, wait: Wait | None) -> bool:
    """End an overdue run, or give it back the time for which its window was closed."""
    now, times = clock.now(conn), runs.times(conn, run_id)
    if times.window:
        run = runs.row(conn, run_id, "created_at", "queue_timeout")
        if (expiry := times.expiry(windows, run.created_at, run.queue_timeout)) > now:
            runs.update(conn, run_id, expires_at=min(expiry, now + _LOOK_AGAIN))
            return False
    why = f": {wait.detail}" if wait and wait.kind != "turn" else ""
    limit = "its queue_timeout"
    if times.not_after and times.over(now):
        limit = f"its latest start, {with_zone(datetime.fromtimestamp(times.not_after, UTC))}"
    message = f"the run waited past {limit}, and was not started{why}"
    return finish(conn, run_id, verdict_of(State.EXPIRED, "expired", message))


def _settle_nodes(conn: Connection, run_id: str, verdict: Verdict) -> Verdict:
    """Give each node its last outcome, and return the verdict that follows for the run."""
    if runs.row(conn, run_id, "is_rollout").is_rollout:  # its runs have judged their nodes
        nodes.record(conn, run_id, verdict.nodes)
        steps.drop_caught_unless_ok(conn, run_id)
        return verdict
    abandon(conn, run_id)
    judged = steps.judge(conn, run_id, verdict)
    steps.settle(conn, run_id, judged)
    locks.release_idle(conn, run_id)
    flawed = any(node.outcome is not Outcome.OK for node in judged.values())
    if flawed and verdict.state is State.SUCCEEDED:
        return verdict.model_copy(update={"state": State.PARTIAL})
    return verdict


def _check_speed(
    conn: Connection, run: runs.Ended, state: State, duration: float, outcomes: list[Outcome]
) -> None:
    """Flag a run that did its nodes far faster than earlier successes did."""
    # A partial run counts too: one dead node must not hide that the others were done too fast.
    if not (state is State.SUCCEEDED or (state is State.PARTIAL and Outcome.OK in outcomes)):
        return
    timing = Timing(duration, len(outcomes))
    if why := suspicion(timing, successes.timings_of(conn, run.wrapper, run.terms.plan)):
        flag(conn, run.id, why)
    # Even if suspicious, so a plan that got faster is soon believed. Not if it waited for a Bolt.
    if state is State.SUCCEEDED and not run.recoveries:
        successes.add_timing(conn, run.wrapper, run.terms.plan, timing)


def _move(conn: Connection, run_id: str, state: State, **values: Any) -> bool:
    """Change a run's state if the transition table allows it, and tell whether it did."""
    old, lane = runs.state_and_lane(conn, run_id)
    if state not in TRANSITIONS.get(old, ()):
        return False
    if not runs.change_state(conn, run_id, old, state, **values):
        return False
    if old in runs.WAITING:
        queue.change_lane_size(conn, lane, old, -1)
    if state in runs.WAITING:
        queue.change_lane_size(conn, lane, state, 1)
    if state is not State.RUNNING:
        wakeups.send(conn, Wakeup.QUEUE)
    return True
