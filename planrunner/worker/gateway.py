"""The worker's loopback server, which Bolt takes for the orchestrator.

Bolt presents a token that is good for one run. Only the calls that Bolt makes have a route.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from planrunner.errors import ForbiddenError, NotFoundError, RefusedError
from planrunner.pe.https import PeError, PeRefusedError
from planrunner.worker import calls
from planrunner.worker.relay import Relay

_MAX_BODY = 64 * 1024 * 1024  # PCP's own limit on a message
_COMMAND_GRACE = 20.0

Call = Callable[[Relay, Any], Awaitable[Any]]

_POSTS: Mapping[str, tuple[Call, type[BaseModel]]] = {
    "command/plan_start": (Relay.plan_start, calls.PlanStart),
    "command/plan_task": (Relay.task, calls.Task),
    "command/task": (Relay.task, calls.Task),
    "command/plan_finish": (Relay.plan_finish, calls.PlanFinish),
    "inventory": (Relay.inventory, calls.Nodes),
}
_GETS: Mapping[str, Call] = {
    "jobs/{job}": Relay.poll,
    "jobs/{job}/report": Relay.report,
    "jobs/{job}/nodes": Relay.nodes,
}


@dataclass
class _Pass:
    relay: Relay
    reads: set[asyncio.Task[Any]] = field(default_factory=set)
    commands: set[asyncio.Task[Any]] = field(default_factory=set)


class Gateway:
    url: str

    def __init__(self) -> None:
        self._passes: dict[str, _Pass] = {}

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=_MAX_BODY)
        for path, (call, model) in _POSTS.items():
            app.router.add_post(f"/orchestrator/v1/{path}", self._handler(call, model))
        for path, call in _GETS.items():
            app.router.add_get(f"/orchestrator/v1/{path}", self._handler(call, None))
        app.router.add_route("*", "/{anything:.*}", _no_such_call)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield
        finally:
            await runner.cleanup()

    @asynccontextmanager
    async def admitting(self, relay: Relay) -> AsyncIterator[str]:
        """Give a run its token. When the block has ended, none of the run's calls is under way."""
        token = secrets.token_hex(32)
        held = self._passes[token] = _Pass(relay)
        try:
            yield token
        finally:
            del self._passes[token]
            relay.stopping.set()
            if held.commands:  # a job that is on its way can be stopped only once PE names it
                await asyncio.wait(held.commands, timeout=_COMMAND_GRACE)
            unfinished = held.reads | held.commands
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)

    def _handler(self, call: Call, model: type[BaseModel] | None) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            token = request.headers.get("X-Authentication", "")
            body = await request.read() if token in self._passes else b""
            if (held := self._passes.get(token)) is None:
                return _error(401, "unknown-token", "the gateway does not know this token")
            try:
                argument = model.model_validate_json(body) if model else request.match_info["job"]
            except ValidationError as error:
                place = ".".join(map(str, error.errors()[0]["loc"]))
                return _error(400, "malformed-call", f"the gateway cannot read the call's {place}")
            task = asyncio.create_task(_answer(held.relay, call, argument))
            tasks = held.commands if model else held.reads
            tasks.add(task)
            task.add_done_callback(tasks.discard)
            return await task

        return handle


async def _answer(relay: Relay, call: Call, argument: Any) -> web.Response:
    structlog.contextvars.bind_contextvars(run_id=relay.run_id)
    try:
        return web.json_response(await call(relay, argument))
    except PeRefusedError as error:
        return web.json_response(error.body, status=error.status)
    except PeError as error:
        return _error(502, "orchestrator-unavailable", str(error))
    except RefusedError as error:
        status = {ForbiddenError: 403, NotFoundError: 404}.get(type(error), 503)
        return _error(status, error.code, str(error))


async def _no_such_call(request: web.Request) -> web.Response:
    return _error(403, "call-not-allowed", "the gateway relays only the calls that a plan needs")


def _error(status: int, code: str, message: str) -> web.Response:
    """Answer in PE's error shape, which Bolt makes the step's error."""
    body = {"kind": f"planrunner/{code}", "msg": message, "details": {}}
    return web.json_response(body, status=status)
