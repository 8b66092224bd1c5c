"""The one door for new runs: authorise, validate, pin the revision, commit."""

import json

import structlog
from sqlalchemy import Connection

from planrunner.config import LimitsConfig
from planrunner.errors import (
    BusyError,
    ConflictError,
    ForbiddenError,
    InvalidError,
    UnavailableError,
    quoted,
    some_of,
    suggest,
)
from planrunner.model import Environment, Priority, Run
from planrunner.policy.params import check_params
from planrunner.policy.roles import Caller
from planrunner.policy.scope import require_nodes
from planrunner.policy.wrappers import Wrapper
from planrunner.runs.context import Context
from planrunner.runs.freshness import wait_for_publish
from planrunner.runs.waiting import Explainer
from planrunner.store import environments, events, history, queue
from planrunner.wire import RunRequest

log = structlog.get_logger()

_URGENT_HEADROOM = 100


async def submit(context: Context, caller: Caller, request: RunRequest, key: str | None) -> Run:
    """Queue a run, or return the one that this idempotency key made before. Raises RefusedError."""
    digest = None
    if key is not None:
        # Looked up first: a repeat gets its run even if the wrapper or the branch has since gone.
        digest = context.vault.digest(json.dumps(request.model_dump(), sort_keys=True))
        if earlier := await context.database.read(
            _earlier, context.limits, caller.user, key, digest
        ):
            return earlier
    wrapper = context.policy.wrapper_for(caller, request.wrapper)
    checked = check_params(wrapper, request.params)
    require_nodes(wrapper.terms, checked.nodes)
    new = queue.NewRun(
        wrapper=request.wrapper,
        requester=caller.user,
        environment=request.environment or wrapper.default_environment,
        reason=request.reason,
        params=checked.shown,
        nodes=checked.nodes,
        terms=wrapper.terms,
        sealed_input=context.vault.seal(checked.plan_input),
        queue_timeout=wrapper.queue_timeout or context.limits.queue_timeout,
        idempotency_key=key,
        request_digest=digest,
    )
    context.database.require_space(context.limits.min_free_disk_mb)
    allowed = wrapper.allows_environment(new.environment)
    fresh = allowed and await wait_for_publish(context, new.environment)
    run = await context.database.write(_commit, context.limits, new, wrapper, fresh)
    log.info("run_accepted", run_id=run.id, wrapper=run.wrapper, requester=run.requester)
    return run


def _earlier(
    conn: Connection, limits: LimitsConfig, requester: str, key: str | None, digest: str | None
) -> Run | None:
    earlier = None if key is None else history.with_key(conn, requester, key)
    if earlier is None:
        return None
    if earlier.request_digest != digest:
        message = f"this Idempotency-Key made run {earlier.run_id} from a different request"
        raise ConflictError("idempotency-key-reused", message)
    return Explainer(conn, limits).run(earlier.run_id)


def _commit(
    conn: Connection, limits: LimitsConfig, new: queue.NewRun, wrapper: Wrapper, fresh: bool
) -> Run:
    """Pin and queue in one transaction, so that the revision cannot be swept in between."""
    if earlier := _earlier(conn, limits, new.requester, new.idempotency_key, new.request_digest):
        return earlier
    environment = _environment(conn, new.environment, wrapper)
    if environment.revision is None:
        why = environment.error or "its first publish is under way"
        message = f"environment {quoted(environment.name)} has no revision yet: {why}"
        raise UnavailableError("no-revision", message)
    _require_room(conn, limits, new)
    run_id = queue.add(conn, new, environment.revision)
    if environment.error or environment.publishing_since or not fresh:
        why = environment.error or "a publish is still under way"
        text = (
            f"this run has revision {environment.revision}, and the live code may be newer: {why}"
        )
        events.append_log(conn, run_id, events.note(text))
    return Explainer(conn, limits).run(run_id)


def _require_room(conn: Connection, limits: LimitsConfig, new: queue.NewRun) -> None:
    """A queue that is full of routine work must not turn away an urgent run."""
    headroom = _URGENT_HEADROOM if new.terms.priority is Priority.URGENT else 0
    queued, own_limit = queue.queued_by(conn), limits.max_queued_per_requester
    if queued.total() >= limits.max_queued + headroom:
        raise BusyError("queue-full", f"the queue is full, with {queued.total()} runs")
    if own_limit and queued[new.requester] >= own_limit + headroom:
        message = f"{new.requester} has {queued[new.requester]} runs queued, which is the limit"
        raise BusyError("queue-full", message)


def _environment(conn: Connection, name: str, wrapper: Wrapper) -> Environment:
    known = environments.known(conn)
    if not known:
        message = "no environment is published yet; is a worker running?"
        raise UnavailableError("no-revision", message)
    if name not in known:
        mend = suggest(name, filter(wrapper.allows_environment, known))
        raise InvalidError("unknown-environment", f"unknown environment {quoted(name)}; {mend}")
    if not wrapper.allows_environment(name):
        allowed = some_of(wrapper.environments)
        message = f"the wrapper may not run in environment {quoted(name)}; it allows {allowed}"
        raise ForbiddenError("environment-not-allowed", message)
    return known[name]
