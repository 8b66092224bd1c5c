"""How the whole service is doing."""

import time

from sqlalchemy import Connection

from planrunner import metrics
from planrunner.errors import UnavailableError
from planrunner.model import State
from planrunner.runs.context import Context
from planrunner.runs.fitness import count_disabled
from planrunner.store import environments, history, tallies, uptime, workers


async def require_ready(context: Context) -> None:
    """Raise UnavailableError unless runs can be accepted."""
    context.database.require_space(context.limits.min_free_disk_mb)
    await context.database.write(uptime.renew)
    known = await context.database.read(environments.known)
    usual = {wrapper.default_environment for wrapper in context.policy.wrappers.values()}
    on_their_way = [
        name
        for name, environment in known.items()
        if name in usual and environment.publishing_since and not environment.revision
    ]
    if on_their_way or not any(environment.revision for environment in known.values()):
        message = "the code is not published yet; if this lasts, see `planrunner code status`"
        raise UnavailableError("no-revision", message)


async def render_metrics(context: Context) -> bytes:
    policy, figures = context.policy, await context.database.read(_figures, context)
    return metrics.render(figures, {*policy.wrappers, *policy.broken})


def _figures(conn: Connection, context: Context) -> metrics.Figures:
    queued = history.backlog(conn, State.QUEUED)
    return metrics.Figures(
        running=history.backlog(conn, State.RUNNING).size,
        queued=queued.size,
        oldest_queued=0 if queued.oldest is None else time.time() - queued.oldest,
        workers=len(workers.living(conn)),
        tallies=tallies.totals(conn),
        disabled=count_disabled(conn, context),
        policy_faults=len(context.policies.faults),
    )
