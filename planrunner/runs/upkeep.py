"""The background work that needs no Bolt. The leading worker does it, or else the API."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from planrunner.pe.orchestrator import Orchestrator
from planrunner.periodic import repeating
from planrunner.runs import aftercare, reap, waiting
from planrunner.runs.context import Context
from planrunner.runs.recheck import Sweeper


@asynccontextmanager
async def keeping_up(
    context: Context,
    pe: Orchestrator | None,
    on_duty: Callable[[], Awaitable[bool]],
) -> AsyncIterator[None]:
    database, limits, sweeper = context.database, context.limits, Sweeper(context)
    care = pe and aftercare.Aftercare(database, pe)

    async def reap_runs() -> None:
        await reap.reap(database, on_duty=await on_duty())

    async def end_stale_runs() -> None:
        if await on_duty():
            await waiting.expire(database, limits)
            await sweeper.step()

    async def care_for_jobs() -> None:
        if care and await on_duty():
            await care.step()

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(repeating(reap_runs, reap.PAUSE))
        await stack.enter_async_context(repeating(end_stale_runs, 1))
        await stack.enter_async_context(repeating(care_for_jobs, aftercare.PAUSE))
        yield
