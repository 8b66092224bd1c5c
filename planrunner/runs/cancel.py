"""Cancelling: a waiting run ends at once, and a running one when its worker has stopped it."""

import structlog
from sqlalchemy import Connection

from planrunner.errors import ConflictError, ForbiddenError
from planrunner.model import Run, RunError, State, Verdict
from planrunner.policy.roles import Caller, Right
from planrunner.runs.context import Context
from planrunner.runs.view import visible
from planrunner.store import history, queue

log = structlog.get_logger()


async def cancel(context: Context, caller: Caller, run_id: str) -> Run:
    """Ask for a run to end. Asking twice is harmless. Raises RefusedError."""
    run = await context.database.write(_cancel, caller, run_id)
    log.info("cancel_requested", run_id=run_id, user=caller.user)
    return run


def cancelled(why: str) -> Verdict:
    return Verdict(state=State.CANCELLED, error=RunError(kind="planrunner/cancelled", msg=why))


def cancelled_by(user: str) -> Verdict:
    return cancelled(f"cancelled by {user}")


def _cancel(conn: Connection, caller: Caller, run_id: str) -> Run:
    requester, state = visible(conn, caller, run_id)
    if requester != caller.user and Right.CANCEL_ANY not in caller.rights:
        message = f"the run is {requester}'s, and {caller.user} has no role that can cancel_any"
        raise ForbiddenError("cancel-not-allowed", message)
    if state.final and state is not State.CANCELLED:
        raise ConflictError("run-ended", f"run {run_id} has already ended as {state}")
    if not state.final:
        queue.request_cancel(conn, run_id, caller.user)
        if state is not State.RUNNING:
            queue.finish(conn, run_id, cancelled_by(caller.user))
    return history.get(conn, run_id)
