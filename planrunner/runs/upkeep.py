"""The background work that needs no Bolt. The leading worker does it, or else the API."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from planrunner.config import LimitsConfig
from planrunner.pe.orchestrator import Orchestrator
from planrunner.periodic import repeating
from planrunner.runs import aftercare, reap, waiting
from planrunner.store.database import Database


@asynccontextmanager
async def keeping_up(
    database: Database,
    limits: LimitsConfig,
    pe: Orchestrator | None,
    on_duty: Callable[[], Awaitable[bool]],
) -> AsyncIterator[None]:
    care = pe and aftercare.Aftercare(database, pe)

    async def reap_runs() -> None:
        await reap.reap(database, on_duty=await on_duty())

    async def expire_runs() -> None:
        if await on_duty():
            await waiting.expire(database, limits)

    async def care_for_jobs() -> None:
        if care and await on_duty():
            await care.step()

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(repeating(reap_runs, reap.PAUSE))
        await stack.enter_async_context(repeating(expire_runs, 1))
        await stack.enter_async_context(repeating(care_for_jobs, aftercare.PAUSE))
        yield
