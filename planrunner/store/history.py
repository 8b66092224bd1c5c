"""Reading runs: one at a time, in pages, and in brief for the front page."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Text, and_, exists, func, or_, select, true

from planrunner.db.rows import AnyRow, find
from planrunner.db.schema import audit, events, has_name, run_nodes, runs
from planrunner.db.schema import jobs as job_rows
from planrunner.model import TRANSITIONS, FailedStep, Outcome, Record, Retry, Run, RunSummary, State
from planrunner.policy.roles import Caller
from planrunner.store import approvals, files, jobs, journals, nodes, rollouts, steps
from planrunner.wire import RunPage, RunQuery

_LOG_PAGE = 100
_FEW = 25
_STOPPED_EARLY = and_(
    runs.c.state.not_in([*TRANSITIONS, State.SUCCEEDED, State.PARTIAL]),
    ~runs.c.is_rollout,
    runs.c.terms["must_run", 0].as_string().is_(None),
)
"""Matches the runs whose `ok` nodes are `Run.perhaps_half_done`."""


class RunHeader(NamedTuple):
    """Enough of a run to decide who may see it, and what may be done to it."""

    requester: str
    wrapper: str
    approver_role: str | None
    roles: Sequence[str]
    state: State


class Earlier(NamedTuple):
    """The run that an idempotency key has already made."""

    run_id: str
    request_digest: str


def header(conn: Connection, run_id: str) -> RunHeader | None:
    if (row := find(conn, runs, *RunHeader._fields, id=run_id).first()) is None:
        return None
    return RunHeader(row.requester, row.wrapper, row.approver_role, row.roles, State(row.state))


def get(conn: Connection, run_id: str) -> Run:
    """Return a run that is known to exist."""
    row = find(conn, runs, id=run_id).one()
    outcomes = nodes.of_run(conn, run_id)
    return Run(
        **_fields(row) | _recovery(conn, row) | _work(conn, row),
        goes_on_from=_failed_step(conn, row.replays) if row.replays else None,
        retries=retries(conn, run_id),
        nodes=outcomes,
        node_counts=Counter(outcomes.values()),
        approvals=approvals.of_run(conn, run_id),
        must_run=row.terms.get("must_run", []),
        rollout=rollouts.describe(conn, run_id) if row.is_rollout else None,
    )


def _work(conn: Connection, row: AnyRow) -> dict[str, Any]:
    """Return the fields that say what a run has done, which is nothing before its start."""
    if row.started_at is None:
        return {"jobs": [], "steps": [], "failures": [], "plan_jobs": [], "drift": []}
    sent = jobs.of_run(conn, row.id)
    return {
        "jobs": sent,
        "steps": steps.of_run(conn, row.id),
        "failures": steps.failures(conn, row.id),
        "file_count": files.count(conn, row.id),
        "plan_jobs": jobs.plan_jobs_of(conn, row.id),
        "drift": sorted({job.task for job in sent if job.drift}),
    }


def retries(conn: Connection, run_id: str) -> list[Retry]:
    """List the retries that were made of a run, and of those retries, oldest first."""
    columns = [name for name in Retry.model_fields if name in runs.c]
    found: list[AnyRow] = []
    to_ask = [run_id]
    while to_ask:
        rows = find(conn, runs, "position", "replays", *columns, retry_of=to_ask.pop()).all()
        found += rows
        to_ask += [row.id for row in rows]
    found.sort(key=lambda row: row.position)
    return [Retry(**row._asdict(), from_failure=row.replays is not None) for row in found]


def going_on_from(conn: Connection, run_id: str) -> list[Retry]:
    """List the runs that were made to go on from a run's own failure."""
    return [each for each in retries(conn, run_id) if each.from_failure and each.retry_of == run_id]


def overtaken_by(conn: Connection, run_id: str) -> str | None:
    """Name a run of the same wrapper that has worked on one of an ended run's nodes since.

    That may have undone what this run's earlier steps did, such as draining the node.
    """
    run = find(conn, runs, "wrapper", "finished_at", "terms", "params", id=run_id).one()
    # Nodes under other parameters, such as a load balancer, are part of every run.
    chosen = run.params.get(run.terms.get("target_param") or "")
    own = set(chosen if isinstance(chosen, list) else nodes.of_run(conn, run_id))
    since = runs.c.finished_at.is_(None) | (runs.c.finished_at > run.finished_at)
    sent_a_job = exists().where(job_rows.c.run_id == runs.c.id)
    others = select(runs.c.id).where(runs.c.wrapper == run.wrapper, since, sent_a_job)
    touched = run_nodes.c.run_id.in_(others), run_nodes.c.outcome != Outcome.UNTOUCHED
    with conn.execute(select(run_nodes.c.run_id, run_nodes.c.node).where(*touched)) as rows:
        return next((row.run_id for row in rows if row.node in own), None)


def last_part(conn: Connection, run_id: str) -> str:
    """Return a rollout's latest run, or else the run itself."""
    query = select(runs.c.id).where(runs.c.parent == run_id).order_by(runs.c.position.desc())
    return str(conn.scalar(query.limit(1)) or run_id)


def unknown_outside(conn: Connection, rollout: str, part: str) -> set[str]:
    """Return a rollout's unknown nodes, but for those of one of its runs."""
    unknown = {node for node, now in nodes.of_run(conn, rollout).items() if now is Outcome.UNKNOWN}
    return unknown - nodes.of_run(conn, part).keys()


def _recovery(conn: Connection, row: AnyRow) -> dict[str, Any]:
    """Say whether a running plan could be recovered, and whether a failed one could go on."""
    if row.state == State.RUNNING and not row.is_rollout:
        why = journals.why_unrecoverable(conn, row.id)
        return {"recoverable": why is None, "unrecoverable": why}
    if row.state == State.FAILED and not row.parent:
        failed = last_part(conn, row.id)
        taken = any(not each.state.final for each in going_on_from(conn, row.id))
        if journals.header(conn, failed) and not (taken or overtaken_by(conn, failed)):
            return {"failed_step": find(conn, runs, "failed_step", id=failed).scalar_one()}
    return {"failed_step": None}


def _failed_step(conn: Connection, run_id: str) -> FailedStep | None:
    number = find(conn, runs, "failed_step", id=run_id).scalar()
    step = steps.one(conn, run_id, number) if number else None
    return FailedStep(run=run_id, step=step) if step else None


def with_key(conn: Connection, requester: str, idempotency_key: str) -> Earlier | None:
    key = {"requester": requester, "idempotency_key": idempotency_key}
    row = find(conn, runs, "id", "request_digest", **key).first()
    return Earlier(row.id, row.request_digest) if row else None


def with_retries(conn: Connection, run_id: str) -> list[str]:
    """List the first run of a chain of retries, and every retry that comes of it, oldest first."""
    first = _first_try(conn, run_id)
    return [first, *(each.id for each in retries(conn, first))]


def retries_since(conn: Connection, run_id: str) -> list[Retry]:
    """List the retries in a run's whole chain that were made after that run."""
    chain = retries(conn, _first_try(conn, run_id))
    ids = [each.id for each in chain]
    return chain[ids.index(run_id) + 1 :] if run_id in ids else chain


def _first_try(conn: Connection, run_id: str) -> str:
    while (earlier := find(conn, runs, "retry_of", id=run_id).scalar()) and header(conn, earlier):
        run_id = earlier
    return run_id


def page(
    conn: Connection, wanted: RunQuery, caller: Caller, *, with_params: bool = True
) -> RunPage:
    """List the runs that a caller may see, newest first. Large parameters end a page early."""
    query = select(runs.c.position).order_by(runs.c.position.desc())
    query = query.where(*_conditions(wanted)).limit(wanted.limit + 1)
    found = {each for seen in _visibility(caller) for each in conn.scalars(query.where(seen))}
    positions = sorted(found, reverse=True)
    shown: list[AnyRow] = []
    size = 0
    for row in _summaries(conn, positions[: wanted.limit], with_params):
        shown.append(row)
        if with_params and (size := size + _size(row)) > steps.MAX_PAGE_SIZE:
            break
    beyond = positions[len(shown) :]
    counts = nodes.counts(conn, [row.id for row in shown])
    node = wanted.node and wanted.node.strip().lower()
    on_node = nodes.in_runs(conn, node, [row.id for row in shown]) if node else {}
    half_done = _stopped_early(conn, [run for run in on_node if on_node[run] is Outcome.OK])
    items = [
        RunSummary(
            **_fields(row),
            node_counts=counts[row.id],
            node_outcome=on_node.get(row.id),
            node_half_done=row.id in half_done,
        )
        for row in shown
    ]
    return RunPage(items=items, next_cursor=beyond[0] if beyond else None)


def _stopped_early(conn: Connection, run_ids: Sequence[str]) -> set[str]:
    if not run_ids:
        return set()
    return set(conn.scalars(select(runs.c.id).where(runs.c.id.in_(run_ids), _STOPPED_EARLY)))


def _summaries(conn: Connection, positions: Sequence[int], with_params: bool) -> Iterator[AnyRow]:
    """Yield runs' rows, newest first. It reads a few at a time, for a reader that stops early."""
    names = RunSummary.model_fields.keys() - (() if with_params else ["params"])
    columns = [column for column in runs.c if column.name in names]
    query = select(runs.c.replays, *columns).order_by(runs.c.position.desc())
    for start in range(0, len(positions), _FEW):
        few = runs.c.position.in_(positions[start : start + _FEW])
        yield from conn.execute(query.where(few)).all()


def _size(row: AnyRow) -> int:
    return len(json.dumps([row.params, row.caught_failures, row.reason]))


def _fields(row: AnyRow) -> dict[str, Any]:
    fields = row._asdict()
    return fields | {
        "params": fields.get("params", {}),
        "caught_failures": fields["caught_failures"] or [],
        "recoveries": fields.get("recoveries") or 0,
        "from_failure": fields.get("replays") is not None,
    }


def _visibility(caller: Caller) -> Iterator[ColumnElement[bool]]:
    """Yield a condition for each reason why a caller sees runs. Most can use an index."""
    if caller.sees_all:
        yield true()
    elif (names := caller.identity.wrappers) is not None:
        for name in names:
            yield (runs.c.wrapper == name) & (runs.c.requester == caller.requester(name))
    else:
        yield runs.c.requester == caller.user
        yield from (runs.c.approver_role == role for role in caller.approves_as)
        for team in caller.teams:
            yield has_name(runs.c.roles, team.role) & runs.c.wrapper.not_in(team.others)


def _conditions(wanted: RunQuery) -> Iterator[ColumnElement[bool]]:
    for name in ("state", "wrapper", "requester", "parent"):
        if value := getattr(wanted, name):
            yield runs.c[name] == value.strip().lower()
    if wanted.without_parts:
        # As an expression, so that SQLite does not prefer this index to that of the caller's runs.
        yield func.coalesce(runs.c.parent, "") == ""
    if wanted.node:
        on_node = run_nodes.c.node == wanted.node.strip().lower()
        yield runs.c.id.in_(select(run_nodes.c.run_id).where(on_node))
    if wanted.problems:
        yield _went_wrong(wanted.node and wanted.node.strip().lower())
    if wanted.search:
        texts = [*runs.c["id", "wrapper", "requester", "reason"], runs.c.params.cast(Text)]
        yield or_(*(text.icontains(wanted.search.strip(), autoescape=True) for text in texts))
    if wanted.since:
        yield runs.c.finished_at.is_(None) | (runs.c.finished_at >= wanted.since.timestamp())
    if wanted.cursor is not None:
        yield runs.c.position <= wanted.cursor


def _went_wrong(node: str | None) -> ColumnElement[bool]:
    """Match the runs in which something went wrong, on one node or at all."""
    its_nodes = select(run_nodes.c.node).where(run_nodes.c.run_id == runs.c.id)
    ended_badly = runs.c.state.not_in([*TRANSITIONS, State.SUCCEEDED])
    hurt = run_nodes.c.outcome.in_([Outcome.FAILED, Outcome.UNKNOWN, Outcome.SKIPPED])
    if node is None:
        doubted = runs.c.caught_failures.is_not(None) | runs.c.suspicious.is_not(None)
        return ended_badly | doubted | its_nodes.where(hurt).exists()
    left_out = ended_badly & (run_nodes.c.outcome == Outcome.UNTOUCHED)
    half_done = _STOPPED_EARLY & (run_nodes.c.outcome == Outcome.OK)
    caught = runs.c.caught_failures.cast(Text).contains(json.dumps(node), autoescape=True)
    return caught | its_nodes.where(run_nodes.c.node == node, hurt | left_out | half_done).exists()


def lost_since(conn: Connection, moment: float) -> Counter[str]:
    query = select(runs.c.wrapper).where(runs.c.state == State.LOST, runs.c.finished_at >= moment)
    return Counter(conn.scalars(query))


class Span(Record):
    """When a run ran. One that ended without starting has no `started_at`."""

    id: str
    wrapper: str
    requester: str
    state: State
    suspicious: str | None
    started_at: datetime | None
    finished_at: datetime | None
    caught_failures: Sequence[str] = ()
    parent: str | None = None


class Deploy(Record):
    at: datetime
    environment: str
    revision: str
    commit: str | None = None


class LogTail(NamedTuple):
    text: str
    last: int
    """The number of the event to go on from."""
    cut: bool
    """Whether lines before `text` were left out."""


def cursor_for_oldest(conn: Connection, caller: Caller, state: State, most: int) -> int | None:
    """Return the history cursor that leaves only the caller's oldest runs in a state."""
    query = select(runs.c.position).where(runs.c.state == state).order_by(runs.c.position)
    positions = {
        position
        for visible in _visibility(caller)
        for position in conn.scalars(query.where(visible).limit(most))
    }
    return sorted(positions)[most - 1] if len(positions) >= most else None


def spans(conn: Connection, caller: Caller, since: float, most: int) -> list[Span]:
    """List the caller's running runs, and then those that ended since a time, latest first."""
    query = select(*runs.c[(*Span.model_fields, "approver_role", "roles")])
    running = query.where(runs.c.state == State.RUNNING)
    ended = query.where(runs.c.finished_at >= since).order_by(runs.c.finished_at.desc())
    found: list[Span] = []
    for part in (running, ended):
        with conn.execute(part) as rows:
            seen = (row for row in rows if caller.sees(row))
            found += [Span(**_fields(row)) for row in islice(seen, most - len(found))]
    return found


def deploys(conn: Connection, environments: Collection[str], since: float) -> list[Deploy]:
    """List the new revisions of some environments since a time, latest first."""
    # `at` has no index, and the record is kept for years: so find where the time begins first.
    earlier = select(audit.c.number).where(audit.c.at < since).order_by(audit.c.number.desc())
    lately = audit.c.number > (conn.scalar(earlier.limit(1)) or 0)
    query = select(audit.c.at, audit.c.details).where(lately, audit.c.action == "deploy")
    rows = conn.execute(query.order_by(audit.c.number.desc()))
    return [
        Deploy(at=at, **details) for at, details in rows if details["environment"] in environments
    ]


def log_tail(conn: Connection, run_id: str, after: int, most: int) -> LogTail:
    """Return the end of what a run logged after an event, in at most `most` characters."""
    query = (
        select(events.c.number, events.c.data)
        .where(events.c.run_id == run_id, events.c.kind == "log", events.c.number > after)
        .order_by(events.c.number.desc())
        .limit(_LOG_PAGE)
    )
    page = conn.execute(query).all()
    last, text = page[0].number if page else after, ""
    while page:
        for row in page:
            text = row.data["text"] + text
            if len(text) > most:
                kept = text[-most:]
                return LogTail(kept.partition("\n")[2] or kept, last, cut=True)
        page = conn.execute(query.where(events.c.number < page[-1].number)).all()
    return LogTail(text, last, cut=False)
