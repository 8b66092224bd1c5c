"""Word of deploys, which a worker then publishes. Nothing here waits for that."""

import structlog
from sqlalchemy import Connection

from planrunner.errors import ForbiddenError
from planrunner.model import Environment
from planrunner.policy.roles import Caller, Right
from planrunner.runs.context import Context
from planrunner.store import environments
from planrunner.wire import CodeManagerHook, EnvironmentList, PublishRequest

log = structlog.get_logger()


async def announce(context: Context, caller: Caller, request: PublishRequest) -> None:
    def write(conn: Connection) -> None:
        names: set[str | None] = {*request.environments} or {None}
        for name in names:
            environments.announce(conn, name, force=request.force)

    _require_right(caller)
    await context.database.write(write)
    log.info("deploy_announced", user=caller.user, environments=request.environments)


async def hear_code_manager(context: Context, caller: Caller, hook: CodeManagerHook) -> bool:
    """Take Code Manager's word, and tell whether it was of a complete deploy."""
    _require_right(caller)
    if hook.status != "complete":
        return False
    await context.database.write(environments.announce, hook.environment, signature=hook.signature)
    log.info("deploy_announced", user=caller.user, environments=[hook.environment])
    return True


async def list_environments(context: Context, caller: Caller) -> EnvironmentList:
    """List all environments to whoever publishes or views all, and to others those they may use."""
    wrappers = context.policy.wrappers_for(caller).values()
    sees_all = caller.rights & {Right.PUBLISH_CODE, Right.VIEW_ALL}

    def read(conn: Connection) -> EnvironmentList:
        items = [
            Environment.model_validate(known.model_dump())
            for name, known in environments.known(conn).items()
            if sees_all or any(wrapper.allows_environment(name) for wrapper in wrappers)
        ]
        announced = any(a.signature is None for a in environments.announced(conn))
        return EnvironmentList(items=items, announced=announced)

    return await context.database.read(read)


def _require_right(caller: Caller) -> None:
    if Right.PUBLISH_CODE not in caller.rights:
        message = f"{caller.user} has no role that can publish_code"
        raise ForbiddenError("publish-not-allowed", message)
