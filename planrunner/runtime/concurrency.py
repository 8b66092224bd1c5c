"""Concurrent work that has ended when its caller goes on, even after a failure or a cancel.

The caller may then remove the folder that the work used.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")


async def all_of(work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run it all at once. The first failure cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as failures:
        first: Exception = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


async def finish_in_thread(work: Callable[..., Result], *arguments: object) -> Result:
    """Call `work` in a thread. Nothing can stop a thread, so a cancel waits for its end."""
    thread = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        await asyncio.wait([thread])
        raise
