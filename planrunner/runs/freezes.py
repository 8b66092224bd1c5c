"""The emergency stop. It needs only the database, so that it works with the API down."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import structlog
from sqlalchemy import Connection

from planrunner.db.database import Database
from planrunner.errors import (
    ConflictError,
    ForbiddenError,
    InvalidError,
    UnavailableError,
    quoted,
    suggest,
)
from planrunner.model import Freeze, State
from planrunner.policy.queue import frozen
from planrunner.policy.roles import Caller, Right
from planrunner.runs import releases
from planrunner.runs.bulk_cancel import Canceller
from planrunner.store import audit, environments, freezes, rollouts, unfinished
from planrunner.store.unfinished import Brief, Group
from planrunner.wire import FreezeList, FreezeRequest, ThawRequest

log = structlog.get_logger()


async def freeze(
    database: Database, caller: Caller, request: FreezeRequest, wrappers: Collection[str]
) -> FreezeList:
    """Once this returns, no run in the scope starts, and none has another job committed.

    The freeze is committed first and by itself, so it holds however long the cancelling takes.
    """
    excepted = sorted(set(request.except_wrappers))

    def write(conn: Connection) -> tuple[list[Freeze], list[Freeze], int]:
        runs: list[Group | Brief] = [*unfinished.waiting(conn), *unfinished.running(conn)]
        for name in (request.wrapper, *excepted):
            _require_known("wrapper", name, {*wrappers, *(run.wrapper for run in runs)})
        known = {*environments.known(conn), *(run.environment for run in runs)}
        _require_known("environment", request.environment, known)
        if excepted:
            releases.use_new_feature(conn, "hold the excepted wrappers too, so nothing was frozen")
        scope = request.wrapper, request.environment
        replaced = _own(conn, caller, request)
        freezes.add(conn, *scope, request.reason, caller.user, excepted)
        audit.append(conn, "freeze", caller.user, request.model_dump(), wrapper=request.wrapper)
        return replaced, _own(conn, caller, request), unfinished.last_position(conn)

    _require_right(caller)
    if excepted and request.wrapper:
        message = "nothing was frozen: either name the one wrapper to freeze, or the exceptions"
        raise InvalidError("invalid-field", message)
    replaced, ours, last = await database.write_urgently(write)
    log.warning("frozen", user=caller.user, **request.model_dump())
    canceller = Canceller(caller.user, ours)
    try:
        if request.cancel:
            await canceller.cancel_all(database, up_to=last)
        await _record_thaw(database, [old for old in replaced if old.except_wrappers != excepted])
        return await database.read_urgently(_listing, canceller.cancelled)
    except UnavailableError as error:
        advice = "; repeat it to cancel the rest" if request.cancel else ""
        raise UnavailableError(error.code, f"the freeze holds, but {error}{advice}") from error


async def thaw(database: Database, caller: Caller, request: ThawRequest) -> FreezeList:
    """Lift one freeze, or those of exactly one scope, so that none is lifted by accident.

    With `cancel`, it is lifted only once no run that it holds is left to start.
    """

    def write(conn: Connection, canceller: Canceller | None) -> FreezeList:
        lifted = _to_lift(freezes.current(conn), request)
        if canceller and lifted != canceller.scopes:
            message = "nothing was lifted: the freezes changed while their runs were cancelled"
            raise ConflictError("no-such-freeze", message)
        cancelled = [*canceller.cancelled, *canceller.cancel_latest(conn)] if canceller else []
        freezes.remove(conn, lifted)
        if lifted:
            details = request.model_dump()
            details["lifted"] = [each.describe() for each in lifted]
            if request.id:
                details |= lifted[0].model_dump(include={"wrapper", "environment"})
            audit.append(conn, "thaw", caller.user, details, wrapper=details["wrapper"])
        listing = _listing(conn, cancelled)
        return listing.model_copy(update={"lifted": lifted})

    _require_right(caller)
    ways = [request.all, request.id, request.wrapper or request.environment]
    if sum(1 for way in ways if way) > 1:
        raise InvalidError(
            "invalid-field", "thaw either all, one id, or one wrapper or environment"
        )
    canceller = None
    if request.cancel:
        current = await database.read_urgently(freezes.current)
        canceller = Canceller(caller.user, _to_lift(current, request))
        await canceller.cancel_all(database)
    listing = await database.write_urgently(write, canceller)
    log.warning("thawed", user=caller.user, **request.model_dump())
    await _record_thaw(database, listing.lifted)
    return listing


async def list_freezes(database: Database) -> FreezeList:
    return await database.read(_listing, [])


async def _record_thaw(database: Database, lifted: Sequence[Freeze]) -> None:
    """Note that the queued runs which these freezes covered were held until now."""
    if not lifted:
        return
    with suppress(UnavailableError):  # only a metric needs it
        async for page in unfinished.pages(database, [State.QUEUED]):
            if held := [run.id for run in page if frozen(lifted, run.wrapper, run.environment)]:
                await database.write(unfinished.record_thaw, held)


def _listing(conn: Connection, cancelled: Collection[str]) -> FreezeList:
    if not (current := freezes.current(conn)):
        return FreezeList(items=[], running=0, queued=0, cancelled=list(cancelled))
    going_on = [run for run in unfinished.running(conn) if not run.cancelled_by]
    held = [run for run in going_on if frozen(current, run.wrapper, run.environment)]
    # A rollout counts once: as its wave if it has one, and as itself between waves.
    counted_as_wave = rollouts.with_a_live_run(conn, [run.id for run in held if run.is_rollout])
    running = {run.id for run in held} - counted_as_wave
    waiting = unfinished.waiting(conn)
    return FreezeList(
        items=current,
        running=len(running),
        queued=sum(
            each.size for each in waiting if frozen(current, each.wrapper, each.environment)
        ),
        cancelled=list(cancelled),
    )


def _to_lift(current: Sequence[Freeze], request: ThawRequest) -> list[Freeze]:
    """Return the freezes that a thaw means. Raises ConflictError if it misses them all."""
    if request.id:
        if named := [each for each in current if each.id == request.id.strip().lower()]:
            return named
        message = "nothing was lifted: that freeze has been changed or lifted since it was shown"
        raise ConflictError("no-such-freeze", message)
    lifted = list(current) if request.all else _with_scope(current, request)
    if current and not lifted:
        others = "; ".join(each.describe() for each in current)
        message = f"no freeze has that scope, so name its own or thaw all: {others}"
        raise ConflictError("no-such-freeze", message)
    return lifted


def _with_scope(current: Iterable[Freeze], request: FreezeRequest | ThawRequest) -> list[Freeze]:
    scope = request.wrapper, request.environment
    return [each for each in current if (each.wrapper, each.environment) == scope]


def _own(conn: Connection, caller: Caller, request: FreezeRequest) -> list[Freeze]:
    return [
        each for each in _with_scope(freezes.current(conn), request) if each.user == caller.user
    ]


def _require_known(what: str, name: str | None, known: Collection[str]) -> None:
    """Raise InvalidError for a name that is not known.

    A freeze with a misspelt scope would look like safety, and stop nothing.
    """
    if name is not None and name not in known:
        message = f"nothing was frozen: unknown {what} {quoted(name)}; {suggest(name, known)}"
        raise InvalidError(f"unknown-{what}", message)


def _require_right(caller: Caller) -> None:
    if Right.FREEZE not in caller.rights:
        raise ForbiddenError("freeze-not-allowed", f"{caller.user} has no role that can freeze")
